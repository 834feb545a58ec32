"""The token tree: a set of sequences as a trie, laid out depth first."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from truestep.data.examples import shared_length


@dataclass(frozen=True)
class TokenTree:
    """A trie of tokens. Node `i` descends from node `j`, and so may attend to it, exactly when `j <= i < ends[j]`."""

    tokens: NDArray[np.int64]
    depths: NDArray[np.int64]
    ends: NDArray[np.int64]
    """The index just past each node's subtree."""
    paths: list[NDArray[np.int64]]
    """For each sequence, in the order given, the node of each of its tokens."""

    def __len__(self) -> int:
        return len(self.tokens)

    def seen_from(self, start: int, stop: int) -> NDArray[np.int64]:
        """List all that the nodes from `start` up to `stop` can see: the ancestors of the first, and themselves."""
        return np.flatnonzero(self.ends[:stop] > start)


def sort_key(tokens: NDArray[np.int32]) -> bytes:
    """Return a key that sorts each sequence next to the one with which it shares the longest prefix."""
    return tokens.tobytes()


def build_tree(sequences: Sequence[NDArray[np.int32]], *, shares: bool = True) -> TokenTree:
    """Merge the sequences' common prefixes. Without `shares`, they only lie end to end, in the order given."""
    capacity = sum(map(len, sequences))
    tokens, depths, ends = np.empty((3, capacity), dtype=np.int64)
    paths = {}
    size, previous, path = 0, np.empty(0, dtype=np.int32), np.empty(0, dtype=np.int64)
    for index in sorted(range(len(sequences)), key=lambda index: sort_key(sequences[index]) if shares else b""):
        sequence = sequences[index]
        shared = shared_length(previous, sequence) if shares else 0
        ends[path[shared:]] = size  # no later sequence passes through these
        branch = np.arange(size, size + len(sequence) - shared)
        tokens[branch], depths[branch] = sequence[shared:], np.arange(shared, len(sequence))
        path = paths[index] = np.concatenate([path[:shared], branch])
        size, previous = size + len(branch), sequence
    ends[path] = size
    return TokenTree(tokens[:size], depths[:size], ends[:size], [paths[index] for index in range(len(sequences))])
