"""Puts runs of a tree's nodes into right-padded rows, within a bound on what the backward pass keeps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Nodes = NDArray[np.int64]

MOST_KEPT = 2
"""The tokens that a mixer may keep for the backward pass, for each node. What is beyond is computed again."""


class Rows(NamedTuple):
    members: list[int]
    """Which of the runs each row is."""
    nodes: Nodes
    """[rows, length]. A row is padded with its own last node, so that nothing of another row is in it."""
    is_kept: bool


class Grouping:
    """Groups runs of similar length. All calls draw on one allowance of tokens that may be kept."""

    def __init__(self, nodes: int, row_cost: int = 0) -> None:
        """`row_cost` is what a row takes besides its tokens, counted in tokens."""
        self._most = self._left = MOST_KEPT * (nodes + row_cost)
        self._row_cost = row_cost

    def rows(self, runs: Sequence[Nodes], members: Sequence[int]) -> list[Rows]:
        groups: list[list[int]] = []
        longest = 0
        for member in sorted(members, key=lambda it: -len(runs[it])):
            cost, own = longest + self._row_cost, len(runs[member]) + self._row_cost
            if not groups or 3 * own < 2 * cost or cost * (len(groups[-1]) + 1) > self._most:
                groups.append([])
                longest = len(runs[member])
            groups[-1].append(member)
        return [self._padded(group, [runs[it] for it in group]) for group in groups]

    def _padded(self, members: list[int], runs: list[Nodes]) -> Rows:
        places = np.arange(len(runs[0]))
        cost = len(runs) * (len(places) + self._row_cost)
        if is_kept := cost <= self._left:
            self._left -= cost
        return Rows(members, np.stack([run[np.minimum(places, len(run) - 1)] for run in runs]), is_kept)


def first_places(groups: Sequence[Nodes]) -> Nodes:
    """Find where each node first occurs in the groups, laid end to end."""
    return np.unique(np.concatenate([it.ravel() for it in groups]), return_index=True)[1]
