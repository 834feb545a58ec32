"""Reads Parquet in batches that are sized beforehand, since a few bytes of it can stand for gigabytes."""

import json
import re
from contextlib import suppress
from typing import IO, Any, NamedTuple

import pyarrow as pa  # type: ignore[import-untyped, unused-ignore]
import pyarrow.compute as pc  # type: ignore[import-untyped, unused-ignore]
import pyarrow.parquet as pq  # type: ignore[import-untyped, unused-ignore]

from truestep.data.reading.parquet_lists import Largest, largest_row
from truestep.data.reading.parquet_sizes import Group, Page, footer_size, pages_of, row_groups
from truestep.data.reading.unpacking import Location, open_seekable
from truestep.data.rows import (
    MAX_BYTES_HELD,
    MAX_CHARACTERS,
    MAX_COLUMNS,
    MAX_DEPTH,
    MAX_VALUES,
    TOO_DEEP,
    TOO_LARGE,
    TOO_MANY_VALUES,
    TOO_WIDE,
    Records,
    RowError,
)
from truestep.errors import InputError, LimitError, one_line

_BATCH_ROWS, _BATCH_BYTES = 256, 40_000_000
_MAX_FOOTER, _MAX_PAGES, _MAX_ROW = 16_000_000, 200_000_000, 256_000_000
_BYTES_OF_A_VALUE = 16  # while Arrow decodes it
_BYTE_TYPES = (pa.binary(), pa.large_binary())


class _Plan(NamedTuple):
    batch_rows: int
    kept_coded: list[str]
    """The columns to read with their dictionary, as one row of them may repeat a long text any number of times."""


def parquet_records(location: Location) -> Records:
    with open_seekable(location) as file:
        try:
            if footer_size(file) > _MAX_FOOTER:
                raise LimitError(f"{location} has a footer larger than the limit of {_MAX_FOOTER // 10**6} MB.")
            metadata = pq.read_metadata(file)
            columns = [metadata.schema.column(index) for index in range(metadata.num_columns)]
            if len(columns) > MAX_COLUMNS:
                raise LimitError(f"{location}: {TOO_WIDE}.")
            if any(it.max_definition_level > 2 * MAX_DEPTH for it in columns):  # a list takes two
                raise LimitError(f"{location}: {TOO_DEEP}.")
            for index, group in enumerate(row_groups(file)):
                plan = _plan(file, group, columns, location)
                options = {"metadata": metadata, "read_dictionary": plan.kept_coded}
                table = pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False, **options)
                # But for these two types, each value takes at least a bit, so a small batch needs no measuring.
                is_plain = not re.search(r"dictionary<|: null\b", str(table.schema_arrow))
                for batch in table.iter_batches(plan.batch_rows, [index], use_threads=False):
                    is_small = is_plain and 8 * batch.get_total_buffer_size() < MAX_VALUES
                    yield from ((0, row) for row in batch.to_pylist()) if is_small else _rows(batch)
        except InputError:
            raise
        except Exception as error:  # pyarrow raises many kinds
            raise InputError(f"{location} cannot be read as Parquet: {one_line(error)}") from None


def class_names(location: Location, column: str) -> list[str]:
    """Read the names of a `ClassLabel`. The file's first rows must have been read, which checks its footer."""
    with open_seekable(location) as file, suppress(LookupError, TypeError, ValueError, RecursionError):
        features = json.loads(pq.read_schema(file).metadata[b"huggingface"])["info"]["features"]
        return list(map(str, features[column]["names"]))
    return []


def _plan(file: IO[bytes], group: Group, columns: list[Any], location: Location) -> _Plan:
    """Check a row group against the limits, and decide how to read it."""
    if not group.rows:
        return _Plan(_BATCH_ROWS, [])
    if (values := sum(it.values for it in group.chunks)) > group.rows * MAX_VALUES:
        raise LimitError(f"{location}: {TOO_MANY_VALUES}.")
    pages = [list(pages_of(file, chunk)) for chunk in group.chunks]
    _check_pages(pages, location)
    widths = [_BYTES_OF_A_VALUE + max(column.length, 0) for column in columns]
    # A small group may be held whole, so its lists need no measuring.
    is_small = sum(it.unpacked + it.values * widths[at] for at, own in enumerate(pages) for it in own) <= _MAX_ROW

    row_bytes, kept_coded = 1, []
    for column, chunk, own, width in zip(columns, group.chunks, pages, widths, strict=True):
        dictionary = sum(it.unpacked for it in own if it.is_dictionary)
        data = [it for it in own if not it.is_dictionary]
        row = Largest(1, max((it.unpacked for it in data), default=0))  # no text is longer than its page
        if column.max_repetition_level and (not is_small or any(it.shares_prefixes for it in data)):
            row = largest_row(file, data, chunk.codec, column)
        row_bytes += row.values * width
        if column.physical_type != "BYTE_ARRAY":
            continue
        may_repeat = column.max_repetition_level and dictionary * chunk.values > MAX_BYTES_HELD
        if may_repeat and dictionary * 2 > chunk.unpacked:
            kept_coded.append(column.path)
            row_bytes += row.bytes
        else:
            row_bytes += max(dictionary, row.bytes)
    if row_bytes > _MAX_ROW:
        raise LimitError(
            f"{location} has a row that may unpack to {row_bytes // 10**6:,} MB, and the limit is {_MAX_ROW // 10**6} "
            f"MB. A record may have {MAX_CHARACTERS:,} characters and {MAX_VALUES:,} values; if none has more, write "
            "the file with a smaller row_group_size."
        )
    by_bytes, by_values = _BATCH_BYTES // row_bytes, MAX_VALUES * group.rows // max(values, 1)
    return _Plan(max(1, min(_BATCH_ROWS, by_bytes, by_values)), kept_coded)


def _check_pages(pages: list[list[Page]], location: Location) -> None:
    """Check what is open at once: each column's dictionary and one page, with any lengths that it decodes ahead."""
    size = 0
    for own in pages:
        data = [it.unpacked + it.shares_prefixes * it.values * _BYTES_OF_A_VALUE for it in own if not it.is_dictionary]
        size += sum(it.unpacked for it in own if it.is_dictionary) + max(data, default=0)
    if size > _MAX_PAGES:
        raise LimitError(
            f"{location} has pages that unpack to {size // 10**6:,} MB at once, and the limit is "
            f"{_MAX_PAGES // 10**6} MB. A record may have {MAX_CHARACTERS:,} characters; if none has more, write the "
            "file with a smaller row_group_size."
        )


def _rows(batch: Any) -> Records:
    """Convert a batch to Python's objects, a few rows at a time if it is large."""
    sizes = [_size(column) for column in batch.columns]
    values, characters = sum(it[0] for it in sizes), sum(it[1] for it in sizes)
    if values <= MAX_VALUES and characters <= MAX_CHARACTERS:
        yield from ((0, row) for row in batch.to_pylist())
    elif (half := batch.num_rows // 2) > 0:
        yield from _rows(batch.slice(0, half))
        yield from _rows(batch.slice(half))
    else:
        yield 0, RowError(TOO_MANY_VALUES if values > MAX_VALUES else TOO_LARGE)


def _size(array: Any) -> tuple[int, int]:
    """Count the keys and values, and the characters, that an array would have in Python."""
    if isinstance(array, pa.ExtensionArray):
        return _size(array.storage)
    if isinstance(array, pa.MapArray):
        start, end = array.offsets[0].as_py(), array.offsets[-1].as_py()
        parts = [array.values[start:end]]
    elif hasattr(array, "flatten"):  # a struct or a list
        parts = array.flatten() if isinstance(array, pa.StructArray) else [array.flatten()]
    else:
        is_coded = isinstance(array, pa.DictionaryArray)
        if (lengths := _lengths(array.dictionary if is_coded else array)) is None:
            return len(array), 0
        return len(array), pc.sum(lengths.take(array.indices) if is_coded else lengths).as_py() or 0
    sizes = [_size(part) for part in parts]
    keys = len(array) * len(parts) if isinstance(array, pa.StructArray) else 0
    return len(array) + keys + sum(it[0] for it in sizes), sum(it[1] for it in sizes)


def _lengths(array: Any) -> Any:
    if pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
        # Counting characters is slower than counting bytes, and matters only near the limit.
        return pc.utf8_length(array) if array.nbytes > MAX_CHARACTERS else pc.binary_length(array)
    return pc.binary_length(array) if array.type in _BYTE_TYPES or pa.types.is_fixed_size_binary(array.type) else None
