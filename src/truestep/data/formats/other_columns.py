"""Deals with the columns that play no role: obeys flags and weights, and names those that might matter."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from truestep.config.roles import ALIASES, columns_flag, ignored_columns, normal
from truestep.data.formats import fields as read
from truestep.data.formats.column_map import ColumnMap
from truestep.data.formats.fields import Fields, LeftOut, is_empty, number
from truestep.data.formats.flags import (
    ORDERS,
    VERDICTS,
    WEIGHTS,
    flag_meaning,
    may_be_about_training,
    plain_name,
    truth,
)
from truestep.data.formats.messages import role_of
from truestep.data.rows import RowError

_HEAVIEST_BARE_WEIGHT = 10  # above it, a column called just `weight` is more likely in grams or pounds
_REASONING = re.compile(r"(^|_)(reasoning|think(ing)?|thoughts?|cot|rationales?|scratchpad|monologue)(_|$)")
_MAYBE_REASONING = re.compile(r"(^|_)(explanation|analysis|steps|reason|solution|working|derivation)(_|$)")
_LEVELS = ("low", "medium", "high", "none", "auto")
_OF_PAIRS = {*ALIASES["chosen"], *ALIASES["rejected"], "chosen_messages", "rejected_messages", "completions"}
_ANSWERS = {*ALIASES["completion"], "reference_answer", "ground_truth", "target"}


def holds_prose(values: Sequence[object]) -> bool:
    """Tell whether values are texts or lists of them, and not only numbers or settings such as `on` and `high`."""
    texts = [text for value in values for text in (value if isinstance(value, list) else [value])]
    if not all(isinstance(text, str) for text in texts):
        return False
    return any(truth(text) is None and number(text) is None and text not in _LEVELS for text in texts)


class OtherColumns:
    """What a part's other columns mean, judged by its first rows, or else by the first value that one has.

    Without a `column_map`, the user's function reads the rows.
    """

    def __init__(
        self,
        head: Sequence[Fields],
        column_map: ColumnMap | None,
        chosen: Mapping[str, str],
        weight_column: str | None,
        obeys: bool,
    ) -> None:
        self._map, self._chosen, self._obeys = column_map, chosen, obeys
        self._has_weights = bool(weight_column) or "weight" in chosen
        self._set_aside = set(map(normal, (*ignored_columns(chosen), *filter(None, [weight_column]))))
        self._judged: set[str] = set()
        self._flags: dict[str, bool] = {}
        """For each column that is obeyed, the truth under which a row is trained."""
        self._weights: list[str] = []
        self._late_doubts: dict[str, str] = {}
        self.unused: list[str] = []
        self.doubts: dict[str, str] = {}
        """A warning for each column that is not used, though it looks as if it should be."""
        for column in dict.fromkeys(name for row in head for name in row):
            if doubt := self._judge(column, head):
                self.doubts[str(column)] = doubt

    def weigh(self, fields: Fields, remark: Callable[[str], None]) -> float:
        """Return a row's weight, or raise `LeftOut`."""
        if not self._judged.issuperset(fields):
            for column in fields:
                if column not in self._judged and (doubt := self._judge(column, [fields])):
                    self._late_doubts[column] = doubt.removesuffix(".")
        for column, doubt in self._late_doubts.items():
            if not is_empty(fields.get(column)):
                remark(doubt)
        for column, trains in self._flags.items():
            if not is_empty(value := fields.get(column)):
                if (said := truth(value)) is None:
                    raise self._wrong(column, "true or false", value)
                if said != trains:
                    raise LeftOut(f"that {column!r} rules out ({self._ignoring(column)} trains such rows)")
        weight = 1.0
        for column in self._weights:
            if not is_empty(value := fields.get(column)):
                if (factor := number(value)) is None or factor < 0:
                    raise self._wrong(column, "a number of at least 0", value)
                if factor == 0:
                    raise LeftOut(f"whose {column!r} is 0 ({self._ignoring(column)} trains such rows)")
                if factor != 1 and "weight" not in self._chosen:
                    remark(f"the loss is multiplied by {column!r} ({self._ignoring(column)} stops that)")
                weight *= factor
        return weight

    def _wrong(self, column: str, expected: str, value: object) -> RowError:
        return RowError(f"{read.wrong_shape(column, expected, value)}. {self._ignoring(column)} leaves the column out")

    def _ignoring(self, column: str) -> str:
        return columns_flag(self._chosen, ignore=column)

    def _judge(self, column: str, rows: Sequence[Fields]) -> str | None:
        """Decide what a column is, if it has a value. Returns a warning if it is neither obeyed nor plainly idle."""
        if not (values := [value for row in rows if not is_empty(value := row.get(column))]):
            return None
        self._judged.add(column)
        if normal(column) in self._set_aside:
            return None
        if named := [role for role in ("train", "weight") if normal(self._chosen.get(role, "\0")) == normal(column)]:
            self._flags |= {column: True} if "train" in named else {}
            self._weights += [column] if "weight" in named else []
        elif self._map and self._map.uses(column):
            return None
        elif self._map and self._map.format.regroup:  # a message's flags and reasoning go to its turn
            is_passed_on = may_be_about_training(column, values) or normal(column) in (
                *ALIASES["reasoning"],
                "messages",
            )
            self.unused += [] if is_passed_on else [str(column)]
        elif (trains := self._meaning_as_flag(column, values, rows)) is not None:
            self._flags[column] = trains
        elif self._is_weight(column, values):
            self._weights.append(column)
        elif may_be_about_training(column, values):
            return f"{self._doubt_of_flag(column, values)} {self._ignoring(column)} silences this."
        elif doubt := self._map and _doubt_of_text(column, values, rows, self._map, self._chosen):
            return f"{doubt} {self._ignoring(column)} silences this."
        elif self._map:
            self.unused.append(str(column))
        return None

    def _meaning_as_flag(self, column: str, values: list[object], rows: Sequence[Fields]) -> bool | None:
        if not self._obeys or not self._map or "train" in self._chosen:
            return None
        row_format, answer = self._map.format, self._map.sources.get("completion")
        has_one_answer = bool(answer or "messages" in row_format.roles) and not row_format.is_pair
        # An answer that only spells the label out belongs to a set for classification.
        is_class = answer and all(normal(str(row.get(answer))[:20]) == normal(str(row.get(column))) for row in rows)
        return flag_meaning(column, values, beside_an_answer=has_one_answer and not is_class)

    def _is_weight(self, column: str, values: list[object]) -> bool:
        if not self._obeys or not self._map or self._has_weights or plain_name(column) not in WEIGHTS:
            return False
        numbers = [found for value in values if (found := number(value)) is not None and found >= 0]
        if len(numbers) < len(values) or plain_name(column) != "weight":
            return len(numbers) == len(values)
        is_dialogue = "messages" in self._map.format.roles
        return max(numbers) <= _HEAVIEST_BARE_WEIGHT if is_dialogue else set(numbers) <= {0, 1}

    def _doubt_of_flag(self, column: str, values: list[object]) -> str:
        name = plain_name(column)
        are_weights = all((found := number(value)) is not None and found >= 0 for value in values)
        if name in WEIGHTS or name == "weights":
            advice = f" If it should, set weight_column={column!r}." if are_weights else ""
            return f"{column!r} does not weight the rows.{advice}"
        doubt = f"{column!r} may say whether or how much to train a row, but is not obeyed."
        if None not in map(truth, values) and ORDERS.get(name, VERDICTS.get(name, True)):
            return f"{doubt} {columns_flag(self._chosen, train=column)} trains only the rows where it is true or 1."
        if are_weights and not self._has_weights:
            return f"{doubt} {columns_flag(self._chosen, weight=column)} multiplies each row's loss by it."
        return doubt


def _doubt_of_text(
    column: str, values: list[object], rows: Sequence[Fields], column_map: ColumnMap, chosen: Mapping[str, str]
) -> str | None:
    """Warn of a column that may hold a part of what is to be trained."""
    name, row_format = plain_name(column).replace("co_t", "cot"), column_map.format
    if name in _OF_PAIRS and not row_format.is_pair:
        return f"{column!r} is not trained. The rows look like pairs of answers, which dpo trains."
    if not holds_prose(values):
        return None
    turns = column_map.sources.get("messages") if row_format.roles == ("messages",) and not row_format.is_pair else None
    if turns and name in _ANSWERS and _awaits_an_answer(rows[0], turns):
        flag = columns_flag(
            {role: it for role, it in chosen.items() if role != "messages"}, prompt=turns, completion=column
        )
        return f"{column!r} may be the answer to {turns!r}, but is not trained. {flag} trains it."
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
