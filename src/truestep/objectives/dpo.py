"""Direct preference optimisation: a loss for each pair, from how the policy has moved away from the reference."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from truestep.models.modes import DropoutSwitch
from truestep.objectives import preference_losses
from truestep.objectives.balancing import Balancing
from truestep.objectives.base import MicroBatch, Sums, Term, summed
from truestep.objectives.reference import Reference
from truestep.objectives.sequences import SequenceSplitter
from truestep.packing.head import TokenScores
from truestep.packing.scorer import Scorer

# Smaller margins are rounding, and counting them would make the accuracy depend on the split.
TIE_MARGIN = 1e-4


@dataclass(frozen=True)
class DPOObjective:
    METRIC_NAMES = (
        *("loss", "aux_loss", "entropy", "mean_token_accuracy", "rewards/margins", "rewards/accuracies"),
        *(f"{kind}/{side}" for kind in ("logits", "logps", "rewards") for side in ("chosen", "rejected")),
    )

    scorer: Scorer
    reference: Reference
    beta: float
    token_budget: int | None
    dropout: DropoutSwitch | None
    balancing: Balancing | None

    @property
    def split(self) -> SequenceSplitter:
        scorer, routed = self.scorer, bool(self.balancing)
        return SequenceSplitter(scorer.planner, scorer.precision.device, self.token_budget, routed, in_pairs=True)

    @contextmanager
    def forward(self, batch: MicroBatch) -> Iterator[Sums]:
        inputs, budget = batch.inputs, batch.tokens
        sequences = inputs.sequences  # chosen, rejected, chosen, rejected, ...
        reference_log_probs = self.reference.log_probs(list(zip(sequences[::2], sequences[1::2], strict=True)), budget)
        with self.scorer.ready_for(inputs), self.dropout.off() if self.dropout else nullcontext():
            scores, routings = self.scorer(inputs)
            sums = self._sums(scores, reference_log_probs, [sequence.trained_count for sequence in sequences])
            if self.balancing:
                self.balancing.add_to(sums, routings, "sequences")
            yield sums

    def _sums(self, scores: TokenScores, reference_log_probs: Tensor, lengths: list[int]) -> Sums:
        def by_side(token_values: Tensor) -> Tensor:
            """Each answer's total, as [chosen or rejected, pair]."""
            return pad_sequence(list(token_values.split(lengths)), batch_first=True).sum(dim=1).view(-1, 2).T

        # Subtracting token by token keeps the digits that the difference of two long sums would lose.
        chosen, rejected = by_side(scores.log_probs - reference_log_probs)
        losses = preference_losses.sigmoid(chosen, rejected, self.beta)

        with torch.no_grad():
            margins = self.beta * (chosen - rejected)
            log_probs, logits, hits = map(by_side, (scores.log_probs, scores.mean_logits, scores.is_top))
            chosen_tokens, rejected_tokens = sum(lengths[::2]), sum(lengths[1::2])
            metrics = {
                "entropy": summed(scores.entropies),
                "mean_token_accuracy": (hits[0].sum(), chosen_tokens),
                "logits/chosen": (logits[0].sum(), chosen_tokens),
                "logits/rejected": (logits[1].sum(), rejected_tokens),
                "logps/chosen": summed(log_probs[0]),
                "logps/rejected": summed(log_probs[1]),
                "rewards/chosen": summed(self.beta * chosen),
                "rewards/rejected": summed(self.beta * rejected),
                "rewards/margins": summed(margins),
                "rewards/accuracies": summed(margins > TIE_MARGIN),
            }
        return Sums({"sigmoid": Term(losses.sum(), "pairs")}, metrics)
