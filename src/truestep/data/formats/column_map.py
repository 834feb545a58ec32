"""Finds the column that plays each role of a format, and reads rows by them."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

from truestep.config.roles import columns_flag, normal
from truestep.data.formats.catalog import Format
from truestep.data.formats.content import Content
from truestep.data.formats.fields import Fields, LeftOut, Unwanted, is_empty, number
from truestep.data.formats.labels import LABEL, Labelled, label_of, labelled_turns, labels_of_turns, last_answer
from truestep.data.rows import RowError

_ABSENT = object()


def columns_by_role(row_format: Format, columns: Sequence[str], named: Mapping[str, str]) -> dict[str, list[str]]:
    """List the columns that could play each of the format's roles. `named` are those that the user has named."""
    found = {role: [column] for role, column in named.items()}
    for role in (*row_format.roles, *row_format.optional):
        if role not in found:
            taken = {normal(name) for names in found.values() for name in names}
            found[role] = _candidates(role, row_format, [name for name in columns if normal(name) not in taken])
    return found


def _candidates(role: str, row_format: Format, columns: list[str]) -> list[str]:
    names = row_format.names_of(role)
    if role in row_format.names and names[0] in columns:
        return [names[0]]
    # Rows may spell one name in several ways. Two spellings in one row are found when it is read.
    wanted = set(map(normal, names))
    found = {normal(column): column for column in reversed(columns) if normal(column) in wanted}
    if row_format.regroup:  # exports have many ids and times, which --columns cannot choose between
        return [found[name] for name in map(normal, names) if name in found][:1]
    if role == "prompt" and "instruction" in found:
        found.pop("input", None)  # Alpaca's context
    return list(reversed(found.values()))


def ambiguity(rivals: Mapping[str, Sequence[str]], chosen: Mapping[str, str]) -> str:
    """Say that these roles each have several columns, and how to settle them all."""
    causes = [f"{' and '.join(map(repr, names))} could each be the {role}" for role, names in rivals.items()]
    flag = columns_flag(chosen, **{role: names[0] for role, names in rivals.items()})
    return f"{', and '.join(causes)}. Choose one, as in {flag}"


class ColumnMap:
    """A format, with the column that plays each of its roles. The `hidden` columns, by normal name, play none.

    `classes` are the words that the label's numbers stand for, if the dataset has such.
    """

    def __init__(
        self,
        row_format: Format,
        sources: dict[str, str],
        chosen: Mapping[str, str],
        hidden: Collection[str],
        has_cells: bool,
        classes: Sequence[str] = (),
    ) -> None:
        self.format, self.sources, self._classes = row_format, sources, classes
        self._chosen, self._hidden, self._has_cells = chosen, hidden, has_cells
        self._exact = {*chosen.values(), *(names[0] for names in row_format.names.values())}
        self._paths = lru_cache(maxsize=1000)(self._find_paths)
        self.name = " + ".join(sources[role] for role in row_format.roles)

    def uses(self, column: str) -> bool:
        return any(path[0] == column for path in self._paths((column,)).values())

    def by_role(self, fields: Fields) -> Fields:
        values = {}
        for role, path in self._paths(tuple(fields)).items():
            value = fields[path[0]]
            for step in path[1:]:
                value = value.get(step, _ABSENT) if isinstance(value, Mapping) else _ABSENT
            if self._has_cells and isinstance(value, str) and not value.strip():
                value = None  # a cell has no other way to say that it holds nothing
            if role == LABEL and self._classes:
                value = next((name for index, name in enumerate(self._classes) if index == number(value)), None)
            if value is not _ABSENT:
                values[role] = value
        return values

    def fits(self, rows: Sequence[Fields]) -> bool:
        if not any(map(self._fits_row, rows)):
            return False
        return self.format.fits_speakers is None or self.format.fits_speakers([self.value(row, "role") for row in rows])

    def value(self, fields: Fields, role: str) -> object:
        try:
            return self.by_role(fields).get(role)
        except RowError:
            return None

    def _fits_row(self, fields: Fields) -> bool:
        try:
            return self.format.fits is None or self.format.fits(self.by_role(fields))
        except RowError:
            return False

    def read(self, fields: Fields) -> Content:
        values = fields if self.format.regroup else self.by_role(fields)
        try:
            return self.format.read(values)
        except LeftOut:
            raise
        except RowError as problem:
            message = re.sub(r"^field '(\w+)", lambda it: f"field '{self.sources.get(it[1], it[1])}", str(problem))
            if isinstance(problem, Unwanted):
                path = self._paths(tuple(fields)).get(problem.role)
                column = path[0] if path else self.sources.get(problem.role, problem.role)
                message += f". {columns_flag(self._chosen, ignore=column)} leaves the column out"
            raise RowError(re.sub("is null$", "is empty", message) if self._has_cells else message) from None

    def labelled(self, fields: Fields, content: Content) -> list[Labelled]:
        """List the answers of a row that has been read, each with its label."""
        if self.format.take_apart:
            return self.format.take_apart(content)
        column, values = self.sources[LABEL], self.by_role(fields)
        if is_empty(values.get(LABEL)):
            raise RowError(f"field {column!r} is {'empty' if LABEL in values else 'missing'}")
        return [Labelled(last_answer(content), label_of(values[LABEL], column))]

    def labels_in(self, fields: Fields) -> list[object]:
        """List a row's labels as they are written: its own, or those of its turns."""
        if self.format.take_apart is labelled_turns:
            with suppress(RowError):
                return labels_of_turns(self.read(fields))
        return [self.value(fields, LABEL)] if LABEL in self.sources else []

    def _find_paths(self, header: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
        """Find the keys that lead to each role's value in rows with this header, whose case may vary by row."""
        visible = tuple(key for key in header if normal(key) not in self._hidden)
        roles = (*self.format.roles, *self.format.optional)
        return {role: path for role in roles if (path := self._path(role, header if role in self._chosen else visible))}

    def _path(self, role: str, header: tuple[str, ...]) -> tuple[str, ...]:
        source = self.sources.get(role)
        if source in self._exact and source in header:
            return (source,)
        taken = {normal(it) for other, it in self.sources.items() if other != role}
        names = {normal(source)} if source else set(map(normal, self.format.names_of(role))) - taken
        matches = [key for key in header if normal(key) in names]
        if len(matches) > 1:
            raise RowError(ambiguity({role: matches}, self._chosen))
        if not matches and source and "." in source:
            first, *steps = source.split(".")
            return next(((key, *steps) for key in header if normal(key) == normal(first)), ())
        return tuple(matches)
