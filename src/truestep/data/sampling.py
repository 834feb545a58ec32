"""Which examples make up a step: a pure function of seed, epoch and position."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


@lru_cache(maxsize=1)
def permutation(size: int, *seeds: int) -> NDArray[np.int64]:
    # NumPy promises that RandomState, unlike Generator, gives the same numbers in every version.
    return np.random.RandomState(seeds).permutation(size)


class Sampler(Protocol):
    """Says which examples make up each step. It keeps no state, so that every rank and a resumed run agree."""

    @property
    def steps_per_epoch(self) -> int | None:
        """None for a stream of unknown length."""

    def indices(self, epoch: int, position: int) -> list[int]:
        """Return the examples of the step at `position` in `epoch`. None at all end the epoch early."""


@dataclass(frozen=True)
class StepOrder:
    """The default sampler: each example once an epoch, shuffled or in order."""

    example_count: int | None
    """None for a stream of unknown length, which has an order of its own."""
    step_size: int
    seed: int
    shuffled: bool = True
    drop_last: bool = False

    @property
    def steps_per_epoch(self) -> int | None:
        if self.example_count is None:
            return None
        steps = self.example_count / self.step_size
        return math.floor(steps) if self.drop_last else math.ceil(steps)

    def indices(self, epoch: int, position: int) -> list[int]:
        assert self.example_count is not None
        start = position * self.step_size
        stop = min(start + self.step_size, self.example_count)
        if self.shuffled:
            return permutation(self.example_count, self.seed, epoch)[start:stop].tolist()
        return list(range(start, stop))


@dataclass(frozen=True)
class RepeatedOrder(StepOrder):
    """Gives the same examples to several steps in a row, for a task whose samples serve them all."""

    repeats: int = 1

    @property
    def once(self) -> StepOrder:
        return StepOrder(self.example_count, self.step_size, self.seed, self.shuffled, self.drop_last)

    @property
    def steps_per_epoch(self) -> int | None:
        steps = super().steps_per_epoch
        return steps and steps * self.repeats

    def indices(self, epoch: int, position: int) -> list[int]:
        return super().indices(epoch, position // self.repeats)
