"""A reward model's loss and metrics, from the reward of each answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from truestep.config.reward import RewardConfig
from truestep.data.examples import Example
from truestep.data.formats.rankings import MARGIN, RANKS
from truestep.losses.reward import bradley_terry
from truestep.models.devices import sent_to
from truestep.objective import Sums, Term, summed
from truestep.scoring.classifiers import Rewards, ScalarHead, scalar_head
from truestep.tasks.pairs.terms import TIE_MARGIN
from truestep.tasks.sequences.objective import Scored, SequenceObjective
from truestep.tasks.sequences.splitter import SequenceSplitter

METRICS = ("loss", "accuracy", "margin", "min_reward", "mean_reward", "max_reward")


class Comparisons(NamedTuple):
    """Pairs of rewards, with what their rows say of them. A number stands for all pairs."""

    chosen: Tensor
    rejected: Tensor
    rows: int
    margins: Tensor | float = 0.0
    shares: Tensor | float = 1.0
    """One over the number of pairs in the row."""
    weights: Tensor | float = 1.0


def ranks_of(example: Example) -> Sequence[int]:
    """Give each answer the number of those that are better. In a pair, the chosen one is first."""
    return example.fields.get(RANKS) or range(len(example.sequences))


def comparisons_in(examples: Sequence[Example], rewards: Tensor, weight_column: str | None) -> Comparisons:
    """Pair each answer with every worse one of its row. Those that tie are not compared."""
    pairs = [np.stack(np.nonzero(np.less.outer(ranks, ranks))) for ranks in map(ranks_of, examples)]
    starts, counts = np.cumsum([0, *(len(it.sequences) for it in examples)]), [it.shape[1] for it in pairs]
    places = np.concatenate([start + its for start, its in zip(starts, pairs, strict=False)], axis=1)
    by_row = [
        [it.fields.get(MARGIN, 0.0) for it in examples],
        [1 / max(count, 1) for count in counts],
        [_weight_of(it, weight_column) for it in examples],
    ]
    chosen, rejected = rewards[sent_to(rewards.device, places)]
    margins, shares, weights = sent_to(rewards.device, np.repeat(by_row, counts, axis=1), rewards.dtype)
    return Comparisons(chosen, rejected, sum(map(bool, counts)), margins, shares, weights)


def _weight_of(example: Example, column: str | None) -> float:
    """Multiply a row's `weight_column` by the weight that the data gives all of its tokens."""
    weights = example.sequences[0].weights
    return (example.fields.get(column, 1.0) if column else 1.0) * (1.0 if weights is None else float(weights[0]))


def sums_of(rewards: Tensor, pairs: Comparisons, args: RewardConfig) -> Sums:
    """Sum the rows' losses and metrics, each of which is a mean over the row's pairs, as in InstructGPT."""
    losses = bradley_terry(pairs.chosen, pairs.rejected, pairs.margins)
    if args.center_rewards_coefficient:  # Eisenstein et al. 2023, "Helping or Herding?"
        losses = losses + args.center_rewards_coefficient * (pairs.chosen + pairs.rejected).square()
    rewards, leads = rewards.detach(), (pairs.chosen - pairs.rejected).detach()
    return Sums(
        {"loss": Term((losses * pairs.shares * pairs.weights).sum(), "examples")} if pairs.rows else {},
        {
            "accuracy": (((leads > TIE_MARGIN) * pairs.shares).sum(), pairs.rows),
            "margin": ((leads * pairs.shares).sum(), pairs.rows),
            "mean_reward": summed(rewards),
        },
        extremes={"min_reward": (rewards.min(), "min"), "max_reward": (rewards.max(), "max")},
    )


@dataclass(frozen=True)
class RewardObjective(SequenceObjective[RewardConfig]):
    answers: int = 2
    """The most that a row is known to have, for sizing."""
    predicts: bool = False

    def loss(self, batch: Scored[Rewards]) -> Sums:
        rewards, examples = batch.scores.rewards, batch.examples
        sums = sums_of(rewards, comparisons_in(examples, rewards, self.args.weight_column), self.args)
        if not self.predicts:
            return sums
        by_row = rewards.cpu().split([len(it.sequences) for it in examples])
        return replace(sums, predictions={it.row: its.tolist() for it, its in zip(examples, by_row, strict=True)})

    @property
    def head(self) -> ScalarHead:
        return scalar_head(self.scorer.model, self.scorer.head.module)

    @property
    def splitter(self) -> SequenceSplitter:
        return replace(super().splitter, sequences_per_example=self.answers)
