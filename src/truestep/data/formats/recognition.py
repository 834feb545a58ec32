"""Picks the format of a file or a dataset from its first rows, or says why it has none."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from truestep.config.roles import ABOUT_TRAINING, ALIASES, columns_flag, ignored_columns, normal
from truestep.data.formats.catalog import Format, pair_formats, sft_formats
from truestep.data.formats.column_map import ColumnMap, ambiguity, columns_by_role
from truestep.data.formats.fields import is_empty
from truestep.data.formats.other_columns import holds_prose
from truestep.data.reading.tables import Part, Record
from truestep.errors import InputError, first_few, suggestion

_ROWS_FITTED = 50


class Recognition:
    """The first readable rows of a part, seen through what `--columns` has `chosen`."""

    def __init__(self, part: Part, head: list[Record], chosen: Mapping[str, str]) -> None:
        self._part, self._head, self._chosen = part, head, chosen
        self._named = {role: column for role, column in chosen.items() if role not in ABOUT_TRAINING}
        self._all_columns = list(dict.fromkeys(name for record in head for name in record.fields))
        flags = [chosen[role] for role in ("train", "weight") if role in chosen]
        self._hidden = {*map(normal, (*flags, *ignored_columns(chosen))), *self._unclear_reasoning()}
        self._columns = [name for name in self._all_columns if normal(name) not in self._hidden]
        if head:
            self._check_columns()

    def column_map(self, formats: Sequence[Format]) -> ColumnMap:
        """Pick one format for the whole part, so that a row which lacks a field is reported, not read as another."""
        self._check_roles(formats)
        for candidate, found in self._matches(formats):
            if rivals := {role: names for role, names in found.items() if len(names) > 1}:
                raise InputError(f"{self._part.name}: {ambiguity(rivals, self._chosen)}.")
            if "completion" not in self._named and _is_an_option(found.get("completion", ()), self._columns):
                raise InputError(
                    f"{self._part.name}: {found['completion'][0]!r} looks like the first of several options, not the "
                    f"answer. Name the answer's column with {columns_flag(self._chosen, completion='NAME')}."
                )
            if candidate.regroup and self._chosen.keys() & {"train", "weight"}:
                raise InputError(
                    f"{self._part.name} is a message tree, whose rows --columns cannot pick or weight. "
                    "Give the answers a field 'weight'."
                )
            return self._map(candidate, found)
        raise InputError(f"{self._head[0].origin}: {self._why_none_of(formats)}")

    def has_format(self, formats: Sequence[Format]) -> bool:
        return any(self._matches(formats))

    def _check_columns(self) -> None:
        present = set(map(normal, self._all_columns))
        for role, column in self._chosen.items():
            names = {column} if role in ABOUT_TRAINING else {column, column.partition(".")[0]}
            if role != "ignore" and present.isdisjoint(map(normal, names)):  # one file of several may have it
                raise InputError(
                    f"{self._part.name} has no column {column!r} for --columns, only {_listed(self._all_columns)}."
                    f"{suggestion(column, map(str, self._all_columns))}"
                )

    def _check_roles(self, formats: Sequence[Format]) -> None:
        for role in self._named:
            if not any(role in (*it.roles, *it.optional) for it in formats):
                raise InputError(f"--columns names {role!r}, which is in none of the formats here: {_names(formats)}.")
        if not any(map(self._takes_named, formats)):
            roles = " and ".join(map(repr, self._named))
            raise InputError(f"--columns names {roles}, but no format has all of these roles: {_names(formats)}.")

    def _unclear_reasoning(self) -> set[str]:
        """Name the columns that are called reasoning, but hold something else or are one of several."""
        called = [name for name in self._all_columns if normal(name) in ALIASES["reasoning"]]
        ruled_out = set(map(normal, (*self._chosen.values(), *ignored_columns(self._chosen))))
        values = {name: self._values(name) for name in called if normal(name) not in ruled_out}
        prose = {normal(name) for name, given in values.items() if given and holds_prose(given)}
        return {normal(name) for name, given in values.items() if given} - (prose if len(prose) == 1 else set())

    def _values(self, column: str) -> list[object]:
        return [value for record in self._head if not is_empty(value := record.fields.get(column))]

    def _matches(self, formats: Sequence[Format]) -> Iterator[tuple[Format, dict[str, list[str]]]]:
        filled = set(filled_columns(self._head, self._part.has_cells))
        for columns in ([name for name in self._columns if name in filled], self._columns):
            for candidate in filter(self._takes_named, formats):
                found = columns_by_role(candidate, columns, self._named)
                if all(found[role] for role in candidate.roles):
                    fits = self._map(candidate, found).fits
                    if any(fits(record.fields) for record in islice(self._head, _ROWS_FITTED)):
                        yield candidate, found

    def _map(self, candidate: Format, found: dict[str, list[str]]) -> ColumnMap:
        sources = {role: names[0] for role, names in found.items() if names}
        return ColumnMap(candidate, sources, self._chosen, self._hidden, self._part.has_cells)

    def _takes_named(self, candidate: Format) -> bool:
        """Tell whether a format has the named roles. A basic one with names of its own is only for those."""
        for role, column in self._named.items():
            if role not in (*candidate.roles, *candidate.optional):
                return False
            has_own_name = candidate.is_basic and role in candidate.names and role != "text"
            if has_own_name and normal(column) != normal(candidate.names[role][0]):
                return False
        return True

    def _why_none_of(self, formats: Sequence[Format]) -> str:
        def missing(candidate: Format) -> list[str]:
            found = columns_by_role(candidate, self._columns, self._named)
            return [role for role in candidate.roles if not found[role]]

        def nearness(candidate: Format) -> int:
            return len(candidate.roles) - len(missing(candidate)) if candidate.is_basic or candidate.is_pair else 0

        usable = [it for it in formats if self._takes_named(it) and not it.fits]
        nearest = max(usable, key=nearness, default=formats[0])
        if not nearness(nearest):
            nearest = max((it for it in usable if "prompt" in it.roles and it.is_basic), key=_size, default=nearest)
            nearest = nearest if "prompt" in nearest.roles else next(reversed(usable), nearest)
        lacks, found = missing(nearest), columns_by_role(nearest, self._columns, self._named)
        lacked = f"field {nearest.names_of(lacks[0])[0]!r} is missing" if nearness(nearest) and lacks else None
        state = (
            f"{lacked or 'no known format'}. The rows have the fields {_listed(self._all_columns)}, "
            f"and need one of: {_names(formats)}."
        )

        wants_pairs = any(it.is_pair for it in formats)
        if not wants_pairs and self.has_format(pair_formats()):
            better = columns_by_role(pair_formats()[1], self._columns, {})["chosen"]
            flag = better and columns_flag(self._chosen, completion=better[0])
            alone = f" {flag} trains only the chosen answers." if better and lacks == ["completion"] else ""
            return f"{state} They are pairs of answers, which dpo trains.{alone}"
        spare = len(self._columns) - sum(bool(found[role]) for role in nearest.roles)
        is_nested = any(isinstance(value, Mapping) for value in self._head[0].fields.values())
        header = " If the first row is no header, add one." if self._part.has_cells else ""
        if spare >= len(lacks) or is_nested:
            flag = columns_flag(self._chosen, **dict.fromkeys(lacks, "NAME"))
            return f"{state} Say which is which with --columns, as in {flag}.{header}"
        if wants_pairs and self.has_format(sft_formats()):
            return f"{state} No row has two answers to compare. They are rows for sft."
        if lacked and "prompt" not in lacks:
            return f"{state} There is a prompt, but no {'pair of answers' if wants_pairs else 'answer'} to train."
        if not wants_pairs and len(self._columns) == 1 and not self._named:
            flag = columns_flag(self._chosen, text=self._columns[0])
            return f"{state} {flag} trains the column as plain text.{header}"
        return state + header


def filled_columns(records: list[Record], has_cells: bool) -> list[str]:
    """List the columns that have a value in at least one record."""
    items = (item for record in records for item in record.fields.items())
    return list(dict.fromkeys(name for name, it in items if it is not None and not (has_cells and it == "")))


def _size(row_format: Format) -> int:
    return len(row_format.roles)


def _is_an_option(answers: Sequence[str], columns: list[str]) -> bool:
    return "a" in map(normal, answers) and "b" in map(normal, columns)


def _names(formats: Sequence[Format]) -> str:
    return "; ".join(dict.fromkeys(it.name for it in [it for it in formats if it.is_basic] or formats))


def _listed(columns: list[str]) -> str:
    return f"[{first_few([reprlib.repr(name) for name in columns], ', ', shown=12)}]"
