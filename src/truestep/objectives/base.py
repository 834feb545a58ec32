"""What the engine asks of an objective."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor


@dataclass(frozen=True)
class MicroBatch:
    inputs: Any
    """Read only by the objective that made it."""
    counts: dict[str, float]
    """For each loss term, how many items its sum will run over. Known beforehand, so a step can total them first."""
    tokens: int
    """The length of its sequences, before any sharing or padding."""


@dataclass(frozen=True)
class Sums:
    """What one micro-batch adds to a step. Nothing here has been divided."""

    losses: dict[str, Tensor]
    metrics: dict[str, tuple[Tensor, float]] = field(default_factory=dict)
    """Each as a sum and its weight."""


class Objective(Protocol):
    def split(self, examples: Sequence[Any], batch_size: int) -> list[MicroBatch]:
        """Micro-batches that hold each example once, each needing no more memory than `batch_size` examples."""

    def forward(self, batch: MicroBatch) -> AbstractContextManager[Sums]:
        """A context, so that the backward pass finds the model in the state that the forward pass ran in."""


def summed(values: Tensor) -> tuple[Tensor, float]:
    """A metric that is the mean of `values`."""
    return values.detach().sum(), values.numel()
