"""Reads the sizes of a Parquet column's pages from their headers.

pyarrow unpacks a page whole, and tells only the size of all of a column's pages together.
"""

import os
from collections.abc import Iterator
from typing import IO

# The types of Thrift's compact protocol that a page's header uses.
_TRUE, _FALSE, _BINARY, _STRUCT = 1, 2, 8, 12
_INTEGERS = (4, 5, 6)
_KIND, _UNPACKED_SIZE, _PACKED_SIZE = 1, 2, 3
_DICTIONARY_PAGE = 2


def page_sizes(file: IO[bytes], start: int, length: int) -> Iterator[tuple[bool, int]]:
    """Yield for each page whether it is the dictionary, and its unpacked size. Raises `ValueError` for damage."""
    file.seek(start)
    while file.tell() < start + length:
        header = _integers_of_struct(file)
        if min(header.get(_UNPACKED_SIZE, -1), header.get(_PACKED_SIZE, -1)) < 0:
            raise ValueError("a page does not state its size")
        yield header.get(_KIND) == _DICTIONARY_PAGE, header[_UNPACKED_SIZE]
        file.seek(header[_PACKED_SIZE], os.SEEK_CUR)


def _integers_of_struct(file: IO[bytes], depth: int = 0) -> dict[int, int]:
    """Read a struct, and return its whole numbers by field."""
    integers, field = {}, 0
    while tag := _byte(file):
        step, kind = divmod(tag, 16)
        field = field + step if step else _signed(file)
        if kind in _INTEGERS:
            integers[field] = _signed(file)
        elif kind == _BINARY:
            file.seek(_unsigned(file), os.SEEK_CUR)
        elif kind == _STRUCT and depth < 8:
            _integers_of_struct(file, depth + 1)
        elif kind not in (_TRUE, _FALSE):
            raise ValueError("a page's header is damaged")
    return integers


def _signed(file: IO[bytes]) -> int:
    half, is_negative = divmod(_unsigned(file), 2)
    return -half - 1 if is_negative else half


def _unsigned(file: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 70, 7):
        has_more, bits = divmod(_byte(file), 128)
        number += bits << shift
        if not has_more:
            return number
    raise ValueError("a page's header is damaged")


def _byte(file: IO[bytes]) -> int:
    if not (byte := file.read(1)):
        raise ValueError("the file ends inside a page's header")
    return byte[0]
