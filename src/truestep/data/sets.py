"""The two kinds of dataset that steps are drawn from: those with an index, and streams."""

from collections.abc import Iterable, Iterator, Sized
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from truestep.data.order import StepOrder
from truestep.data.rows import Row, place_in_list
from truestep.errors import InputError


class Prepared:
    """Examples that are in memory and know their origin."""

    def __init__(self, items: Any) -> None:
        self._items = items
        self.count: int | None = len(items)

    def selections(self, order: StepOrder, epoch: int) -> Iterator[list[Any]]:
        """For each step of the epoch, what `fetch` needs to get its examples."""
        return (order.indices(epoch, position) for position in range(order.steps_per_epoch or 0))

    def fetch(self, selection: list[Any]) -> list[Any]:
        return [self._items[index] for index in selection]

    def sample(self, size: int) -> list[Any]:
        """Up to `size` examples from all over the set."""
        count = len(self._items)
        return self.fetch(np.linspace(0, count - 1, num=min(size, count), dtype=int).tolist())


class Indexed(Prepared):
    """A user's dataset, whose rows are read only when a step needs them."""

    def __init__(self, dataset: Any, name: str) -> None:
        super().__init__(dataset)
        self._name = name
        if not self.count:
            raise InputError(f"{name} is empty: it has no rows.")

    def fetch(self, selection: list[Any]) -> list[Any]:
        fetch_many = getattr(self._items, "__getitems__", None) or super().fetch
        return [_row(self._name, *pair) for pair in zip(selection, fetch_many(selection), strict=True)]


class Streamed:
    """A user's stream, read in its own order by the training process."""

    def __init__(self, dataset: Iterable[Any], name: str) -> None:
        self._dataset, self._name = dataset, name
        self.count = len(dataset) if isinstance(dataset, Sized) else None
        self._sampled: tuple[list[Row], Iterator[Row]] | None = None

    def selections(self, order: StepOrder, epoch: int) -> Iterator[list[Any]]:
        rows = chain(*self._sampled) if self._sampled and epoch == 0 else self._rows(epoch)
        self._sampled, is_empty = None, True
        while (selection := list(islice(rows, order.step_size))) and (
            len(selection) == order.step_size or not order.drop_last
        ):
            is_empty = False
            yield selection
        if is_empty:
            raise InputError(f"{self._name} gave no step's worth of rows in epoch {epoch + 1}.")

    def fetch(self, selection: list[Any]) -> list[Any]:
        return selection

    def sample(self, size: int) -> list[Any]:
        """The first rows. They are kept for the next pass, as a stream may not give them twice."""
        head, rest = self._sampled = self._sampled or ([], self._rows(0))
        head += islice(rest, max(0, size - len(head)))
        if not head:
            raise InputError(f"{self._name} is empty: it has no rows.")
        return head[:size]

    def _rows(self, epoch: int) -> Iterator[Row]:
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)
        return (_row(self._name, *pair) for pair in enumerate(self._dataset))


ExampleSet = Prepared | Streamed


def open_dataset(dataset: Any, name: str) -> ExampleSet:
    if hasattr(dataset, "iloc"):
        raise InputError(f"{name} is a pandas table. Pass its rows: `.to_dict('records')`.")
    if not isinstance(dataset, str | bytes | dict):
        if isinstance(dataset, Sized) and hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset):
            return Indexed(dataset, name)
        if isinstance(dataset, Iterable):
            return Streamed(dataset, name)
    raise InputError(f"{name} must be a list of rows, a torch dataset or a datasets.Dataset, not {dataset!r:.80}.")


def _row(name: str, index: int, fields: Any) -> Row:
    return Row(fields, f"{name}, {place_in_list(index)}")
