"""From a dataset to the micro-batches of one step after another, in this process or in loader workers."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from truestep.data.sampling import RepeatedOrder, Sampler, StepOrder
from truestep.data.sets import ExampleSet, Prepared
from truestep.data.step_shards import Step
from truestep.data.streams import Bookmark
from truestep.distributed.base import Processes
from truestep.engine.stopping import outlast_signals
from truestep.objective import MicroBatch, Splitter, StepShard
from truestep.randomness import seeded

_Request = tuple[tuple[int, ...], list[Any], int]
"""A step's seeds, what it has drawn, and which part of it this rank takes."""


@dataclass(frozen=True)
class Work:
    """This rank's shard of a step."""

    batches: list[MicroBatch]
    indices: list[int]
    """Where its examples are among all that the pass has drawn."""
    examples: Callable[[], list[Any]]
    """Fetches them again, to name one that went wrong."""
    example_count: int
    """How many examples the whole step has."""
    whole_step: Callable[[], list[Any]]
    """Fetches those of all ranks, with the same random draws on each."""
    cut_again: Callable[[], "Work"]
    """Prepares the same step anew, with the splitter that the loader has by then."""
    bookmark: Bookmark | None = None
    """Where a stream can be taken up by a run that resumes after this step."""


@dataclass
class Loader:
    examples: ExampleSet
    sampler: Sampler
    seed: int
    splitter: Splitter
    batch_size: int
    processes: Processes
    collect: Callable[[list[Any]], list[Any]] | None = None
    """Turns the examples that a step has drawn into those that it trains on.

    Under a `RepeatedOrder` it is given none in a step that goes on with those of the step before.
    """
    before_collecting: Callable[[], object] = lambda: None
    worker_options: dict[str, Any] = field(default_factory=dict)
    rotates: bool = False
    """Whether to rotate the rank that gets a step's first micro-batch, which balances an evaluation."""

    def epoch(self, epoch: int, start: int = 0, bookmark: Bookmark | None = None) -> Generator[Work]:
        """Yield the work of each step of an epoch, from position `start`. `splitter` may be replaced meanwhile."""
        requests, waiting = self._requests(epoch, start, bookmark), deque[tuple[_Request, Bookmark | None]]()

        def unanswered() -> Iterator[_Request]:
            yield from [request for request, _ in waiting]  # which workers had prepared with an earlier splitter
            for request, after in requests:
                waiting.append((request, after))
                yield request

        splitter, earlier = None, 0
        while splitter is not self.splitter:
            splitter = self.splitter
            for shard in DataLoader(
                self._preparation,
                batch_size=None,
                sampler=unanswered(),
                collate_fn=_unchanged,
                generator=torch.Generator(),  # or else the loader draws from the global one
                worker_init_fn=outlast_signals,
                **({} if self.collect else self.worker_options),  # workers would have steps collected ahead of time
            ):
                yield (work := self._work(*waiting.popleft(), earlier, shard))
                earlier += work.example_count
                if splitter is not self.splitter:
                    break

    @property
    def looks_ahead(self) -> bool:
        """Whether a step may be prepared before the last has ended: not if it depends on the model or a user's code."""
        is_fixed = isinstance(self.examples, Prepared) and self.examples.is_fixed
        return is_fixed and not (self.collect or self.splitter.runs_users_code)

    @property
    def _preparation(self) -> "_Preparation":
        fetch = list if self.collect else self.examples.fetch
        return _Preparation(fetch, self.splitter, self.batch_size, self.processes.size, self.examples.is_fixed)

    def _work(self, request: _Request, bookmark: Bookmark | None, earlier: int, shard: StepShard | None = None) -> Work:
        (seeds, selection, _), (places, batches) = request, shard or self._preparation[request]
        fetch = partial(_fetch, self._preparation.fetch, selection)
        whole_step = seeded(*seeds)(partial(fetch, range(len(selection))))
        indices, again = [earlier + place for place in places], partial(self._work, request, bookmark, earlier)
        return Work(batches, indices, partial(fetch, places), len(selection), whole_step, again, bookmark)

    def _requests(
        self, epoch: int, start: int, bookmark: Bookmark | None
    ) -> Iterator[tuple[_Request, Bookmark | None]]:
        """Decide what is in each step. Workers only prepare it, so their number changes nothing."""
        dealt = 0
        for position, (selection, after) in enumerate(self._selections(epoch, start, bookmark), start):
            seeds = self.seed, epoch, position
            if self.collect:
                self.before_collecting()
                with seeded(*seeds):
                    selection = self.collect(self.examples.fetch(selection))
            yield (seeds, selection, (self.processes.rank - dealt) % self.processes.size), after
            dealt += -(-len(selection) // self.batch_size) if self.rotates else 0

    def _selections(
        self, epoch: int, start: int, bookmark: Bookmark | None
    ) -> Iterator[tuple[list[Any], Bookmark | None]]:
        if not isinstance(order := self.sampler, RepeatedOrder):
            yield from self._drawn(order, epoch, start, bookmark)
            return
        yield from (([], bookmark) for _ in range(-start % order.repeats))
        for selection, after in self._drawn(order.once, epoch, -(-start // order.repeats), bookmark):
            yield selection, after
            yield from (([], after) for _ in range(order.repeats - 1))

    def _drawn(
        self, sampler: Sampler, epoch: int, start: int, bookmark: Bookmark | None
    ) -> Iterator[tuple[list[Any], Bookmark | None]]:
        if isinstance(self.examples, Prepared):
            positions = range(start, sampler.steps_per_epoch or 0)
            return ((it, None) for it in takewhile(len, map(partial(sampler.indices, epoch), positions)))
        assert isinstance(sampler, StepOrder), "a stream has no index for another sampler to use"
        return self.examples.selections(sampler, epoch, start, bookmark)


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


@dataclass
class _Preparation(Dataset[Any]):
    """Turns a step's request into this rank's micro-batches. It is what a worker is given."""

    fetch: Callable[[list[Any]], list[Any]]
    splitter: Splitter
    batch_size: int
    parts: int
    is_fixed: bool

    def __getitem__(self, request: _Request) -> StepShard:
        seeds, selection, part = request
        fetch = partial(_fetch, self.fetch, selection)
        step = Step(len(selection), part, self.parts, self.is_fixed, fetch, partial(seeded, *seeds))
        # Random transforms and collators draw the same numbers in a worker as here, and others for each part.
        with seeded(*seeds, *[part] * (part > 0)):
            return self.splitter.shard(step, self.batch_size)


def _fetch(fetch: Callable[[list[Any]], list[Any]], selection: list[Any], places: Sequence[int]) -> list[Any]:
    return fetch([selection[place] for place in places]) if places else []


def _unchanged(prepared: object) -> object:
    return prepared
