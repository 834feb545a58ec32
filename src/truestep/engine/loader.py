"""From a dataset to the micro-batches of one step after another, in this process or in loader workers."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from truestep.data.sampling import StepOrder
from truestep.data.sets import ExampleSet, Prepared
from truestep.data.step_shards import Step
from truestep.distributed.base import Processes
from truestep.engine.stopping import outlast_signals
from truestep.objective import MicroBatch, Splitter, StepShard
from truestep.randomness import seeded


@dataclass(frozen=True)
class Work:
    """This process's share of a step."""

    batches: list[MicroBatch]
    indices: list[int]
    """Of its examples, in the order of the epoch."""
    examples: Callable[[], list[Any]]
    """Fetches them again, to name one that went wrong."""
    example_count: int
    """Of the whole step."""


@dataclass
class Loader:
    examples: ExampleSet
    order: StepOrder
    split: Splitter
    batch_size: int
    processes: Processes
    loader_options: dict[str, Any] = field(default_factory=dict)
    rotates: bool = False
    """Each step's micro-batches are dealt from where the last one's stopped, for passes in which nobody waits."""

    def epoch(self, epoch: int, start: int = 0) -> Generator[Work]:
        # This process decides what is in each step and workers only prepare it, so their number changes nothing.
        requests = (
            _Request((self.order.seed, epoch, position), selection, self._part(position))
            for position, selection in enumerate(self._selections(epoch, start), start)
        )
        loader = DataLoader(
            _Preparation(self.examples.fetch, self.split, self.batch_size, self.processes.size, self.examples.is_fixed),
            batch_size=None,
            sampler=requests,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # or else the loader draws from the global one
            worker_init_fn=outlast_signals,
            **self.loader_options,
        )
        for position, (selection, (places, batches)) in enumerate(loader, start):
            indices = [position * self.order.step_size + place for place in places]
            yield Work(batches, indices, partial(_fetch, self.examples.fetch, selection, places), len(selection))

    @property
    def looks_ahead(self) -> bool:
        """Only where none of the user's code runs, which a callback might change between two steps."""
        return isinstance(self.examples, Prepared) and self.examples.is_fixed and not self.split.runs_users_code

    def _selections(self, epoch: int, start: int) -> Iterator[list[Any]]:
        if isinstance(self.examples, Prepared):
            return (self.order.indices(epoch, position) for position in range(start, self.order.steps_per_epoch or 0))
        return islice(self.examples.selections(self.order, epoch), start, None)  # a stream must be read up to there

    def _part(self, position: int) -> int:
        dealt_before = position * -(-self.order.step_size // self.batch_size) if self.rotates else 0
        return (self.processes.rank - dealt_before) % self.processes.size


class Ahead:
    """An epoch's work, of which the next can be made ready while a device is still busy with this one."""

    def __init__(self, steps: Iterator[Work], is_allowed: bool) -> None:
        self._steps, self._is_allowed = steps, is_allowed
        self._ready: list[Work | Exception | None] = []

    def prepare(self) -> None:
        if self._is_allowed and not self._ready:
            try:
                self._ready.append(next(self._steps, None))
            except Exception as error:  # it belongs to the next step, and must not cost this one
                self._ready.append(error)

    def take(self) -> Work | None:
        work = self._ready.pop() if self._ready else next(self._steps, None)
        if isinstance(work, Exception):
            raise work
        return work


class _Request(NamedTuple):
    seeds: tuple[int, ...]
    selection: list[Any]
    part: int


@dataclass
class _Preparation(Dataset[Any]):
    fetch: Callable[[list[Any]], list[Any]]
    split: Splitter
    batch_size: int
    parts: int
    is_fixed: bool

    def __getitem__(self, request: Any) -> tuple[list[Any], StepShard]:
        seeds, selection, part = request
        step = Step(
            len(selection),
            part,
            self.parts,
            self.is_fixed,
            partial(_fetch, self.fetch, selection),
            partial(seeded, *seeds),
        )
        # Random transforms and collators draw the same numbers in a worker as here, and others for each part.
        with seeded(*seeds, *[part] * (part > 0)):
            return selection, self.split.share(step, self.batch_size)


def _fetch(fetch: Callable[[list[Any]], list[Any]], selection: list[Any], places: Sequence[int]) -> list[Any]:
    return fetch([selection[place] for place in places]) if places else []


def _unchanged(prepared: Any) -> Any:
    return prepared
