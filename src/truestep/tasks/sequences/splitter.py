"""Examples of token sequences to the micro-batches that a `Scorer` takes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from truestep.data.examples import Example, TokenSequence, sequences_of
from truestep.data.step_shards import Step
from truestep.objective import MicroBatch, StepShard
from truestep.scoring.planner import Budget, Planner, SequenceBatch, budget_for

_FILLER_CONTEXT, _FILLER_TARGETS = 6, 2  # not 1, a size that torch.compile compiles anew


@dataclass(frozen=True)
class SequenceSplitter:
    size_unit, runs_users_code, is_separable = "tokens", False, True

    planner: Planner
    device: torch.device
    token_budget: int | None
    routed: bool
    in_pairs: bool = False
    block_length: int | None = None
    room: int | None = None
    """The tokens that fit in memory, where that has been found out."""

    def __call__(self, examples: Sequence[Example], batch_size: int) -> list[MicroBatch]:
        if not (sequences := sequences_of(examples)):
            return []
        budget = self.budget(max(map(len, sequences)), batch_size)
        groups = [example.sequences for example in examples] if self.in_pairs else [(it,) for it in sequences]
        origins = {id(sequence): example.origin for example in examples for sequence in example.sequences}
        batches = self.planner.plan(groups, budget, routed=self.routed)
        return [self._counted(batch, [origins[id(it)] for it in batch.sequences]) for batch in batches]

    def budget(self, longest: int, batch_size: int) -> Budget:
        """The tokens in a micro-batch, for a step whose longest sequence has `longest`."""
        implied = batch_size * (2 * longest if self.in_pairs else self.block_length or longest)
        return budget_for(self.token_budget, implied, longest, self.device, self.room, is_half=self.planner.is_half)

    def halves(self, batch: MicroBatch) -> list[MicroBatch]:
        """Its inputs are a `SequenceBatch`, or once prepared may hold one as `batch` and have a `part` of their own."""
        inputs = batch.inputs
        whole = inputs if isinstance(inputs, SequenceBatch) else inputs.batch
        sequences, group = whole.sequences, 2 if self.in_pairs else 1
        middle = len(sequences) // group // 2 * group
        spans = ((0, middle), (middle, len(sequences))) if middle else ()
        return [
            replace(self._counted(whole.part(start, stop), batch.origins[start:stop]), inputs=inputs.part(start, stop))
            for start, stop in spans
        ]

    def filler(self, batch: SequenceBatch, origins: Sequence[str]) -> MicroBatch:
        """A few tokens of the batch's first sequence or pair, which take as many passes through the model."""
        count = max(len(batch.passes), 2 if self.in_pairs else 1)
        return self._counted(replace(batch, sequences=list(map(_shortened, batch.sequences[:count]))), origins[:count])

    def share(self, step: Step, batch_size: int) -> StepShard:
        examples = step.fetch_all()
        places = self.planner.divide([example.sequences for example in examples], step.parts)[step.part]
        return StepShard(places, self([examples[place] for place in places], batch_size))

    def _counted(self, batch: SequenceBatch, origins: Sequence[str]) -> MicroBatch:
        sequences = batch.sequences
        counts = {"sequences": len(sequences), "label_tokens": sum(it.trained_count for it in sequences)}
        if self.in_pairs:
            counts |= {"pairs": len(sequences) // 2, "chosen_tokens": sum(it.trained_count for it in sequences[::2])}
        tokens = sum(map(len, sequences))
        route = len(batch.passes), batch.layout == "alone"  # which may add a pass that resets RoPE
        return MicroBatch(batch, counts, tokens, route, size=tokens, origins=origins)


def _shortened(sequence: TokenSequence) -> TokenSequence:
    context, targets = sequence.context[:_FILLER_CONTEXT], sequence.ids[sequence.targets[:_FILLER_TARGETS]]
    return TokenSequence(np.concatenate([context, targets]), [False] * len(context) + [True] * len(targets))
