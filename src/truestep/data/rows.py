"""Rows, each with the place it came from, out of a list, a dataset or a JSON file."""

import json
import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from truestep.errors import InputError, suggestion

_VISIBLE = re.compile(r"\S")


@dataclass(frozen=True)
class Row:
    fields: Mapping[str, Any]
    origin: str


@dataclass(frozen=True)
class Table:
    name: str
    rows: list[Row]

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name, value in row.fields.items() if value is not None))


class RowError(Exception):
    """What is wrong with one row. Whoever catches it adds the row's origin."""


def read_table(source: Any, name: str) -> Table:
    """`name` is what messages call a source that is not a file."""
    if isinstance(source, Table):
        return source
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        records = _file_records(Path(source).expanduser())
    elif isinstance(source, Mapping):
        raise InputError(
            f"{name} is a mapping with the keys {reprlib.repr(list(source))}. Pass one split, or a list of rows."
        )
    elif isinstance(source, Sized) and hasattr(source, "__getitem__"):
        records = ((place_in_list(index), record) for index, record in enumerate(_each_record(source)))
    else:
        raise InputError(
            f"{name} must be a list of dicts, a datasets.Dataset or the path of a JSON or JSONL file, not "
            f"{type(source).__name__}. To train on a stream, collect its rows in a list."
        )

    rows = []
    for place, record in records:
        if not isinstance(record, Mapping):
            raise InputError(f"{name}, {place}: a row must have named fields, but this is {reprlib.repr(record)}.")
        rows.append(Row(record, f"{name}, {place}"))
    if not rows:
        raise InputError(f"{name} is empty: it has no rows.")
    return Table(name, rows)


def place_in_list(index: int) -> str:
    return f"row {index + 1} (index {index})"


def _each_record(dataset: Any) -> Iterable[Any]:
    # A torch dataset without `__iter__` may never raise IndexError.
    return dataset if isinstance(dataset, Iterable) else (dataset[index] for index in range(len(dataset)))


def _file_records(path: Path) -> Iterator[tuple[str, Any]]:
    values = list(_json_values(_file_text(path), path))
    if len(values) == 1 and isinstance(array := values[0][1], list):
        for number, record in enumerate(array, 1):
            yield f"row {number}", record
    else:
        for number, (line, record) in enumerate(values, 1):
            yield f"row {number}" if line == number else f"row {number} (line {line})", record


def _file_text(path: Path) -> str:
    if not path.exists():
        neighbours = os.listdir(path.parent) if path.parent.is_dir() else []
        raise InputError(f"The data file {path} does not exist.{suggestion(path.name, neighbours)}")
    if path.is_dir() or path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet", ".gz", ".arrow"):
        raise InputError(f"{path} is not a JSON or JSONL file. Convert it, or load it in Python and pass its rows.")
    try:
        raw = path.read_bytes()
        return raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise InputError(f"The data file {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not {error.encoding} text. Save the file as UTF-8.") from None


def _json_values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each top-level value with the line it starts on, which covers an array, JSON Lines and indented objects."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)
    line, start, end = 1, 0, 0
    while found := _VISIBLE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A record that is left open is only noticed on a later line.
            where = "" if error.lineno == line or text[start] == "[" else f", in the row that starts on line {line}"
            raise InputError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}){where}."
            ) from None
        except (RowError, RecursionError, ValueError) as error:
            raise InputError(f"{path}, in the value that starts on line {line}: {error}.") from None
        yield line, value


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise RowError(f"field {max(record, key=keys.count)!r} appears twice in {reprlib.repr(record)}")
    return record
