"""Gathers the results of an evaluation from all ranks, in the order of the dataset."""

from collections.abc import Callable
from dataclasses import dataclass, field

from truestep.distributed.base import Processes
from truestep.engine.loader import Work
from truestep.predictions.buffer import BatchResult


@dataclass
class Collection:
    processes: Processes
    batch_size: int
    stream_to: Callable[[BatchResult, bool], None] | None = None
    """Called with each batch's result as soon as it has been gathered, and whether it is the last."""
    keeps: bool = True

    _own: dict[tuple[int, int], BatchResult] = field(default_factory=dict)
    _gathered: list[BatchResult] = field(default_factory=list)
    _parts: int = 0
    _latest: BatchResult | None = None

    def add(self, work: Work, results: list[BatchResult]) -> None:
        starts, index = iter(work.indices[:: self.batch_size]), 0
        for number, (batch, result) in enumerate(zip(work.batches, results, strict=True)):
            index = index if batch.continues else next(starts)  # a batch that ran out of memory comes in parts
            # Now, and not after an hour of evaluation.
            self.processes.pickled(f"the results of the batch that opens with example {index + 1}", result)
            self._own[index, number] = result
        self._parts += 1
        if self.stream_to and self._parts % self.processes.size == 0:  # by which each has had a turn
            self._gather()

    def finish(self) -> list[BatchResult]:
        self._gather()
        if self.stream_to and self._latest:
            self.stream_to(self._latest, True)
        return self._gathered

    def _gather(self) -> None:
        parts, self._own = self.processes.gather("the results of an evaluation", self._own), {}
        everything = {index: result for part in parts for index, result in part.items()}
        for index in sorted(everything):
            if self.stream_to and self._latest:
                self.stream_to(self._latest, False)
            self._latest = everything[index]
            self._gathered += [self._latest] * self.keeps
