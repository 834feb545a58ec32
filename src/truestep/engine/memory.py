"""Running out of memory in a step: what to change before the step is taken again."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from truestep.errors import TruestepError, first_few
from truestep.objectives.base import MicroBatch, Splitter

log = logging.getLogger(__name__)

_ADVICE = "Lower max_length or the batch size, or use bf16, an adapter, fsdp or gradient_checkpointing."


class OutOfRoom(TruestepError):
    def __init__(self, batch: MicroBatch) -> None:
        super().__init__(f"A micro-batch ran out of memory. {_ADVICE}")
        self.size, self.origins = batch.size, batch.origins


class Shortage(NamedTuple):
    size: int
    origins: Sequence[str]
    can_halve: bool


class if_out_of_memory(AbstractContextManager[None]):
    """Raises another error in its place. As a generator, it would keep the failed pass's tensors in a cycle."""

    def __init__(self, instead: Callable[[], TruestepError]) -> None:
        self._instead = instead

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error and is_out_of_memory(error):
            raise self._instead() from error


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "not enough memory")
    is_named = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_named or isinstance(error, torch.OutOfMemoryError | MemoryError)


def fatal(where: str, origins: Sequence[str], reason: str) -> TruestepError:
    examples = f" on {first_few(list(dict.fromkeys(origins)))}" if origins else ""
    return TruestepError(f"{where} ran out of memory{examples}, and {reason}. {_ADVICE}")


@dataclass
class Memory:
    """What the run has learnt. All processes learn the same."""

    split: Splitter
    start_checkpointing: Callable[[], bool]
    """Gives whether that was possible, and was not on already."""
    limit: int | None = None
    """On the size of a micro-batch."""
    has_started_checkpointing: bool = False

    def fitted(self, batches: list[MicroBatch]) -> list[MicroBatch]:
        def parts(batch: MicroBatch) -> list[MicroBatch]:
            halves = self.split.halves(batch) if self.limit and batch.size > self.limit else []
            return self.fitted(halves) if halves else [batch]

        return [part for batch in batches for part in parts(batch)]

    def shortage(self, failure: OutOfRoom, batches: list[MicroBatch]) -> Shortage:
        can_halve = any(self.split.halves(batch) for batch in batches if batch.origins == failure.origins)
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
            change = f"micro-batches of at most {self.limit:,} {self.split.size_unit}"
        log.warning(f"Step {step} ran out of memory. It is taken again, as all later steps are, with {change}.")
