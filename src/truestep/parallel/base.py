"""The interface for making a step's gradient, and its implementation for one process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from truestep.distributed.base import ALONE, Processes
from truestep.objective import MicroBatch, Splitter

Forward = Callable[[], Tensor | None]
"""Runs the model, and gives a loss if there is one."""
Backward = Callable[[Tensor], object]


class Turn(NamedTuple):
    batch: MicroBatch
    is_filler: bool = False
    """Filler only keeps this rank in step with the others, and counts for nothing."""


@dataclass
class Parallel:
    processes: Processes = ALONE
    can_give_up: bool = True
    """Whether, after a pass has failed, `finish` still ends the step in time with the other ranks."""

    def turns(self, batches: list[MicroBatch], split: Splitter, *, pauses: bool) -> list[Turn]:
        """Order a step's passes, once before them. `pauses` says that a user's code will run between them."""
        return [Turn(batch) for batch in batches]

    def differentiate(self, forward: Forward, backward: Backward, *, is_last: bool) -> None:
        if (loss := forward()) is not None:
            backward(loss)

    def finish(self, backward: Backward) -> None:
        """End the step's passes. Afterwards the gradients are the sum over all ranks' passes."""

    def leave_room_to_give_up(self) -> None:
        """Keep `can_give_up` true for as long as possible, since a step has run out of memory."""

    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        return nn.utils.get_total_norm([it.coalesce().values() if it.is_sparse else it for it in gradients])

    def after_update(self) -> None:
        """Bring the ranks into agreement once the weights have changed."""


class Root(nn.Module):
    """The module that DDP and FSDP wrap. A whole objective runs in its `forward`, and may use the model in any way."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Forward) -> Tensor | None:
        return run()
