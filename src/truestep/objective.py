"""What the engine asks of an objective."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from truestep.data.step_shards import Step
from truestep.distributed.base import Processes


@dataclass(frozen=True)
class MicroBatch:
    """What one forward and backward pass works on."""

    inputs: Any
    """Read only by the objective that made it."""
    counts: Mapping[str, float]
    """How many it holds of each unit that a loss may average over. Known beforehand, so a step can total them first."""
    tokens: int
    """The length of its sequences, before any sharing or padding."""
    route: Hashable = None
    """Equal for micro-batches that run the same layers equally often."""
    size: int = 0
    """What its memory grows with, in the splitter's `size_unit`."""
    origins: Sequence[str] = ()
    continues: bool = False
    """Whether it and the one before it are parts of one of the user's micro-batches."""
    known: "Sums | None" = None
    """What it adds to the step, where that is known without the model. It is then counted, but gets no pass."""


class Term(NamedTuple):
    """One term of a loss, summed over a micro-batch."""

    total: Tensor
    unit: str | None
    """The step's total is divided by the step's count of this unit; None leaves it a sum."""


@dataclass(frozen=True)
class Sums:
    """What one micro-batch adds to a step. Nothing here has been divided."""

    losses: dict[str, Term]
    metrics: dict[str, tuple[Tensor, float]] = field(default_factory=dict)
    """Each as a sum and its weight."""
    predictions: Any = None
    extremes: dict[str, tuple[Tensor, Literal["min", "max"]]] = field(default_factory=dict)
    """Metrics that are the least or the greatest of some values, and so are not averaged."""


class StepShard(NamedTuple):
    """One rank's part of a step: where its examples are in the step, and their micro-batches."""

    places: list[int]
    batches: list[MicroBatch]


class Splitter(Protocol):
    """Cuts examples into micro-batches. It holds no model, so that it is cheap to send to a loader worker."""

    @property
    def size_unit(self) -> str: ...

    @property
    def runs_users_code(self) -> bool: ...

    @property
    def is_separable(self) -> bool:
        """Whether the loss is known not to depend on which examples share a micro-batch."""

    def __call__(self, examples: Sequence[Any], batch_size: int) -> list[MicroBatch]:
        """Cut the examples into micro-batches, each needing no more memory than a batch of the given size."""

    def halves(self, batch: MicroBatch) -> list[MicroBatch]:
        """Cut a micro-batch in two. The list is empty if that would change the step."""

    def filler(self, batch: MicroBatch) -> MicroBatch:
        """Make a small micro-batch with the route and the units of this one, for a pass that counts for nothing."""

    def shard(self, step: Step, batch_size: int) -> StepShard:
        """Make this rank's part of a step. The ranks' parts together hold each example once."""


class Objective(Protocol):
    """Computes the sums of one micro-batch. It knows nothing of accumulation."""

    @property
    def splitter(self) -> Splitter: ...

    def prepare(self, batches: list[MicroBatch], processes: Processes) -> list[MicroBatch]:
        """Fetch what `forward` needs from outside a micro-batch. Each rank calls it on its shard of a step."""

    def forward(self, batch: MicroBatch) -> AbstractContextManager[Sums]:
        """Run the model. It is a context, so that the backward pass finds the model in the same state."""


def summed(values: Tensor) -> tuple[Tensor, float]:
    """Turn `values` into the sum and weight of a metric that is their mean."""
    return values.detach().sum(), values.numel()
