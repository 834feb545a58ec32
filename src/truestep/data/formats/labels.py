"""Reads answers that are each labelled good or bad: what KTO trains."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from truestep.data.formats import fields as read
from truestep.data.formats.content import Completions, Content, Dialogue, Message, TokenIds, turns_of
from truestep.data.formats.dialogues import dialogue
from truestep.data.formats.fields import Fields, number
from truestep.data.formats.flags import VERDICTS, is_a_judgement, likely_meaning, plain_name, says_nothing, truth
from truestep.data.reading.files import DataFile
from truestep.data.rows import RowError

LABEL = "label"
"""The role of the column that judges an answer, and the field under which an example has 1 for good or 0 for bad."""
_NAMES = (LABEL, "rating", "reaction", *(it for it in VERDICTS if "deleted" not in it))
_RUN_TOGETHER = {it.replace("_", ""): it for it in _NAMES if "_" in it}
LABEL_NAMES = (*_NAMES, *_RUN_TOGETHER)
_EXPECTED = "true or false, 1 or 0, yes or no, good or bad, or up or down"


class Labelled(NamedTuple):
    """One answer with its prompt. `place` tells it from the other answers of its row."""

    content: Content
    is_good: bool
    place: str = ""


def label_of(value: object, column: str) -> bool:
    """Tell whether a value calls its answer good. Under a name such as `is_bad`, true says that it is not."""
    if (said := truth(value)) is None:
        raise read.wrong_shape(column, _EXPECTED, value)
    return said if is_a_judgement(value) or not marks_bad_answers(column) else not said


def marks_bad_answers(column: str) -> bool:
    """Tell whether true means bad under this name, as under `is_bad` or `not_helpful`, but not `not_toxic`."""
    name = _RUN_TOGETHER.get(plain_name(column), plain_name(column))
    if negated := re.search(r"(?:^|_)(?:not|non|no)_(.+)", name):
        return _is_praise(negated[1])
    names_both_kinds = any(map(_is_praise, name.split("_")[:-1]))
    return likely_meaning(name) is False and not names_both_kinds  # as `good_or_bad` does


def _is_praise(word: str) -> bool:
    return (is_a_judgement(word) and bool(truth(word))) or word in ("positive", "safe", "valid", "useful", "ok")


def labels_among(columns: Mapping[str, Sequence[object]]) -> list[str]:
    """Narrow down columns that have a label's name by their values, since `feedback` may be a comment."""
    sure = [name for name, values in columns.items() if 2 * sum(truth(it) is not None for it in values) > len(values)]
    return sure or [
        name
        for name, values in columns.items()
        if name == LABEL or not values or any(truth(it) is not None or number(it) is not None for it in values)
    ]


def class_names(dataset: object, column: str) -> Sequence[str]:
    """List what a `ClassLabel` column's numbers stand for, if the names say it. Class 0 may be the good one."""
    features = getattr(dataset, "features", None)
    names = getattr(features.get(column), "names", ()) if isinstance(features, Mapping) else ()
    if isinstance(dataset, DataFile):
        names = dataset.class_names(column)
    return names if any(truth(it) is not None for it in names) else ()


def scale_of(values: Iterable[object]) -> list[float] | None:
    """List the grades, if the values are such as stars, or 1, 0 and -1. Then neither 1 nor 0 means what it seems to."""
    grades = [found for it in values if (found := number(it)) is not None]
    is_a_scale = {-1, 0, 1} <= set(grades) or sum(it not in (-1, 0, 1) for it in grades) > max(1, len(grades) / 10)
    return sorted(set(grades)) if is_a_scale else None


def last_answer(content: Content) -> Content:
    """Take all that follows a dialogue's last question as the answer that its label is about."""
    if isinstance(content, Completions | tuple):
        return content
    if not isinstance(content, Dialogue) or content.messages[-1]["role"] != "assistant":
        raise RowError("the row must end with the answer that its label is about")
    turns = content.messages
    if not (questions := [index for index, turn in enumerate(turns) if turn["role"] == "user"]):
        raise RowError("the row has no question before the answer that its label is about")
    split = questions[-1] + 1
    return Completions(turns[:split], (turns[split:],), content.template_arguments, content.is_from_text)


def sides_of(pair: Content) -> list[Labelled]:
    """Take a pair apart: the chosen answer is good, and the rejected one bad."""
    assert isinstance(pair, Completions | tuple)
    if isinstance(pair, tuple):
        sides: list[Content] = [(it,) for it in pair]
    else:
        sides = [Completions(pair.prompt, (it,), pair.template_arguments, pair.is_from_text) for it in pair.completions]
    return [Labelled(sides[0], True, "chosen"), Labelled(sides[1], False, "rejected")]


def has_labelled_turns(fields: Fields) -> bool:
    return any(truth(it) is not None for it in labels_of_turns(dialogue(fields)))


def labels_of_turns(content: Content) -> list[object]:
    return [turn[key] for turn in turns_of(content) for key in _labels_in(turn)]


def labelled_turns(content: Content) -> list[Labelled]:
    """List each answer of a dialogue that has a label of its own, with all that comes before it as its prompt."""
    assert isinstance(content, Dialogue)
    turns, found = content.messages, []
    for index, turn in enumerate(turns):
        said = set()
        for key in _labels_in(turn):
            if not says_nothing(value := turn.pop(key)):
                if truth(value) is None:
                    raise read.wrong_shape(f"messages[{index}].{key}", _EXPECTED, value)
                said.add(label_of(value, key))
        if len(said) > 1:
            raise RowError(f"field 'messages[{index}]' is labelled both good and bad")
        if said and not index:
            raise RowError("field 'messages[0]' has a label, but no question before it")
        if said:
            answer = Completions(turns[:index], ([turn],), content.template_arguments)
            found.append(Labelled(answer, said.pop(), f"turn {index + 1}"))
    if not found:
        raise RowError("field 'messages' has no answer with a label")
    return found


def tokens_of_an_answer(fields: Fields) -> Content:
    prompt, answer = read.integers(fields, "prompt_ids"), read.integers(fields, "completion_ids")
    return (TokenIds(prompt + answer, [False] * len(prompt) + [True] * len(answer)),)


def _labels_in(turn: Message) -> list[str]:
    keys = turn if turn["role"] == "assistant" else ()
    return [key for key in keys if plain_name(key) in LABEL_NAMES]
