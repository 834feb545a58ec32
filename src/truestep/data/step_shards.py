"""Dividing a step's examples among ranks. A partition lists, for each part, the places of its examples."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

Partition = list[list[int]]


@dataclass(frozen=True)
class Step:
    """A step as one rank sees it. Examples are read only if they are asked for."""

    size: int
    part: int
    parts: int
    is_fixed: bool
    """Whether all ranks would read the same examples, and so may divide them by content."""
    fetch: Callable[[Sequence[int]], list[Any]]
    drawing_alike: Callable[[], AbstractContextManager[None]]
    """In this context every rank draws the same random numbers. Outside it, each has its own."""

    def fetch_all(self) -> list[Any]:
        with self.drawing_alike():
            return self.fetch(range(self.size))


def dealt(count: int, batch_size: int, parts: int) -> Partition:
    """Deal whole micro-batches in turn, so that they are those of a single process."""
    return [[place for place in range(count) if place // batch_size % parts == part] for part in range(parts)]


def by_cost(costs: Sequence[int], parts: int) -> Partition:
    """Give each item, costliest first, to the part that has least."""
    partition: Partition = [[] for _ in range(parts)]
    loads = np.zeros(parts)
    for place in np.argsort(np.negative(costs), kind="stable").tolist():
        partition[part := int(loads.argmin())].append(place)
        loads[part] += costs[place]
    return list(map(sorted, partition))


def in_runs(alone: Sequence[int], after_its_neighbour: Sequence[int], parts: int) -> Partition:
    """Cut into consecutive runs, the costliest as cheap as can be. A run's first item costs what it does alone."""

    def runs(limit: int) -> Partition:
        found: Partition = []
        load = limit + 1
        for place, cost in enumerate(after_its_neighbour):
            if (load := load + cost) > limit:
                found.append([])
                load = alone[place]
            found[-1].append(place)
        return found

    least = bisect_left(range(sum(alone) + 1), True, lo=max(alone), key=lambda limit: len(runs(limit)) <= parts)
    found = runs(least)
    return found + [[] for _ in range(parts - len(found))]
