"""Examples of token sequences to the micro-batches that a `Scorer` takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from truestep.data.examples import Example, sequences_of
from truestep.data.shares import Step
from truestep.objectives.base import MicroBatch, Share
from truestep.packing.planner import Planner, SequenceBatch, default_budget


@dataclass(frozen=True)
class SequenceSplitter:
    planner: Planner
    device: torch.device
    token_budget: int | None
    routed: bool
    in_pairs: bool = False
    block_length: int | None = None

    def __call__(self, examples: Sequence[Example], batch_size: int) -> list[MicroBatch]:
        if not (sequences := sequences_of(examples)):
            return []
        longest = max(map(len, sequences))
        implied = batch_size * (2 * longest if self.in_pairs else self.block_length or longest)
        budget = self.token_budget or default_budget(implied, longest, self.device)
        groups = [example.sequences for example in examples] if self.in_pairs else [(it,) for it in sequences]
        return [self._counted(batch) for batch in self.planner.plan(groups, budget, routed=self.routed)]

    def share(self, step: Step, batch_size: int) -> Share:
        examples = step.fetch_all()
        places = self.planner.divide([example.sequences for example in examples], step.parts)[step.part]
        return Share(places, self([examples[place] for place in places], batch_size))

    def _counted(self, batch: SequenceBatch) -> MicroBatch:
        sequences = batch.sequences
        counts = {"sequences": len(sequences), "label_tokens": sum(it.trained_count for it in sequences)}
        if self.in_pairs:
            counts |= {"pairs": len(sequences) // 2, "chosen_tokens": sum(it.trained_count for it in sequences[::2])}
        return MicroBatch(batch, counts, tokens=sum(map(len, sequences)), route=len(batch.passes))
