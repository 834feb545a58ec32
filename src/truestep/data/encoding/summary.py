"""What a dataset has become, for the report and for telling whether it has changed."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np

from truestep.data.digests import row_digest
from truestep.data.examples import Example, sequences_of, shared_length, weights_of
from truestep.data.sampling import StepOrder
from truestep.data.sets import ExampleSet

_BINS = 24
_SAMPLED_EXAMPLES, _STREAMED_EXAMPLES = 2048, 32


class Summariser:
    """Counts and hashes examples as they pass, and keeps none."""

    def __init__(self) -> None:
        self._hasher = hashlib.blake2b(digest_size=16)
        self._lengths: Counter[int] = Counter()
        self._examples = self._trained = self._images = 0
        self._is_weighted = False
        self._records: dict[str, tuple[int, int]] = {}

    def watching(self, examples: Iterable[Example]) -> Iterator[Example]:
        remaining = iter(examples)
        while group := list(islice(remaining, 256)):
            self._add(group)
            yield from group

    def _add(self, group: list[Example]) -> None:
        sequences = sequences_of(group)
        lengths = [len(sequence.ids) for sequence in sequences]
        for sequence, length in zip(sequences, lengths, strict=True):
            self._hasher.update(length.to_bytes(4, "little") + sequence.ids.tobytes() + sequence.trained.tobytes())
            self._trained += sequence.trained_count
            self._hasher.update("".join(it.picture.digest for it in sequence.images).encode())
            if sequence.weights is not None:
                self._hasher.update(sequence.weights.tobytes())
                self._is_weighted = True
        self._hasher.update(b"".join(row_digest(it.source or {}) for it in group if it.is_prompt))
        self._lengths.update(lengths)
        self._images += sum(
            max(len(it.images) for it in example.sequences)
            for example in (row for block in group for row in block.unpacked())
        )

        owners = np.repeat(np.arange(len(group)), [len(example.sequences) for example in group]) + self._examples
        ids, starts = np.concatenate([sequence.ids for sequence in sequences]), np.cumsum([0, *lengths[:-1]])
        highest, lowest = np.maximum.reduceat(ids, starts), np.minimum.reduceat(ids, starts)
        for name, values in (("length", np.array(lengths)), ("highest", highest), ("lowest", -lowest)):
            best = int(np.argmax(values))
            if name not in self._records or values[best] > self._records[name][0]:
                self._records[name] = int(values[best]), int(owners[best])
        self._examples += len(group)

    @property
    def extremes(self) -> list[int]:
        """The examples with the longest sequence, and the highest and lowest token. If they fit a model, all do."""
        return sorted({index for _, index in self._records.values()})

    @property
    def summary(self) -> dict[str, Any]:
        lengths, counts = np.array(list(self._lengths.items())).T
        width = -(-int(lengths.max()) // _BINS)
        return {
            "examples": self._examples,
            "tokens": int(lengths @ counts),
            "trained_tokens": self._trained,
            "lengths": {"bin_width": width, "counts": np.bincount((lengths - 1) // width, counts).astype(int).tolist()},
            "fingerprint": self._hasher.hexdigest(),
            **({"is_weighted": True} if self._is_weighted else {}),
            **({"images": self._images} if self._images else {}),
        }


def is_weighted(examples: ExampleSet) -> bool:
    """Tell whether the data weights any token. Of a stream, only the first rows are known."""
    if examples.summary:
        return "is_weighted" in examples.summary
    return weights_of(sequences_of(examples.sample(_STREAMED_EXAMPLES))) is not None


def tree_tokens(examples: Sequence[Example], tokens: int, order: StepOrder) -> int:
    """Estimate the tokens that are left when each step's shared prefixes count once, from the first steps."""
    seen = left = 0
    for position in range(min(order.steps_per_epoch or 0, max(1, _SAMPLED_EXAMPLES // order.step_size))):
        step = sequences_of(examples[index] for index in order.indices(0, position)[:_SAMPLED_EXAMPLES])
        ids = sorted((sequence.marked_ids for sequence in step), key=lambda it: it.tobytes())
        seen += sum(map(len, ids))
        left += sum(map(len, ids)) - sum(shared_length(*neighbours) for neighbours in pairwise(ids))
    return round(tokens * left / seen) if seen else tokens
