"""Reads the sizes that a Parquet file states in its footer and in its pages' headers. Damage is a `ValueError`.

pyarrow unpacks a page whole without telling its size, and aborts the process when asked about a damaged column.
"""

import io
import os
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

# The types of Thrift's compact protocol, in which Parquet writes both. A struct's fields are numbered.
_TRUE, _FALSE, _BYTE, _DOUBLE, _BINARY, _LIST, _STRUCT = 1, 2, 3, 7, 8, 9, 12
_INTEGERS = (4, 5, 6)
_MAX_DEPTH = 16
_DICTIONARY_PAGE, _DELTA_BYTE_ARRAY = 2, 7


class Chunk(NamedTuple):
    """One column of a row group."""

    values: int
    unpacked: int
    packed: int
    start: int
    codec: int


class Page(NamedTuple):
    is_dictionary: bool
    unpacked: int
    packed: int
    start: int
    values: int
    shares_prefixes: bool
    """Whether a text is stored as its difference from the one before, and so may take no room."""
    level_sizes: tuple[int, ...]
    """Of the repetition and the definition levels, in a page of version 2."""
    is_compressed: bool


class Group(NamedTuple):
    rows: int
    chunks: list[Chunk]


def footer_size(file: IO[bytes]) -> int:
    if file.seek(0, os.SEEK_END) >= 12:
        file.seek(-8, os.SEEK_END)
        size, mark = int.from_bytes(file.read(4), "little"), file.read(4)
        if mark == b"PAR1" and size + 12 <= file.tell():
            return size
    raise ValueError("its footer is missing, as in an unfinished or an encrypted file")


def row_groups(file: IO[bytes]) -> list[Group]:
    size = footer_size(file)
    file.seek(-8 - size, os.SEEK_END)
    footer = _struct(io.BytesIO(file.read(size)))
    try:
        return [Group(group[3], [_chunk(column[3]) for column in group[1]]) for group in footer[4]]
    except (KeyError, TypeError):
        raise ValueError("its footer is damaged") from None


def _chunk(fields: dict[int, int]) -> Chunk:
    start = min(filter(None, (fields[9], fields.get(11))), default=0)  # of the data, or of a dictionary before it
    return Chunk(values=fields[5], unpacked=fields[6], packed=fields[7], start=start, codec=fields[4])


def pages_of(file: IO[bytes], chunk: Chunk) -> Iterator[Page]:
    file.seek(chunk.start)
    while file.tell() < chunk.start + chunk.packed:
        header = _struct(file)
        kind, unpacked, packed = (header.get(field, -1) for field in (1, 2, 3))
        if min(unpacked, packed) < 0:
            raise ValueError("a page does not state its size")
        first, second = header.get(5, {}), header.get(8, {})  # the headers of version 1 and 2
        yield Page(
            is_dictionary=kind == _DICTIONARY_PAGE,
            unpacked=unpacked,
            packed=packed,
            start=file.tell(),
            values=(first or second).get(1, 0),
            shares_prefixes=_DELTA_BYTE_ARRAY in (first.get(2), second.get(4)),
            level_sizes=(second[6], second[5]) if second else (),
            is_compressed=second.get(7, True),
        )
        file.seek(packed, os.SEEK_CUR)


def _struct(file: IO[bytes], depth: int = 0) -> dict[int, Any]:
    fields, number = {}, 0
    while tag := _byte(file):
        step, kind = divmod(tag, 16)
        number = number + step if step else signed(file)
        fields[number] = kind == _TRUE if kind in (_TRUE, _FALSE) else _value(file, kind, depth + 1)
    return fields


def _value(file: IO[bytes], kind: int, depth: int) -> Any:
    """Read a whole number, a struct or a list. Anything else is passed over."""
    if kind in _INTEGERS:
        return signed(file)
    if kind == _STRUCT and depth < _MAX_DEPTH:
        return _struct(file, depth)
    if kind == _LIST and depth < _MAX_DEPTH:
        count, kind = divmod(_byte(file), 16)
        return [_value(file, kind, depth + 1) for _ in range(unsigned(file) if count == 15 else count)]
    if kind in (_TRUE, _FALSE, _BYTE, _DOUBLE):
        return bytes(_byte(file) for _ in range(8 if kind == _DOUBLE else 1))
    if kind == _BINARY:
        file.seek(unsigned(file), os.SEEK_CUR)
        return None
    raise ValueError("its footer or a page's header is damaged")


def signed(file: IO[bytes]) -> int:
    half, is_negative = divmod(unsigned(file), 2)
    return -half - 1 if is_negative else half


def unsigned(file: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 70, 7):
        has_more, bits = divmod(_byte(file), 128)
        number += bits << shift
        if not has_more:
            return number
    raise ValueError("it states a number that is too long")


def _byte(file: IO[bytes]) -> int:
    if not (byte := file.read(1)):
        raise ValueError("it ends inside its footer or a page's header")
    return byte[0]
