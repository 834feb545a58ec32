"""What the objectives of GRPO and RLOO share: the temperature, and rollouts that get no pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from truestep.config.policy import PolicyArguments
from truestep.distributed.base import Processes
from truestep.objective import MicroBatch, Sums, Term
from truestep.scoring.head import VocabularyHead
from truestep.scoring.planner import SequenceBatch
from truestep.scoring.scorer import Routing
from truestep.scoring.scores import TokenScores
from truestep.tasks.policy.padded import Padded
from truestep.tasks.policy.splitter import RolloutSplitter, rollouts_of
from truestep.tasks.sequences.objective import Scored, SequenceObjective

Args = TypeVar("Args", bound=PolicyArguments)


@dataclass(frozen=True)
class PolicyObjective(SequenceObjective[Args]):
    """A subclass defines `sums_of`. The reference has scored the rollouts already, when they were sampled."""

    def sums_of(self, batch: Padded) -> Sums:
        raise NotImplementedError

    def loss(self, batch: Scored[TokenScores]) -> Sums:
        return self._with_entropy(Padded(rollouts_of(batch.examples), batch.scores.log_probs, batch.scores.entropies))

    @property
    def head(self) -> VocabularyHead:
        return replace(self.scorer.head, temperature=self.args.temperature)

    @property
    def splitter(self) -> RolloutSplitter:
        return RolloutSplitter(**vars(super().splitter))

    def prepare(self, batches: list[MicroBatch], processes: Processes) -> list[MicroBatch]:
        return [replace(it, known=self._without_a_pass(it.inputs)) if it.known and it.inputs else it for it in batches]

    @contextmanager
    def forward(self, batch: MicroBatch) -> Iterator[Sums]:
        with super().forward(batch) as sums:
            if batch.inputs.is_filler:
                sums = Sums({name: Term(term.total * 0, None) for name, term in sums.losses.items()})
            yield sums

    def score(self, batch: SequenceBatch, head: Any) -> tuple[Scored[Any], list[Routing]]:
        return SequenceObjective.score(replace(self, reference=None), batch, head)

    def add_clip_metrics(self, batch: Padded, ratios: Tensor, sums: Sums, *, of_tokens: bool) -> None:
        """Add the shares of the ratios that the clip has taken the gradient from."""
        low = (ratios < 1 - self.args.epsilon) & (batch.advantages < 0)
        high = (ratios > 1 + self.args._epsilon_high) & (batch.advantages > 0)
        for name, values in ("low", low), ("high", high), ("region", low | high):
            sums.metrics[f"clip_ratio/{name}_mean"] = batch.metric(values, of_tokens=of_tokens)
        if batch.token_count:
            sums.extremes["clip_ratio/low_min"] = batch.mean(low).masked_fill(batch.lengths == 0, 1).min(), "min"
            sums.extremes["clip_ratio/high_max"] = batch.mean(high).max(), "max"

    def _without_a_pass(self, batch: SequenceBatch) -> Sums:
        """Compute what rollouts without a gradient add to the metrics, as if the policy were the one that sampled."""
        rollouts = [replace(it, is_fresh=True) for it in rollouts_of(batch.examples)]
        padded = Padded(rollouts, torch.zeros(sum(it.trained_count for it in rollouts)), None)
        padded.entropies = padded.stored("entropies")
        return self._with_entropy(padded)

    def _with_entropy(self, batch: Padded) -> Sums:
        sums = self.sums_of(batch)
        if batch.entropies is not None:
            sums.metrics["entropy"] = batch.metric(batch.entropies)
        return sums
