"""Measures the largest row of a Parquet column of lists, which pyarrow tells only by building it."""

import io
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import pyarrow as pa  # type: ignore[import-untyped, unused-ignore]

from truestep.data.reading.parquet_sizes import Page, signed, unsigned

_CODECS = {1: "snappy", 2: "gzip", 4: "brotli", 5: "lz4_raw", 6: "zstd", 7: "lz4_raw"}
_HADOOP_LZ4, _HADOOP_PREFIX = 5, 8


class Largest(NamedTuple):
    values: int
    bytes: int
    """Of the pages that a row lies on."""


def largest_row(file: IO[bytes], pages: list[Page], codec: int, column: Any) -> Largest:
    most_values = most_bytes = values = size = 0
    for page in pages:
        levels, data = _contents(file, page, codec, column)
        page_size = page.unpacked + (sum(_prefix_lengths(data, page.values)) if page.shares_prefixes else 0)
        size += page_size
        for level, count in _runs(levels, column.max_repetition_level.bit_length(), page.values):
            most_bytes = max(most_bytes, size)
            values, size = (values + count, size) if level else (1, page_size)  # level 0 starts a row
            most_values = max(most_values, values)
    return Largest(most_values, most_bytes)


def _contents(file: IO[bytes], page: Page, codec: int, column: Any) -> tuple[IO[bytes], IO[bytes]]:
    """Return a page's repetition levels and its values."""
    file.seek(page.start)
    levels = [file.read(size) for size in page.level_sizes]  # which a page of version 2 does not compress
    content = file.read(page.packed - sum(page.level_sizes))
    if codec and page.is_compressed and (size := page.unpacked - sum(page.level_sizes)):
        content = content[_HADOOP_PREFIX:] if codec == _HADOOP_LZ4 else content
        content = pa.decompress(content, size, _CODECS[codec], asbytes=True)
    data = io.BytesIO(content)
    levels = levels or [data.read(int.from_bytes(data.read(4), "little")) for _ in ("repetition", "definition")]
    return io.BytesIO(levels[0]), data


def _runs(levels: IO[bytes], width: int, left: int) -> Iterator[tuple[int, int]]:
    """Yield each level and how often it repeats, from Parquet's mix of runs and packed bits."""
    while left > 0:
        count, is_packed = divmod(unsigned(levels), 2)
        count = min(left, 8 * count if is_packed else count)
        if is_packed:
            yield from ((level, 1) for level in _unpacked_bits(levels, width, count))
        elif count:
            yield int.from_bytes(levels.read((width + 7) // 8), "little"), count
        else:
            raise ValueError("a page's levels are damaged")
        left -= count


def _prefix_lengths(data: IO[bytes], most: int) -> Iterator[int]:
    """Yield how many bytes each text shares with the one before it, from Parquet's blocks of differences."""
    block_size, pieces, count, length = unsigned(data), unsigned(data), unsigned(data), signed(data)
    if count > most or not 0 < pieces <= block_size:
        raise ValueError("a page's lengths are damaged")
    left = count - 1  # the first text shares nothing
    while left > 0:
        least = signed(data)
        for width in data.read(pieces):
            for difference in _unpacked_bits(data, width, min(left, block_size // pieces)):
                length = (length + least + difference) % 2**32
                left -= 1
                yield length


def _unpacked_bits(file: IO[bytes], width: int, count: int) -> Iterator[int]:
    for start in range(0, count, 8):
        if len(eight := file.read(width)) < width:
            raise ValueError("a page ends too soon")
        bits = int.from_bytes(eight, "little")
        for place in range(min(8, count - start)):
            yield (bits >> place * width) % (1 << width)
