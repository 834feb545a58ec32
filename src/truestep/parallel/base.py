"""How a step's gradient is made, as one process makes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from truestep.distributed.base import ALONE, Processes
from truestep.objective import MicroBatch, Objective

Forward = Callable[[], Tensor | None]
"""Runs the model, and gives a loss if there is one."""
Backward = Callable[[Tensor], object]


class Turn(NamedTuple):
    batch: MicroBatch
    is_filler: bool = False
    """It only keeps this process in step with the others, and counts for nothing."""


@dataclass
class Parallel:
    processes: Processes = ALONE

    def turns(self, batches: list[MicroBatch], objective: Objective, *, pauses: bool) -> list[Turn]:
        """Called once before each step's passes. `pauses` says that a user's code will run between them."""
        return [Turn(batch) for batch in batches]

    def differentiate(self, forward: Forward, backward: Backward, *, is_last: bool) -> None:
        if (loss := forward()) is not None:
            backward(loss)

    def finish(self, backward: Backward) -> None:
        """Afterwards the gradients are the sum over all processes' passes."""

    @property
    def can_give_up(self) -> bool:
        """Whether, after a pass has failed, `finish` still ends the step in time with the other processes."""
        return True

    def leave_room_to_give_up(self) -> None:
        """Called once memory has proved to be short."""

    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        return nn.utils.get_total_norm([it.coalesce().values() if it.is_sparse else it for it in gradients])

    def after_update(self) -> None:
        """Called once the weights have changed."""


class Root(nn.Module):
    """What DDP and FSDP wrap. All of an objective runs in its `forward`, so that may use the model in any way."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()
