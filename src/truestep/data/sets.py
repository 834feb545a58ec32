"""The two kinds of dataset that steps are drawn from: those with an index, and streams."""

from collections.abc import Callable, Iterable, Sized
from typing import Any, Literal

import numpy as np
from torch.utils.data import IterableDataset

from truestep.data.digests import row_digest
from truestep.data.encoding.statistics import DataStatistics
from truestep.data.examples import Example
from truestep.data.rows import Row, place_in_list
from truestep.data.streams import Streamed
from truestep.distributed.agreement import digest, require_same
from truestep.distributed.base import Processes
from truestep.errors import InputError
from truestep.randomness import seeded

_ROWS_COMPARED = 32  # of a dataset that reads or transforms its rows


class Prepared:
    """Examples that are in memory and know their origin."""

    def __init__(
        self, items: Any, summary: dict[str, Any] | None = None, statistics: DataStatistics | None = None
    ) -> None:
        self._items, self.summary, self.statistics = items, summary, statistics
        self.count: int | None = len(items)
        self.is_fixed = True
        """Whether every reading gives the same rows, which a transform need not."""

    def fetch(self, selection: list[Any]) -> list[Any]:
        return [self._items[index] for index in selection]

    def sample(self, size: int) -> list[Any]:
        """Fetch up to `size` examples from all over the set."""
        count = len(self._items)
        return self.fetch(np.linspace(0, count - 1, num=min(size, count), dtype=int).tolist())


class Indexed(Prepared):
    """A user's dataset, whose rows are read only when a step needs them."""

    def __init__(self, dataset: Any, name: str) -> None:
        super().__init__(dataset)
        self.source, self._name = dataset, name
        is_plain_table = getattr(dataset, "_format_type", "custom") != "custom"  # a datasets.Dataset
        self.is_fixed = isinstance(dataset, list | tuple) or is_plain_table
        if not self.count:
            raise InputError(f"{name} is empty: it has no rows.")

    def fetch(self, selection: list[Any]) -> list[Any]:
        fetch_many = getattr(self._items, "__getitems__", None) or super().fetch
        return [_row(self._name, *pair) for pair in zip(selection, fetch_many(selection), strict=True)]


ExampleSet = Prepared | Streamed
Use = Literal["train", "eval", "predict"]


def open_dataset(dataset: object, name: str, seed: int) -> ExampleSet:
    if hasattr(dataset, "iloc"):
        raise InputError(f"{name} is a pandas table. Pass its rows: `.to_dict('records')`.")
    if not isinstance(dataset, str | bytes | dict):
        if isinstance(dataset, Sized) and hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset):
            return Indexed(dataset, name)
        if isinstance(dataset, Iterable):
            return Streamed(dataset, name, seed)
    raise InputError(f"{name} must be a list of rows, a torch dataset or a datasets.Dataset, not {dataset!r:.80}.")


def fingerprint(examples: ExampleSet) -> dict[str, Any]:
    """Identify a dataset: the result is the same on every rank and in every run that has this data."""
    if examples.summary and examples.summary.get("fingerprint"):
        return {"examples": examples.count, "fingerprint": examples.summary["fingerprint"]}
    if isinstance(examples, Indexed) and isinstance(examples._items, list | tuple):
        return {"examples": examples.count, "fingerprint": digest(examples._items)}
    digests = set()
    for _ in range(2):
        with seeded(0):
            digests.add(digest(list(map(_content, examples.sample(_ROWS_COMPARED)))))
    # Rows that differ at every reading, as under a transform with a random generator of its own, have none.
    return {"examples": examples.count, "fingerprint": digests.pop() if len(digests) == 1 else None}


def checksum(examples: ExampleSet, column: str) -> object:
    """Identify a column's numbers: all of them or, in a stream, the first rows'."""
    if isinstance(examples, Prepared) and examples.statistics:
        return examples.statistics.numbers[column]
    return digest([row.fields.get(column) for it in examples.sample(_ROWS_COMPARED) for row in it.unpacked()])


def require_same_data(name: str, count: int | None, contents: Callable[[], object], processes: Processes) -> None:
    if processes.size > 1:
        require_same(processes, "data", {f"the number of rows in {name}": count})
        require_same(processes, "data", {f"the digest of {name}": contents()})


def _content(example: Row | Example) -> object:
    if isinstance(example, Row):
        return example.fields
    if example.is_prompt:
        return example.sequences[0].ids, row_digest(example.source or {})
    return [(it.ids, it.trained, *(image.picture.digest for image in it.images)) for it in example.sequences]


def _row(name: str, index: int, fields: Any) -> Row:
    return Row(fields, f"{name}, {place_in_list(index)}")
