"""Deals with the columns that play no role: obeys flags and weights, and names those that might matter."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from truestep.config.roles import ALIASES, columns_flag, ignored_columns, normal
from truestep.data.formats import fields as read
from truestep.data.formats.classes import is_a_class
from truestep.data.formats.column_map import ColumnMap
from truestep.data.formats.fields import Fields, LeftOut, is_empty, number
from truestep.data.formats.flags import (
    ORDERS,
    WEIGHTS,
    flag_meaning,
    likely_meaning,
    may_be_about_training,
    plain_name,
    says_nothing,
    truth,
)
from truestep.data.formats.labels import LABEL, LABEL_NAMES, marks_bad_answers
from truestep.data.formats.text_columns import doubt_of_text
from truestep.data.formats.trees import goes_to_the_turn
from truestep.data.rows import RowError

_HEAVIEST_BARE_WEIGHT = 10  # above it, a column called just `weight` is more likely in grams or pounds
_MAY_SAY = "may say whether or how much to train a row"
_MOST_WARNINGS = 2  # more columns than this that may be flags share one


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
        self._watched: list[str] = []
        """Unused columns in which a later row may yet ask not to be trained."""
        self._may_be_flags: list[str] = []
        roles = column_map.format.roles if column_map and not column_map.format.is_pair else ()
        self._has_one_answer = "completion" in roles or "messages" in roles
        self.unused: list[str] = []
        self.doubts: dict[str, str] = {}
        """A warning for each column that is not used, though it looks as if it should be."""
        self.all = dict.fromkeys(name for row in head for name in row)
        """Every column of the first rows, with or without a role."""
        for column in self.all:
            if doubt := self._judge(column, head):
                self.doubts[str(column)] = doubt
        if obeys and len(self._may_be_flags) > _MOST_WARNINGS:  # otherwise the user's code may read some of them
            self._join_doubts(self._may_be_flags)
        self.notes: list[str] = []
        thoughts = column_map.sources.get("reasoning") if column_map and "reasoning" not in chosen else None
        if thoughts in self._judged:
            self.notes += [f"{thoughts!r} is trained as reasoning. {self._ignoring(thoughts)} leaves it out."]
        if column_map and LABEL in column_map.sources and marks_bad_answers(label := column_map.sources[LABEL]):
            self.notes += [f"an answer is bad where {label!r} is true."]
        if column_map and column_map.format.is_prompt:
            self.notes += self._notes_on_the_prompt(column_map)

    def _notes_on_the_prompt(self, column_map: ColumnMap) -> Iterator[str]:
        """Say which further columns the model is shown, since one may hold what only a reward function should see."""
        for role in column_map.format.optional:
            column = column_map.sources.get(role)
            if role in ("context", "history", "system") and column in self._judged and role not in self._chosen:
                yield f"{column!r} is part of the prompt. {self._ignoring(column)} leaves it out of that."
        idle = [it for it in self.all if it in self._judged and normal(it) not in self._set_aside]
        for column in idle if "system" not in column_map.format.optional else ():
            if normal(column) in ALIASES["system"]:
                yield f"{column!r} is no part of the prompt. {columns_flag(self._chosen, system=column)} adds it."

    def weigh(self, fields: Fields, remark: Callable[[str], None]) -> float:
        """Return a row's weight, or raise `LeftOut`."""
        if not self._judged.issuperset(fields):
            for column in fields:
                if column not in self._judged and (doubt := self._judge(column, [fields])):
                    self._late_doubts[column] = doubt.removesuffix(".")
        for column, doubt in self._late_doubts.items():
            if not is_empty(fields.get(column)):
                remark(doubt)
        for column in self._watched:
            if not is_empty(value := fields.get(column)) and self._may_be_a_flag(column, [value]):
                remark(f"{column!r} {_MAY_SAY}, but is not obeyed ({self._ignoring(column)} silences this)")
        for column, trains in self._flags.items():
            if not says_nothing(value := fields.get(column)):
                if (said := truth(value)) is None:
                    raise self._wrong(column, "true or false", value)
                if said != trains:
                    raise LeftOut(f"that {column!r} rules out ({self._ignoring(column)} trains such rows)")
        weight = 1.0
        for column in self._weights:
            if not says_nothing(value := fields.get(column)):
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
        if not (values := [value for row in rows if not says_nothing(value := row.get(column))]):
            return None
        self._judged.add(column)
        if normal(column) in self._set_aside:
            return None
        if named := [role for role in ("train", "weight") if normal(self._chosen.get(role, "\0")) == normal(column)]:
            self._flags |= {column: True} if "train" in named else {}
            self._weights += [column] if "weight" in named else []
        elif self._map and (self._map.format.is_prompt or self._map.uses(column)):
            return None
        elif self._map and self._map.format.regroup:  # a message's flags and reasoning go to its turn
            speakers = ((self._map.value(row, "role"), row.get(column)) for row in rows)
            is_passed_on = any(goes_to_the_turn(role, column, value) for role, value in speakers)
            self.unused += [] if is_passed_on or may_be_about_training(column, values) else [str(column)]
        elif (trains := self._meaning_as_flag(column, values, rows)) is not None:
            self._flags[column] = trains
        elif self._is_weight(column, values):
            self._weights.append(column)
        elif self._may_be_a_flag(column, values):
            self._may_be_flags.append(str(column))
            return f"{self._doubt_of_flag(column, values)} {self._ignoring(column)} silences this."
        elif doubt := self._map and doubt_of_text(column, values, rows, self._map, self._chosen):
            return f"{doubt} {self._ignoring(column)} silences this."
        elif self._map:
            self.unused.append(str(column))
            is_yes_or_no = likely_meaning(column) is not None and None not in map(truth, values)
            if self._obeys and (is_yes_or_no or isinstance(values[0], Mapping)):
                self._watched.append(column)
        return None

    def _may_be_a_flag(self, column: str, values: list[object]) -> bool:
        return may_be_about_training(column, values, beside_an_answer=self._has_one_answer)

    def _join_doubts(self, columns: list[str]) -> None:
        ignored = ",".join([*ignored_columns(self._chosen), *(it.replace(",", " ") for it in columns)])
        self.doubts = {column: doubt for column, doubt in self.doubts.items() if column not in columns}
        self.doubts[columns[0]] = (
            f"{', '.join(map(repr, columns))} {_MAY_SAY}, but are not obeyed. "
            f"{columns_flag(self._chosen, train='NAME')} trains only the rows where one is true or 1, "
            f"{columns_flag(self._chosen, weight='NAME')} multiplies each row's loss by one, "
            f"and {columns_flag({**self._chosen, 'ignore': ignored})} silences this."
        )

    def _meaning_as_flag(self, column: str, values: list[object], rows: Sequence[Fields]) -> bool | None:
        if not self._obeys or not self._map or "train" in self._chosen:
            return None
        if self._map.format.is_labelled and plain_name(column) in LABEL_NAMES:
            return None  # a second label would rule out the bad answers, which are wanted too
        meaning = flag_meaning(column, values, beside_an_answer=self._has_one_answer)
        if meaning is None or plain_name(column) in ORDERS:
            return meaning
        labelled = []
        for row in rows:
            if (label := truth(row.get(column))) is not None:
                with suppress(RowError):
                    labelled.append((self._map.read(row), label))
        return None if is_a_class(labelled) else meaning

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
        doubt = f"{column!r} {_MAY_SAY}, but is not obeyed."
        if None not in map(truth, values) and likely_meaning(name) is not False:
            return f"{doubt} {columns_flag(self._chosen, train=column)} trains only the rows where it is true or 1."
        if are_weights and not self._has_weights and likely_meaning(name) is not False:
            return f"{doubt} {columns_flag(self._chosen, weight=column)} multiplies each row's loss by it."
        return doubt
