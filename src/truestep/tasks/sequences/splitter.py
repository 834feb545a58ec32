"""Cutting examples of token sequences into the micro-batches that a `Scorer` takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.utils.data import get_worker_info

from truestep.data.encoding.processing import ImageProcessing
from truestep.data.examples import Example, TokenSequence, sequences_of
from truestep.data.step_shards import Step
from truestep.objective import MicroBatch, StepShard
from truestep.scoring.planner import Budget, Planner, SequenceBatch, budget_for
from truestep.scoring.with_images import with_pixels

_FILLER_CONTEXT, _FILLER_TARGETS = 6, 2  # not 1, a size that torch.compile compiles anew


def _no_counts(_: Sequence[Example]) -> dict[str, int]:  # no lambda, which a worker could not be sent
    return {}


@dataclass(frozen=True)
class SequenceSplitter:
    """Each micro-batch counts its `examples`, `sequences` and `label_tokens`. A packed block counts as its rows."""

    size_unit, runs_users_code, is_separable = "tokens", False, True

    planner: Planner
    device: torch.device
    token_budget: int | None = None
    routed: bool = False
    reads_every_token: bool = False
    sequences_per_example: int = 1
    """For sizing only."""
    block_length: int | None = None
    keeps_examples_whole: bool = True
    """If False, an example's sequences may go to different micro-batches, which suits only a sum over tokens."""
    more_counts: Callable[[Sequence[Example]], dict[str, int]] = _no_counts
    """Counts further units that a loss may average over."""
    room: int | None = None
    """The tokens that fit in memory, where that has been found out."""
    images: ImageProcessing | None = None
    """Set where a loader's workers are to decode and resize a step's images ahead of it."""

    def __call__(self, examples: Sequence[Example], batch_size: int) -> list[MicroBatch]:
        if not (rows := [row for example in examples for row in example.unpacked()]):
            return []
        if not self.keeps_examples_whole:
            rows = [Example((sequence,), row.origin, row.fields) for row in rows for sequence in row.sequences]
        budget = self.budget(max(map(len, sequences_of(rows))), batch_size)
        batches = self.planner.plan(rows, budget, routed=self.routed, reads_every_token=self.reads_every_token)
        return list(map(self._counted, batches))

    def budget(self, longest: int, batch_size: int) -> Budget:
        """Choose the tokens in a micro-batch, for a step whose longest sequence has `longest`."""
        implied = batch_size * (self.block_length or self.sequences_per_example * longest)
        return budget_for(self.token_budget, implied, longest, self.device, self.room, is_half=self.planner.is_half)

    def halves(self, batch: MicroBatch) -> list[MicroBatch]:
        return list(map(self._counted, batch.inputs.halves()))

    def filler(self, batch: MicroBatch) -> MicroBatch:
        """Keep a few tokens of as many sequences as the batch has passes through the model."""
        whole: SequenceBatch = batch.inputs
        example = Example(tuple(map(_shortened, whole.sequences[: len(whole.passes)])), batch.origins[0])
        inputs, size = replace(whole, examples=[example], is_filler=True), sum(map(len, example.sequences))
        return replace(batch, inputs=inputs, tokens=size, size=size)  # its counts say which kind of pass it stands for

    def shard(self, step: Step, batch_size: int) -> StepShard:
        examples = step.fetch_all()
        places = self.planner.divide(examples, step.parts)[step.part]
        batches = self([examples[place] for place in places], batch_size)
        if self.images and get_worker_info():
            batches = [replace(it, inputs=with_pixels(it.inputs, self.images, self.planner)) for it in batches]
        return StepShard(places, batches)

    def _counted(self, batch: SequenceBatch) -> MicroBatch:
        examples, sequences = batch.examples, batch.sequences
        counts = {"examples": len(examples), "sequences": len(sequences)}
        counts["label_tokens"] = sum(it.trained_count for it in sequences)
        counts |= self.more_counts(examples)
        tokens = sum(map(len, sequences))
        route = batch.passes_with_images, batch.layout == "alone"  # which may add a pass that resets RoPE
        return MicroBatch(batch, counts, tokens, route, size=tokens, origins=[it.origin for it in examples])


def _shortened(sequence: TokenSequence) -> TokenSequence:
    length = sequence.images[-1].end if sequence.images else _FILLER_CONTEXT  # so that the vision tower runs too
    context, targets = sequence.context[:length], sequence.ids[sequence.targets[:_FILLER_TARGETS]]
    trained = [False] * len(context) + [True] * len(targets)
    return TokenSequence(np.concatenate([context, targets]), trained, images=sequence.images)
