"""Cutting a step into micro-batches. This decides speed and memory, never the result."""

from bisect import bisect, bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from truestep.data.examples import Example, TokenSequence, sequences_of, shared_length
from truestep.data.step_shards import Partition, by_cost, in_runs
from truestep.scoring.layouts import Layout, Packing
from truestep.scoring.mixers.switching import Mixing
from truestep.scoring.tree import sort_key

# A CPU is little faster with more tokens than this in a forward pass, or twice as many in half precision; they would
# only take memory. Only to save computing a shared prefix again does a pass grow beyond, to this many times the prefix,
# and up to the most.
_AMPLE_ON_A_CPU, _TIMES_THE_PREFIX, _MOST_ON_A_CPU = 512, 12, 2048
_AMPLE_ON_A_GPU, _MOST_ON_A_GPU = 8192, 32768
_COST_OF_EVENNESS = 1.02  # the most by which evening the micro-batches out may multiply their tokens


class Budget(NamedTuple):
    """Tokens in a micro-batch."""

    most: int
    ample: int | None = None
    """The size to aim for, if that is less."""


@dataclass(frozen=True)
class ImagePlan:
    """How examples with images are run. They never share a micro-batch with others."""

    layout: Layout = "alone"
    repeats_features: bool = False
    """Whether the vision tower's output can be repeated, for an image that is in several places of a pass."""
    weight: int = 1
    """How many tokens of a budget one of an image takes, for its share of the vision tower's memory."""
    when_long: Layout = "alone"
    """For an example over the `row_limit`."""


@dataclass(frozen=True)
class SequenceBatch:
    """The examples of a micro-batch, and how they are laid out."""

    layout: Layout
    examples: Sequence[Example] = ()
    routed: bool = False
    """Whether the routing of a mixture of experts is wanted, for every token."""
    reads_every_token: bool = False
    is_filler: bool = False
    processed: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """What a loader's worker has made of the images of its passes."""

    @cached_property
    def sequences(self) -> list[TokenSequence]:
        return sequences_of(self.examples)

    @property
    def passes(self) -> list[list[TokenSequence]]:
        return [[sequence] for sequence in self.sequences] if self.layout == "alone" else [self.sequences]

    @property
    def passes_with_images(self) -> tuple[bool, ...]:
        """For each pass, whether it runs the vision tower."""
        return tuple(map(has_images, self.passes))

    @property
    def size(self) -> int:
        """The tokens that it sends through the model, after sharing and padding."""
        return _Tokens(self).add(*self.examples)

    def halves(self) -> list["SequenceBatch"]:
        """Cut it in two between examples. The list is empty if it has only one."""
        middle = len(self.examples) // 2
        return [replace(self, examples=it) for it in (self.examples[:middle], self.examples[middle:]) if middle]

    def tokens_read(self, sequence: TokenSequence) -> NDArray[np.int32]:
        return sequence.ids if self.routed or self.reads_every_token or self.layout == "alone" else sequence.context


@dataclass(frozen=True)
class Planner:
    """Groups whole examples into micro-batches of a layout."""

    layout: Layout
    row_limit: int | None = None
    """Examples with more tokens than this are padded."""
    rope_limit: int | None = None
    """Examples with a sequence this long run alone."""
    attention: str = "sdpa"
    """The kernel to prefer."""
    packing: Packing = "bounds"
    is_half: bool = False
    """Whether activations are in half precision."""
    reads_every_token: bool = False
    """Whether the model needs the tokens that no trained one follows."""
    mixing: Mixing | None = None
    """How a hybrid model's convolutions and scans follow the tree."""
    images: ImagePlan | None = None
    """Set once images have been probed. Until then, they get the plain computation."""

    def plan(self, examples: Sequence[Example], budget: Budget, **reading: Any) -> list[SequenceBatch]:
        """Make micro-batches within the budget, but of at least one example. `reading` goes to `SequenceBatch`."""
        reading |= {"reads_every_token": True} if self.reads_every_token else {}
        empty, by_layout = SequenceBatch(self.layout, (), **reading), dict[tuple[Layout, bool], list[Example]]()
        for example in examples:
            by_layout.setdefault((self._layout_for(example, empty), has_images(example.sequences)), []).append(example)
        batches = []
        for (layout, _), members in by_layout.items():
            most = min(budget.most, self.row_limit or budget.most) if layout == self.layout else budget.most
            its = Budget(most * (layout != "alone"), budget.ample)
            batches += _fill(members, replace(empty, layout=layout), its, self._image_weight)
        return batches

    def divide(self, examples: Sequence[Example], parts: int) -> Partition:
        """Divide examples so that the costliest part is cheap. On a tree, those that open alike cost less together."""
        if parts == 1:
            return [list(range(len(examples)))]

        def cost(places: Sequence[int]) -> int:
            tokens = _Tokens(SequenceBatch("tree" if self.layout == "tree" else "packed"), self._image_weight)
            return tokens.add(*(examples[place] for place in places))

        costs = [cost([place]) for place in range(len(examples))]
        order = sorted(range(len(examples)), key=lambda place: sort_key(examples[place].sequences[0].marked_ids))
        added = [costs[order[0]], *(cost(pair) - costs[pair[0]] for pair in pairwise(order))]
        runs = in_runs([costs[place] for place in order], added, parts)
        candidates = [[sorted(order[index] for index in run) for run in runs], by_cost(costs, parts)]
        return min(candidates, key=lambda partition: max(map(cost, partition)))

    def _layout_for(self, example: Example, empty: SequenceBatch) -> Layout:
        if self.rope_limit and max(map(len, example.sequences)) >= self.rope_limit:
            return "alone"
        images = (self.images or ImagePlan()) if has_images(example.sequences) else None
        if images and images.layout != self.layout:
            return images.layout
        if self.row_limit and _Tokens(empty).add(example) > self.row_limit:
            return images.when_long if images else "padded"
        return self.layout

    @property
    def _image_weight(self) -> int:
        return self.images.weight if self.images else 1


def has_images(sequences: Sequence[TokenSequence]) -> bool:
    return any(it.images for it in sequences)


def budget_for(
    asked: int | None,
    implied_tokens: int,
    longest: int,
    device: torch.device,
    room: int | None = None,
    *,
    is_half: bool = False,
) -> Budget:
    """Choose the tokens in a micro-batch: those that were asked for, or what suits the device and its `room`.

    A CPU, and a GPU whose room is not known, take no more than the padded batch that the user's batch size implies.
    """
    if asked:
        return Budget(asked)
    if device.type == "cpu":
        most = min(implied_tokens, max(_MOST_ON_A_CPU, 2 * longest))
        return Budget(min(most, room or most), _AMPLE_ON_A_CPU * (2 if is_half else 1))
    return Budget(min(room, _MOST_ON_A_GPU), _AMPLE_ON_A_GPU) if room else Budget(implied_tokens)


def _fill(examples: list[Example], empty: SequenceBatch, budget: Budget, image_weight: int) -> list[SequenceBatch]:
    """Fill as few micro-batches as the budget allows, to an even size."""
    if empty.layout == "tree":  # neighbours share the most
        examples = sorted(examples, key=lambda example: sort_key(example.sequences[0].marked_ids))
    else:  # neighbours pad the least
        examples = sorted(examples, key=lambda example: max(map(len, example.sequences)), reverse=True)
    counter = partial(_Tokens, empty, image_weight)
    alone = [counter().add(example) for example in examples]
    starts, sizes, added, tokens = [0], [0], [], counter()
    for place, example in enumerate(examples):
        added.append(tokens.add(example) - sizes[-1])
        if place and _is_full(sizes[-1], added[place], alone[place], budget):
            tokens = counter()
            starts.append(place)
            sizes.append(tokens.add(example))
        else:
            sizes[-1] += added[place]

    def cut_at(places: list[int]) -> list[list[Example]]:
        return [examples[start:stop] for start, stop in pairwise([*places, len(examples)])]

    parts = cut_at(starts)
    if empty.layout in ("tree", "packed") and (evened := _evened(starts, added, alone, budget)) != starts:
        # What an example adds depends on its company, so count again. A cut may also have moved into a shared prefix.
        counts = [counter().add(*part) for part in cut_at(evened)]
        lengths = np.diff([*evened, len(examples)])
        is_within = all(count <= budget.most or length == 1 for count, length in zip(counts, lengths, strict=True))
        if is_within and sum(counts) <= _COST_OF_EVENNESS * sum(sizes):
            parts = cut_at(evened)
    return [replace(empty, examples=part) for part in parts]


def _is_full(size: int, added: int, alone: int, budget: Budget) -> bool:
    """Tell whether a micro-batch of `size` ends before an example of `alone` tokens, of which `added` are new."""
    is_ample = bool(budget.ample and size + added > budget.ample and size >= _TIMES_THE_PREFIX * (alone - added))
    return size + added > budget.most or is_ample


def _evened(starts: list[int], added: list[int], alone: list[int], budget: Budget) -> list[int]:
    """Find where the micro-batches start under the lowest budget that needs no more of them."""

    def starts_under(most: int) -> list[int]:
        found, size, lower = [0], alone[0], Budget(most, budget.ample)
        for place in range(1, len(alone)):
            if _is_full(size, added[place], alone[place], lower):
                found.append(place)
                size = alone[place]
            else:
                size += added[place]
        return found

    if len(starts) == 1:
        return starts
    budgets = range(min(budget.most, sum(alone)))
    return starts_under(bisect_left(budgets, True, key=lambda most: len(starts_under(most)) <= len(starts)))


class _Tokens:
    """Counts the tokens that a growing micro-batch would send through the model."""

    def __init__(self, batch: SequenceBatch, image_weight: int = 1) -> None:
        self._layout, self._tokens_read, self._image_weight = batch.layout, batch.tokens_read, image_weight
        self._images: dict[str, int] = {}
        self._contexts: list[NDArray[np.int32]] = []
        self._total = self._longest = 0

    def add(self, *examples: Example) -> int:
        for sequence in sequences_of(examples):
            context = self._tokens_read(sequence)
            if sequence.images:
                context = sequence.marked_ids[: len(context)]
                self._images |= {it.key: it.end - it.start for it in sequence.images}
            place, shared = 0, 0
            if self._layout == "tree":
                place = bisect(self._contexts, sort_key(context), key=sort_key)
                neighbours = self._contexts[max(place - 1, 0) : place + 1]
                shared = max((shared_length(context, neighbour) for neighbour in neighbours), default=0)
            self._contexts.insert(place, context)
            self._total += len(context) - shared
            self._longest = max(self._longest, len(context))
        in_the_tower = (self._image_weight - 1) * sum(self._images.values())
        return in_the_tower + (self._longest * len(self._contexts) if self._layout == "padded" else self._total)
