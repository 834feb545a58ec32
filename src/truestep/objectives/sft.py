"""Supervised fine-tuning: the negative log-likelihood of the trained tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from truestep.data.examples import Example, sequences_of
from truestep.objectives.base import MicroBatch, Sums, summed
from truestep.packing.planner import default_budget
from truestep.packing.scorer import Scorer


@dataclass(frozen=True)
class SFTObjective:
    scorer: Scorer
    token_budget: int | None
    block_length: int | None

    def split(self, examples: Sequence[Example], batch_size: int) -> list[MicroBatch]:
        sequences = sequences_of(examples)
        longest = max(map(len, sequences))
        implied = batch_size * (self.block_length or longest)
        budget = self.token_budget or default_budget(implied, longest, self.scorer.precision.device)
        return [
            MicroBatch(
                batch,
                counts={"nll": sum(sequence.trained_count for sequence in batch.sequences)},
                tokens=sum(map(len, batch.sequences)),
            )
            for batch in self.scorer.planner.plan([[sequence] for sequence in sequences], budget)
        ]

    @contextmanager
    def forward(self, batch: MicroBatch) -> Iterator[Sums]:
        with self.scorer.ready_for(batch.inputs):
            scores = self.scorer(batch.inputs)
            yield Sums(
                losses={"nll": -scores.log_probs.sum()},
                metrics={"entropy": summed(scores.entropies), "mean_token_accuracy": summed(scores.is_top)},
            )
