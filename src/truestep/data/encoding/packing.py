"""`packing=True`: regrouping rows into blocks of `max_length` tokens, which the batch size then counts."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from truestep.data.examples import Example, TokenSequence, sequences_of, weights_of
from truestep.errors import first_few

# TRL packs this many rows at a time; doing the same gives the same blocks.
_ROWS_PACKED_TOGETHER = 1000


def pack(examples: Iterable[Example], block_length: int, strategy: str) -> Iterator[Example]:
    remaining = iter(examples)
    while group := list(islice(remaining, _ROWS_PACKED_TOGETHER)):
        if strategy == "wrapped":
            blocks = list(_wrap(group, block_length))
        elif strategy == "bfd_split":
            blocks = _best_fit([piece for example in group for piece in _split(example, block_length)], block_length)
        else:
            blocks = _best_fit(group, block_length)
        yield from (block for block in blocks if block.sequences)


def _size(example: Example) -> int:
    # The sequences of one dialogue overlap, so the dialogue takes the room of its longest.
    return max(map(len, example.sequences))


def _split(example: Example, block_length: int) -> Iterator[Example]:
    for start in range(0, _size(example), block_length):
        yield replace(example, sequences=tuple(it[start : start + block_length] for it in example.sequences))


def _best_fit(examples: Sequence[Example], block_length: int) -> list[Example]:
    """Put the rows, longest first, each into the fullest block that has room for it."""
    blocks: list[list[Example]] = []
    by_room: list[tuple[int, int, int]] = []  # room left, when it came to have that room, block number
    for turn, example in enumerate(sorted(examples, key=_size, reverse=True)):
        place = bisect_left(by_room, (_size(example), 0, 0))
        if place < len(by_room):
            room, _, number = by_room.pop(place)
        else:
            room, number = block_length, len(blocks)
            blocks.append([])
        blocks[number].append(example)
        insort(by_room, (room - _size(example), turn, number))
    return list(map(_block, blocks))


def _wrap(examples: Sequence[Example], block_length: int) -> Iterator[Example]:
    """Join all rows as one text, and cut that into equal sequences. Rows in a block see each other."""
    sequences = sequences_of(examples)
    ids, trained = np.concatenate([it.ids for it in sequences]), np.concatenate([it.trained for it in sequences])
    joined = TokenSequence(ids, trained, weights_of(sequences))
    ends = np.cumsum([sum(map(len, example.sequences)) for example in examples])
    for start in range(0, len(joined), block_length):
        first, last = np.searchsorted(ends, [start, start + block_length - 1], side="right")
        if (sequence := joined[start : start + block_length]).trained_count:
            yield Example((sequence,), _origin(examples[first : last + 1]))


def _block(rows: Sequence[Example]) -> Example:
    """Join rows into a block, leaving out the sequences that have nothing to train."""
    kept = [[it for it in row.sequences if it.trained_count] for row in rows]
    members = [(len(its), row.fields) for row, its in zip(rows, kept, strict=True) if its]
    return Example(tuple(it for its in kept for it in its), _origin(rows), members=members)


def _origin(members: Sequence[Example]) -> str:
    return f"the block of [{first_few([member.origin for member in members], shown=20)}]"
