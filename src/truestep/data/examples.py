"""What data becomes: examples made of token sequences."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from truestep.data.images import PlacedImage

IGNORED_LABEL = -100


class TokenSequence:
    """Token ids, a mask of those to train, any weights that the data gives their losses, and any images."""

    __slots__ = ("ids", "images", "trained", "weights")

    def __init__(
        self, ids: ArrayLike, trained: ArrayLike, weights: ArrayLike | None = None, images: Iterable[PlacedImage] = ()
    ) -> None:
        self.ids: NDArray[np.int32] = np.asarray(ids, dtype=np.int32)
        self.trained: NDArray[np.bool_] = np.asarray(trained, dtype=np.bool_)
        self.weights: NDArray[np.float32] | None = None if weights is None else np.asarray(weights, dtype=np.float32)
        """One for each token. None stands for all ones."""
        self.images = tuple(images)
        """In their order. In an example, a trained token follows each."""

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> "TokenSequence":
        """Copy a part, so that it does not keep the whole in memory. It has the images that lie wholly in it."""
        weights = None if self.weights is None else self.weights[part].copy()
        start, stop, _ = part.indices(len(self))
        inside = (it for it in self.images if start <= it.start and it.end <= stop)
        images = [it._replace(start=it.start - start, end=it.end - start) for it in inside]
        return TokenSequence(self.ids[part].copy(), self.trained[part].copy(), weights, images)

    def without_idle_images(self) -> "TokenSequence":
        """End it before the first image that no trained token follows."""
        idle = next((it for it in self.images if not self.trained[it.end :].any()), None)
        return self if idle is None else self[: idle.start]

    def weighted(self, factor: float) -> "TokenSequence":
        if factor == 1:
            return self
        return TokenSequence(self.ids, self.trained, self.weights_or_ones * factor, self.images)

    @property
    def marked_ids(self) -> NDArray[np.int32]:
        """The ids, with each image's replaced by a hash of it: for sorting, and for estimating what is shared."""
        ids = self.ids.copy() if self.images else self.ids
        for image in self.images:
            ids[image.start : image.end] = ~int(image.key[:7], 16)
        return ids

    @property
    def image_keys(self) -> bytes:
        """What decides its scores besides its tokens. Empty for text."""
        return "".join(it.key for it in self.images).encode()

    @property
    def weights_or_ones(self) -> NDArray[np.float32]:
        return np.ones(len(self), dtype=np.float32) if self.weights is None else self.weights

    @property
    def targets(self) -> NDArray[np.int64]:
        """The positions of the trained tokens. The first token is never one, as nothing comes before it."""
        return np.flatnonzero(self.trained[1:]) + 1

    @property
    def has_gaps(self) -> bool:
        """Whether a token after the first trained one is not trained."""
        return not self.trained[self.trained.argmax() :].all()

    @property
    def trained_count(self) -> int:
        return int(np.count_nonzero(self.trained[1:]))

    @property
    def context(self) -> NDArray[np.int32]:
        """The tokens that the model has to read: those before the last trained one."""
        return self.ids[: self.targets[-1]]


@dataclass(frozen=True, eq=False)
class Example:
    """What a batch size counts: any number of sequences, as of a dialogue, a pair (chosen first) or a block."""

    sequences: tuple[TokenSequence, ...]
    origin: str
    fields: Mapping[str, Any] = field(default_factory=dict)
    """What a loss can read: the numbers in its row, and whatever its task adds."""
    row: int = 0
    """The number of its row in the dataset, from 1. A block has none."""
    members: Sequence[tuple[int, Mapping[str, Any]]] = ()
    """For each row in a packed block, how many of the sequences it has, and its fields."""
    source: Mapping[str, Any] | None = None
    """The row as it came, where a collator or a reward function may want it."""

    @property
    def is_prompt(self) -> bool:
        """Whether it has nothing to train until the model has written an answer."""
        return self.source is not None and not any(it.trained.any() for it in self.sequences)

    def unpacked(self) -> list["Example"]:
        """Take a packed block apart into its rows. Any other example is returned as it is."""
        sequences = iter(self.sequences)
        return [Example(tuple(islice(sequences, count)), self.origin, its) for count, its in self.members] or [self]


def sequences_of(examples: Iterable[Example]) -> list[TokenSequence]:
    return [sequence for example in examples for sequence in example.sequences]


def weights_of(sequences: Sequence[TokenSequence]) -> NDArray[np.float32] | None:
    """Join the weights of all the sequences' tokens. Returns None if none has any."""
    if all(it.weights is None for it in sequences):
        return None
    return np.concatenate([it.weights_or_ones for it in sequences])


def shared_length(first: Any, second: Any) -> int:
    """Measure the common prefix of two token arrays or two strings."""
    if isinstance(first, str):
        first, second = (np.frombuffer(text.encode("utf-32-le"), dtype=np.uint32) for text in (first, second))
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differences[0]) if len(differences) else length
