"""Joins several sets into one table, in which each keeps a format of its own."""

import hashlib
import logging
import math
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.data.reading.files import DataFile
from truestep.data.reading.tables import Part, Table
from truestep.data.rows import row_count
from truestep.errors import InputError, first_few

log = logging.getLogger(__name__)

SPLIT_SEED = 42  # fixed, so that all processes and a resumed run hold the same rows out
_ROWS_SEARCHED = 1000


class Source(NamedTuple):
    """One set of a mixture."""

    name: str
    parts: list[Part]


def counted(parts: Sequence[Part]) -> list[Part]:
    """Give each part the span of all its rows, unless it has one. A file is read through for that."""

    def size(part: Part) -> int:
        return sum(1 for _ in part.source.records()) if isinstance(part.source, DataFile) else len(part.source)

    return [replace(part, span=range(size(part))) if part.span is None else part for part in parts]


def size_of(parts: Sequence[Part]) -> int:
    return sum(len(part.span or ()) for part in counted(parts))


def sliced(parts: Sequence[Part], start: int, stop: int) -> list[Part]:
    """Return the parts that hold the rows from `start` to `stop`, counted through all of them."""
    kept = []
    for part in counted(parts):
        whole = part.span or range(0)
        if span := whole[max(start, 0) : max(stop, 0)]:
            kept.append(replace(part, span=span))
        start, stop = start - len(whole), stop - len(whole)
    return kept


def with_columns(source: Source, columns: Sequence[str]) -> Source:
    """Keep only these columns, each of which must occur in the set's first rows."""
    present: dict[str, None] = {}
    for record in islice((record for part in source.parts for record in part.records()), _ROWS_SEARCHED):
        present |= dict.fromkeys(record.fields)
        if present.keys() >= set(columns):
            break
    if present and (missing := [name for name in columns if name not in present]):
        raise InputError(
            f"datasets: {source.name} has no column {missing[0]!r} for `columns`, only "
            f"{first_few(list(map(repr, present)), ', ', shown=12)}."
        )
    return source._replace(parts=[replace(part, columns=tuple(columns)) for part in source.parts])


def rows_to_take(names: Sequence[str], sizes: Sequence[int], fractions: Sequence[float] | None) -> list[int]:
    """Return how many rows each set gives, and tell the user: as many as there can be with no row taken twice."""
    taken = list(sizes)
    if fractions:
        scale, scarcest = min((sizes[at] / it, names[at]) for at, it in enumerate(fractions) if it)
        if not scale:
            raise InputError(f"datasets: {scarcest} has no rows, so it cannot give its fraction.")
        taken = [min(size, round(scale * fraction)) for size, fraction in zip(sizes, fractions, strict=True)]
    shares = [f"{used:,} of {row_count(size)} of {name}" for name, used, size in zip(names, taken, sizes, strict=True)]
    if left_out := sum(sizes) - sum(taken):
        log.warning(
            f"datasets: the fractions leave out {row_count(left_out)} of {sum(sizes):,}, since no row is used twice. "
            f"The mixture uses {'; '.join(shares)}. Without fractions, every row is used."
        )
    else:
        log.info(f"datasets: the mixture uses {'; '.join(shares)}.")
    return taken


def mixed(sources: Sequence[Source], fractions: Sequence[float] | None) -> Table:
    """Make a table of the first rows of each set, in the given proportions."""
    sets = [counted(source.parts) for source in sources]
    taken = rows_to_take([source.name for source in sources], list(map(size_of, sets)), fractions)
    if not any(taken):
        raise InputError(f"datasets: there are no rows in {first_few([it.name for it in sources], ', ')}.")
    return Table("datasets", [part for parts, size in zip(sets, taken, strict=True) for part in sliced(parts, 0, size)])


def split(table: Table, test_size: float) -> tuple[Table, Table]:
    """Split a mixture into the train and test rows that `Dataset.train_test_split` gives, in its order."""
    size = size_of(table.parts)
    held = math.ceil(test_size * size) if test_size < 1 else int(test_size)
    if held >= size:
        raise InputError(f"test_split_size does not fit the mixture: it takes {held:,} of its {row_count(size)}.")
    order = np.random.default_rng(SPLIT_SEED).permutation(size)
    train = replace(table, side=InOrder(order[held:]))
    return train, replace(table, name=f"{table.name} (test)", side=InOrder(order[:held]))


@dataclass(frozen=True, repr=False, eq=False)
class InOrder:
    """Picks rows by their index in a table's parts. They wait on disk, since the parts are read from start to end."""

    indices: NDArray[np.int64]

    def __repr__(self) -> str:
        return f"InOrder({hashlib.sha256(self.indices.tobytes()).hexdigest()})"

    def select(self, rows: Iterator[Any], table: Table, recogniser: object) -> Iterator[Any]:
        size = int(self.indices.max()) + 1
        is_wanted, offsets = np.zeros(size, dtype=bool), np.full(size, -1)
        is_wanted[self.indices] = True
        with tempfile.TemporaryFile() as file:
            try:
                for number, reads in groupby(rows, key=lambda read: read.number):  # a message tree gives several
                    if number <= size and is_wanted[number - 1]:
                        offsets[number - 1] = file.tell()
                        pickle.dump(list(reads), file)
                file.flush()
            except OSError as error:
                raise InputError(f"{table.name} cannot be shuffled in {tempfile.gettempdir()}: {error}.") from None
            for number, offset in enumerate(offsets[self.indices], 1):
                if offset >= 0:
                    file.seek(offset)
                    yield from (read._replace(number=number) for read in pickle.load(file))
