"""Reads what a reward model trains on: pairs with any margin, and rows that rank any number of answers."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any

from truestep.config.roles import ALIASES, normal
from truestep.data.formats import dialogues, pairs
from truestep.data.formats import fields as read
from truestep.data.formats.catalog import Format, pair_formats
from truestep.data.formats.column_map import ColumnMap
from truestep.data.formats.content import Completions, Content, Message, TokenIds
from truestep.data.formats.fields import Fields
from truestep.data.formats.messages import holds_messages, messages, transcript
from truestep.data.formats.tools import template_arguments
from truestep.data.rows import RowError

RANKS, MARGIN = "the answers' ranks", "the row's margin"
"""Fields of an example, under names that none of its row's columns has."""

_MOST_ANSWERS = 1000  # each is compared with every other
_ANSWERS = ("answers", "responses", "completions", "generations", "outputs", "candidates")
_NAMES = {
    "answers": _ANSWERS,
    "scores": ("scores", "ratings", "rewards", "rating", "score"),
    "ranks": ("ranks", "rank"),
    "messages": (*ALIASES["messages"], "contents"),
}
_TEXT_KEYS = ("answer", "response", "completion", "text", "content", "output", "generation", "messages")
_SCORE_KEYS = ("rank", "score", "overall_score", "rating", "reward", "pm_score")
_ORDERS = ("ranks", "scores")
_OF_ANY_RANKING = ("system", "tools", "tool_config", "chat_template_kwargs")
_VERDICT = re.compile(
    r"order|(?:rankings?|labels?|winner|preference|preferred|better|best|choice|chosen|accepted|selected|correct|votes?)"
    r"(?:_(?:answer|response|completion|generation|output|candidate))?(?:_(?:index|idx|id))?"
)
_IDS = {f"{it}_ids": (f"{it}_ids", f"{it}_input_ids", f"input_ids_{it}") for it in pairs.PAIR}
_MASKS = {f"{it}_mask": (f"{it}_attention_mask", f"attention_mask_{it}") for it in pairs.PAIR}


@dataclass(frozen=True)
class Compared(Completions):
    """Answers to one prompt. Its example gets the `fields`: any `MARGIN`, and `RANKS` unless it is a pair."""

    fields: Mapping[str, Any] = field(default_factory=dict, kw_only=True)

    @property
    def asked(self) -> Any:
        return self.prompt or self.completions[0]  # whole texts that share no prompt


class _ComparedTokens(tuple[TokenIds, ...]):
    fields: Mapping[str, Any]


def reward_formats(as_chat: bool | None = None) -> list[Format]:
    """List every shape of pair, TRL's tokenised rows, and rankings."""
    tokens, *texts = (it for it in pair_formats(as_chat) if "completions" not in it.roles)
    texts = [replace(it, read=_two_texts) if it.read is pairs.implicit_prompt else it for it in texts]
    whole = Format(tuple(_IDS), _whole_ids, tuple(_MASKS), _IDS | _MASKS, is_pair=True, is_basic=True)
    return [
        replace(it, read=partial(_with_margin, content_of=it.read), optional=(*it.optional, "margin"))
        for it in (replace(tokens, is_basic=False), whole, *texts, *_ranking_formats())
    ]


def _ranking_formats() -> Iterator[Format]:
    """Rows with ranks or scores are formats of their own, so that one which lacks them is not read as best first."""
    for order in (*_ORDERS, None):
        roles, late = (("answers", order), ()) if order else (("answers",), _ORDERS)
        ranking = partial(Format, read=partial(_ranking, order=order), names=_NAMES, is_pair=True)
        after_prompt = ranking(("prompt", *roles), optional=("context", "history", *late, *_OF_ANY_RANKING))
        if not order:
            yield replace(after_prompt, is_basic=True)  # which takes no other names
        yield after_prompt
        yield ranking(("messages", *roles), optional=(*late, *_OF_ANY_RANKING))


def unread_order(column_map: ColumnMap, rows: Sequence[Fields], columns: Sequence[str]) -> str | None:
    """Find one of `columns` that may say which answer is best, in rows that would be read as best first."""
    if "answers" not in column_map.sources or not column_map.sources.keys().isdisjoint(_ORDERS):
        return None
    unused = [it for it in columns if not column_map.uses(it)]
    for row in rows if unused else ():
        with suppress(RowError):
            answers = _listed(column_map.by_role(row), "answers", "a list")
            if not any(_parts_of(it, "answers")[1] for it in answers):
                for column in unused:
                    if _may_order(column, row.get(column), len(answers)):
                        return column
    return None


def _may_order(column: str, value: object, count: int) -> bool:
    """Tell a verdict by its name, and a list of a number for each answer."""
    if _VERDICT.fullmatch(normal(column)):
        return not read.is_empty(value)
    with suppress(RowError):
        values = _listed({column: value}, column, "a list")
        return len(values) == count > 1 and None not in map(read.number, values)
    return False


def _with_margin(fields: Fields, content_of: Callable[[Fields], Content]) -> Content:
    content = content_of(fields)
    own = dict(getattr(content, "fields", {}))
    if "margin" in fields:
        if (margin := read.number(read.required(fields, "margin"))) is None:
            raise read.wrong_shape("margin", "a number", fields["margin"])
        own[MARGIN] = margin
    if isinstance(content, tuple):
        content = _ComparedTokens(content)
        content.fields = own
        return content
    return replace(Compared(**vars(content)), fields=own)


def _two_texts(fields: Fields) -> Completions:
    """Read two whole texts or dialogues. Each is scored by itself, so they need have no prompt in common."""
    whole = dialogues.all_text_or_all_messages(fields, *pairs.PAIR)
    try:
        return pairs.implicit_prompt(fields)
    except RowError:
        return Completions(whole[0][:0], tuple(whole), template_arguments(fields))


def _whole_ids(fields: Fields) -> tuple[TokenIds, ...]:
    sides = []
    for name, mask_name in zip(_IDS, _MASKS, strict=True):
        ids = read.integers(fields, name)
        mask = [1] * len(ids) if fields.get(mask_name) is None else read.integers(fields, mask_name)
        if len(mask) != len(ids):
            raise read.wrong_shape(mask_name, f"a 0 or a 1 for each of the {len(ids)} tokens", mask)
        ids = list(compress(ids, mask))
        sides.append(TokenIds(ids, [True] * len(ids)))
    return tuple(sides)


def _ranking(fields: Fields, order: str | None) -> Compared:
    """Read a list of answers. They keep their order, so that predictions are in it."""
    given = _listed(fields, "answers", "a list of answers")
    if len(given) > _MOST_ANSWERS:
        raise RowError(f"field 'answers' has {len(given):,} answers, more than the limit of {_MOST_ANSWERS:,}")
    items = [_parts_of(it, f"answers[{place}]") for place, it in enumerate(given)]
    merits = _merits(fields, [scores for _, scores in items], order)
    if len(set(merits)) < 2:
        raise read.LeftOut("in which all answers tie" if len(merits) > 1 else "with fewer than two answers")
    prompt, fields = _prompt(fields)
    named = {f"answers[{place}]": answer for place, (answer, _) in enumerate(items)}
    answers = dialogues.without_prompt(prompt, [dialogues.answer(named, name) for name in named])
    is_from_text = isinstance(fields.get("prompt"), str) and not holds_messages(fields["prompt"])
    ranks = [sum(other > merit for other in merits) for merit in merits]
    return Compared(prompt, answers, template_arguments(fields), is_from_text, fields={RANKS: ranks})


def _listed(fields: Fields, name: str, expected: str) -> Sequence[Any]:
    if not isinstance(values := read.unpacked(read.required(fields, name), name, expected), list | tuple):
        raise read.wrong_shape(name, expected, values)
    return values


def _parts_of(item: object, name: str) -> tuple[object, dict[str, Any] | None]:
    """Take an item apart into its answer and, if it is an object around one, its other values."""
    if not isinstance(item, Mapping):
        return item, None
    values = {normal(key): it for key, it in read.without_nulls(item).items()}
    if "role" in values:  # a message, which may have tool calls or reasoning beside its content
        message = {key: it for key, it in item.items() if normal(key) not in _SCORE_KEYS}
        return message, None if values.keys().isdisjoint(_SCORE_KEYS) else values
    if (key := next((it for it in _TEXT_KEYS if it in values), None)) is None:
        raise read.wrong_shape(name, f"text, messages, or an object with one of {', '.join(_TEXT_KEYS)}", item)
    answer = values[key]
    return {"role": "assistant"} | read.without_nulls(answer) if isinstance(answer, Mapping) else answer, values


def _merits(fields: Fields, items: list[dict[str, Any] | None], order: str | None) -> list[float]:
    """Give each answer a number that is higher for a better one."""
    if column := order or next((it for it in _ORDERS if it in fields), None):
        values = _listed(fields, column, expected := f"a number for each of the {len(items)} answers")
        if len(values) != len(items):
            raise read.wrong_shape(column, expected, values)
        named, are_ranks = {f"{column}[{place}]": it for place, it in enumerate(values)}, column == "ranks"
    elif key := next((key for key in _SCORE_KEYS if any(key in (it or ()) for it in items)), None):
        named = {f"answers[{place}].{key}": (it or {}).get(key) for place, it in enumerate(items)}
        are_ranks = key == "rank"
    elif any(items):
        raise RowError(f"field 'answers' has objects with none of {', '.join(_SCORE_KEYS)}, so no order is known")
    else:
        return [-place for place in range(len(items))]
    return [-_number(named, name) if are_ranks else _number(named, name) for name in named]


def _number(fields: Fields, name: str) -> float:
    if (found := read.number(read.required(fields, name))) is None:
        raise read.wrong_shape(name, "a number", fields[name])
    return found


def _prompt(fields: Fields) -> tuple[list[Message], Fields]:
    if "prompt" not in fields:
        return dialogues.with_system(fields, messages(fields, "messages")), fields
    turns = transcript(text) if isinstance(text := fields["prompt"], str) else None
    if turns and turns[-1]["role"] == "assistant" and not turns[-1]["content"]:  # as in Nectar
        return dialogues.with_system(fields, turns[:-1]), fields
    return dialogues.prompt_turns(fields)
