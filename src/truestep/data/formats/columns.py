"""Recognises the format of rows by their columns, and reads each row in that format."""

import re
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, filterfalse, islice
from typing import NamedTuple

from truestep.config.roles import ALIASES, normal
from truestep.data.formats.catalog import Content, Format
from truestep.data.reading.tables import Part, Record, Table
from truestep.data.rows import RowError
from truestep.errors import InputError, first_few, suggestion

ROWS_EXAMINED = 1000

_CHARACTERS_EXAMINED = 4_000_000
_ABSENT = object()


class Read(NamedTuple):
    """A row with its content, or with what is wrong with it."""

    number: int
    record: Record
    content: Content | None
    problem: str | None


class ColumnMap:
    """A format, with the column that plays each of its roles."""

    def __init__(self, row_format: Format, sources: dict[str, str], chosen: Mapping[str, str], has_cells: bool) -> None:
        self._format, self._sources, self._has_cells = row_format, sources, has_cells
        self._exact = {*chosen.values(), *row_format.names.values()}
        self._paths = lru_cache(maxsize=1000)(self._find_paths)
        self.name = " + ".join(sources[role] for role in row_format.roles)

    def uses(self, column: str) -> bool:
        return any(path[0] == column for path in self._paths((column,)).values())

    def read(self, fields: Mapping[str, object]) -> Content:
        values = {}
        for role, path in self._paths(tuple(fields)).items():
            value = fields[path[0]]
            for step in path[1:]:
                value = value.get(step, _ABSENT) if isinstance(value, Mapping) else _ABSENT
            if self._has_cells and isinstance(value, str) and not value.strip():
                value = None  # a cell has no other way to say that it holds nothing
            if value is not _ABSENT:
                values[role] = value
        try:
            return self._format.read(values)
        except RowError as problem:
            message = re.sub(r"^field '(\w+)", lambda it: f"field '{self._sources.get(it[1], it[1])}", str(problem))
            raise RowError(re.sub("is null$", "is empty", message) if self._has_cells else message) from None

    def _find_paths(self, header: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
        """Find the keys that lead to each role's value in rows with this header, whose case may vary by row."""
        roles = (*self._format.roles, *self._format.optional)
        return {role: path for role in roles if (path := self._path(role, header))}

    def _path(self, role: str, header: tuple[str, ...]) -> tuple[str, ...]:
        source = self._sources.get(role)
        if source in self._exact and source in header:
            return (source,)
        taken = {normal(it) for other, it in self._sources.items() if other != role}
        names = {normal(source)} if source else set(ALIASES.get(role, (role,))) - taken
        matches = [key for key in header if normal(key) in names]
        if len(matches) > 1:
            raise RowError(_two_candidates(role, matches))
        if not matches and source and "." in source:
            first, *steps = source.split(".")
            return next(((key, *steps) for key in header if normal(key) == normal(first)), ())
        return tuple(matches)


@dataclass(frozen=True)
class Recogniser:
    formats: Sequence[Format]
    chosen: Mapping[str, str]
    """The column that `--columns` names for each role."""

    def rows(self, table: Table, on_format: Callable[[str, list[str]], None] = lambda *_: None) -> Iterator[Read]:
        """Yield each row with its content. Calls `on_format` with each part's format and its unused columns."""
        number = 0
        for part in table.parts:
            records = part.records()
            head = head_of(records)
            column_map = self._column_map(part, head)
            if column_map:
                on_format(column_map.name, list(filterfalse(column_map.uses, _filled_columns(head, part.has_cells))))
            for record in chain(head, records):
                number += 1
                try:
                    if record.problem or not column_map:
                        raise RowError(record.problem or "the rows before it cannot be read, so it has no format")
                    read = Read(number, record, column_map.read(record.fields), None)
                except RowError as problem:
                    read = Read(number, record, None, str(problem))
                yield read

    def _column_map(self, part: Part, head: list[Record]) -> ColumnMap | None:
        """Pick one format for the whole part, so that a row which lacks a field is reported, not read as another."""
        if not (readable := [record for record in head if not record.problem]):
            return None
        every = list(dict.fromkeys(name for record in readable for name in record.fields))
        self._check_chosen(part, every)
        for columns in (_filled_columns(readable, part.has_cells), every):
            for candidate in self.formats:
                if sources := self._sources(candidate, columns, part):
                    if "completion" not in self.chosen and _is_an_option(sources.get("completion"), every):
                        raise InputError(
                            f"{part.name}: {sources['completion']!r} looks like the first of several options, not the "
                            "answer. Name the answer's column with --columns completion=NAME."
                        )
                    return ColumnMap(candidate, sources, self.chosen, part.has_cells)
        raise self._no_format(readable[0], every, part)

    @property
    def _names(self) -> str:
        return "; ".join(dict.fromkeys(it.name for it in self.formats))

    def _check_chosen(self, part: Part, columns: list[str]) -> None:
        for role, column in self.chosen.items():
            if not any(role in (*it.roles, *it.optional) for it in self.formats):
                raise InputError(f"--columns names {role!r}, which is in none of the formats here: {self._names}.")
            if not {normal(column), normal(column.partition(".")[0])} & set(map(normal, columns)):
                raise InputError(
                    f"{part.name} has no column {column!r} for --columns, only {_listed(columns)}."
                    f"{suggestion(column, map(str, columns))}"
                )

    def _sources(self, candidate: Format, columns: list[str], part: Part) -> dict[str, str] | None:
        roles = (*candidate.roles, *candidate.optional)
        for role, column in self.chosen.items():
            has_another_name = role != "text" and normal(column) != normal(candidate.names.get(role, column))
            if role not in roles or has_another_name:
                return None
        found = {role: [self.chosen[role]] for role in self.chosen}
        for role in roles:
            if role not in found:
                taken = {normal(name) for names in found.values() for name in names}
                found[role] = _candidates(role, candidate, [name for name in columns if normal(name) not in taken])
        if not all(found[role] for role in candidate.roles):
            return None
        for role, names in found.items():
            if len(names) > 1:
                raise InputError(f"{part.name}: {_two_candidates(role, names)}.")
        return {role: names[0] for role, names in found.items() if names}

    def _no_format(self, first: Record, columns: list[str], part: Part) -> InputError:
        def missing(candidate: Format) -> list[str]:
            return [it for it in candidate.roles if it not in self.chosen and not _candidates(it, candidate, columns)]

        usable = [it for it in self.formats if set(self.chosen) <= {*it.roles, *it.optional}] or self.formats
        nearest = max(usable, key=lambda candidate: len(candidate.roles) - len(missing(candidate)))
        lacks = missing(nearest)
        is_near = 0 < len(lacks) < len(nearest.roles)
        hint = f"field {nearest.names.get(lacks[0], lacks[0])!r} is missing. " if is_near else "no known format. "
        roles = max((it.roles for it in self.formats if "prompt" in it.roles), key=len, default=("text",))
        example = ",".join(f"{role}=NAME" for role in roles)
        header = " If the first row is no header, add one." if part.has_cells else ""
        return InputError(
            f"{first.origin}: {hint}The rows have the fields {_listed(columns)}, and need one of: {self._names}. "
            f"Say which is which with --columns, as in `--columns {example}`.{header}"
        )


def head_of(records: Iterator[Record]) -> list[Record]:
    """Take the first rows, from which the format is recognised. It takes fewer if they are large."""
    head, size = [], 0
    for record in islice(records, ROWS_EXAMINED):
        head.append(record)
        size += sum(len(value) for value in record.fields.values() if isinstance(value, str))
        if size > _CHARACTERS_EXAMINED:
            break
    return head


def _filled_columns(records: list[Record], has_cells: bool) -> list[str]:
    """List the columns that have a value in at least one record."""
    items = (item for record in records for item in record.fields.items())
    return list(dict.fromkeys(name for name, it in items if it is not None and not (has_cells and it == "")))


def _candidates(role: str, candidate: Format, columns: list[str]) -> list[str]:
    if (name := candidate.names.get(role)) in columns:
        return [name]
    names = [normal(name)] if name else ALIASES.get(role, (role,))
    # Rows may spell one name in several ways. Two spellings in one row are found when it is read.
    found = {normal(column): column for column in reversed(columns) if normal(column) in names}
    if role == "prompt" and "instruction" in found:
        found.pop("input", None)  # Alpaca's context
    return list(reversed(found.values()))


def _is_an_option(column: str | None, columns: list[str]) -> bool:
    return normal(column) == "a" and "b" in map(normal, columns)


def _two_candidates(role: str, names: list[str]) -> str:
    return f"{' and '.join(map(repr, names))} could each be the {role}. Choose one, as in `--columns {role}={names[0]}`"


def _listed(columns: list[str]) -> str:
    return f"[{first_few([reprlib.repr(name) for name in columns], ', ', shown=12)}]"
