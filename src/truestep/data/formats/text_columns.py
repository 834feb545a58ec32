"""Judges the columns of text that may be reasoning, or another part of what is to be trained."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from truestep.config.roles import ALIASES, columns_flag, normal
from truestep.data.formats import fields as read
from truestep.data.formats.column_map import ColumnMap
from truestep.data.formats.fields import Fields, number
from truestep.data.formats.flags import plain_name, truth
from truestep.data.formats.messages import role_of
from truestep.data.rows import RowError

_REASONING = re.compile(r"(^|_)(reasoning|think(ing)?|thoughts?|cot|rationales?|scratchpad|monologue)(_|$)")
_MAYBE_REASONING = re.compile(r"^reason$|(^|_)(explanation|analysis|steps|solution|working|derivation)(_|$)")
_ONLY_ABOUT_IT = re.compile(r"_(type|kind|category|language|lang|effort|level|mode|model|source|id)$|^quality_")
_GRADE = re.compile(r"(^|_)(score|rating|verdict)(_|$)")
_ONE_WORD = re.compile(r"[A-Za-z][a-z]+([-_/][A-Za-z][a-z]+)*")
_LEVELS = ("low", "medium", "high", "none", "auto")
_OF_PAIRS = {*ALIASES["chosen"], *ALIASES["rejected"], "chosen_messages", "rejected_messages", "completions"}
_ANSWERS = {*ALIASES["completion"], "reference_answer", "ground_truth", "target"}
_SPEAKERS = ("role", "speaker", "sender", "author", "from")
_LOOKS_LIKE_A_LOG = (
    "names speakers, as in a log of messages, but each row is trained alone, as plain text. Dialogues are built "
    "where there is a 'conversation_id' or a 'parent_id', and 'role' has 'user' and 'assistant'."
)


def holds_prose(values: Sequence[object]) -> bool:
    """Tell whether values are texts or lists of them, and not only numbers or settings such as `on` and `high`."""
    texts = [text for value in values for text in (value if isinstance(value, list) else [value])]
    if not all(isinstance(text, str) for text in texts):
        return False
    return any(truth(text) is None and number(text) is None and text not in _LEVELS for text in texts)


def is_surely_reasoning(column: str, values: Sequence[object], columns: Collection[str]) -> bool:
    """Tell whether a column that is called reasoning is the answer's, and not a category or a grader's."""
    name, others = normal(column), set(map(plain_name, columns))
    if name in ("rationale", "reasoning") and any(map(_GRADE.search, others)):
        return False
    if name == "rationale" and not others.isdisjoint(ALIASES["messages"]):
        return False
    return holds_prose(values) and not _holds_categories(values)


def _holds_categories(values: Sequence[object]) -> bool:
    """Tell whether values are single words such as `multi-hop`, or short phrases that recur."""
    names = [it for it in values if isinstance(it, str) and len(it) <= 30 and not it.endswith((".", "。"))]
    return len(names) == len(values) and (all(map(_ONE_WORD.fullmatch, names)) or 2 * len(set(names)) <= len(names))


def doubt_of_text(
    column: str, values: list[object], rows: Sequence[Fields], column_map: ColumnMap, chosen: Mapping[str, str]
) -> str | None:
    """Warn of a column that may hold a part of what is to be trained."""
    name, row_format = plain_name(column).replace("co_t", "cot"), column_map.format
    if name in _OF_PAIRS and not row_format.is_pair:
        return f"{column!r} is not trained. The rows look like pairs of answers, which dpo trains."
    if not holds_prose(values):
        return None
    if name in _SPEAKERS and row_format.roles == ("text",) and "text" not in chosen:
        return f"{column!r} {_LOOKS_LIKE_A_LOG}" if set(map(role_of, values)) - {None, "developer"} else None
    turns = column_map.sources.get("messages") if row_format.roles == ("messages",) and not row_format.is_pair else None
    if turns and name in _ANSWERS and _awaits_an_answer(rows[0], turns):
        flag = columns_flag(
            {role: it for role, it in chosen.items() if role != "messages"}, prompt=turns, completion=column
        )
        return f"{column!r} may be the answer to {turns!r}, but is not trained. {flag} trains it."
    if _ONLY_ABOUT_IT.search(name):
        return None
    if "reasoning" not in row_format.optional or "reasoning" in column_map.sources:
        return f"{column!r} may hold reasoning, but is not trained." if _REASONING.search(name) else None
    if _REASONING.search(name) or _MAYBE_REASONING.search(name):
        flag = columns_flag(chosen, reasoning=column)
        return f"{column!r} may hold reasoning, but is not trained. {flag} trains it before the answer."
    return None


def _awaits_an_answer(row: Fields, column: str) -> bool:
    with suppress(RowError):
        last = read.objects(row, column, "messages")[-1]
        return role_of(last.get("role", last.get("from"))) == "user"
    return False
