"""Running out of memory: what to change before a step or a micro-batch is taken again."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from truestep.errors import TruestepError
from truestep.models.out_of_memory import ADVICE, fatal
from truestep.objective import MicroBatch, Splitter

log = logging.getLogger(__name__)


class MemoryPlan(NamedTuple):
    """What was chosen before step 1. Its fields' names are part of the checkpoint format."""

    room: int
    """The most tokens in a micro-batch, unless the user has set them."""
    checkpointing: bool
    """Whether activation checkpointing is turned on unasked."""
    free_bytes: int
    needed_bytes: int | None = None
    """None where memory was so ample that nothing was measured."""


class OutOfMemory(TruestepError):
    def __init__(self, batch: MicroBatch) -> None:
        super().__init__(f"A micro-batch ran out of memory. {ADVICE}")
        self.size, self.origins = batch.size, batch.origins


class Shortage(NamedTuple):
    size: int
    origins: Sequence[str]
    can_halve: bool


@dataclass
class Memory:
    """What a run has learnt from running out of memory. All ranks learn the same."""

    splitter: Splitter
    start_checkpointing: Callable[[], bool]
    """Turns activation checkpointing on, and says whether that changed anything."""
    limit: int | None = None
    """The largest size of a micro-batch."""
    has_started_checkpointing: bool = False
    plan: MemoryPlan | None = None

    def fitted(self, batches: list[MicroBatch]) -> list[MicroBatch]:
        def parts(batch: MicroBatch) -> list[MicroBatch]:
            halves = self.splitter.halves(batch) if self.limit and batch.size > self.limit else []
            return self.fitted(halves) if halves else [batch]

        return [part for batch in batches for part in parts(batch)]

    def shortage(self, failure: OutOfMemory, batches: list[MicroBatch]) -> Shortage:
        can_halve = any(self.splitter.halves(batch) for batch in batches if batch.origins == failure.origins)
        return Shortage(failure.size, failure.origins, can_halve)

    def make_room(self, step: int, shortages: Sequence[Shortage]) -> None:
        if stuck := [it for it in shortages if not it.can_halve]:
            if not self.start_checkpointing():
                reason = "neither a smaller micro-batch nor activation checkpointing is left to try"
                raise fatal(f"Step {step}", stuck[0].origins, reason)
            self.has_started_checkpointing = True
            change = "activation checkpointing"
        else:
            self.limit = (min(it.size for it in shortages) + 1) // 2
            change = f"micro-batches of at most {self.limit:,} {self.splitter.size_unit}"
        log.warning(f"Step {step} ran out of memory. It is taken again, as all later steps are, with {change}.")
