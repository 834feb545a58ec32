"""From a dataset to the micro-batches of one step after another, in this process or in loader workers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from truestep.data.order import StepOrder
from truestep.data.sets import ExampleSet
from truestep.models.randomness import seeded
from truestep.objectives.base import MicroBatch, Splitter


@dataclass(frozen=True)
class Work:
    batches: list[MicroBatch]
    example_count: int
    examples: Callable[[], list[Any]]
    """Fetches the examples again, to name one that went wrong."""


@dataclass
class Feed:
    examples: ExampleSet
    order: StepOrder
    split: Splitter
    batch_size: int
    loader_options: dict[str, Any] = field(default_factory=dict)

    def epoch(self, epoch: int) -> Iterator[Work]:
        # This process decides what is in each step and workers only prepare it, so their number changes nothing.
        requests = (
            ((self.order.seed, epoch, position), selection)
            for position, selection in enumerate(self.examples.selections(self.order, epoch))
        )
        preparation = _Preparation(self.examples.fetch, self.split, self.batch_size)
        loader = DataLoader(
            preparation,
            batch_size=None,
            sampler=requests,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # or else the loader draws from the global one
            **self.loader_options,
        )
        for selection, batches in loader:
            yield Work(batches, len(selection), partial(self.examples.fetch, selection))


@dataclass
class _Preparation(Dataset[Any]):
    fetch: Callable[[list[Any]], list[Any]]
    split: Splitter
    batch_size: int

    def __getitem__(self, request: Any) -> tuple[list[Any], list[MicroBatch]]:
        seeds, selection = request
        with seeded(*seeds):  # random transforms and collators draw the same numbers wherever they run
            return selection, self.split(self.fetch(selection), self.batch_size)


def _unchanged(prepared: Any) -> Any:
    return prepared
