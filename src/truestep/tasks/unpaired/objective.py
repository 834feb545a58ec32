"""KTO's loss and metrics, and what they need of the whole step."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from truestep.config.kto import KTOConfig
from truestep.data.examples import Example
from truestep.data.formats.labels import LABEL
from truestep.distributed.base import Processes
from truestep.losses.unpaired import UNPAIRED_LOSSES, LabelledAnswers
from truestep.models.devices import sent_to
from truestep.models.modes import in_mode
from truestep.models.out_of_memory import fatal, unless_out_of_memory
from truestep.objective import MicroBatch, Sums, Term, summed
from truestep.parallel.placing import needs_all_ranks
from truestep.scoring.planner import SequenceBatch
from truestep.scoring.scores import Detail, TokenScores
from truestep.tasks.sequences.objective import Scored, SequenceObjective, checked_losses

MISMATCHED, _STEP = "mismatched example", "whole step"
"""Fields of an example."""
METRICS = (
    *("loss", "aux_loss", "kl", "entropy", "rewards/margins"),
    *(f"{kind}/{side}" for kind in ("logits", "logps", "rewards") for side in ("chosen", "rejected")),
)
_ROOM_WITHOUT_GRADIENTS = 2  # times the batch of a training pass


class _Step(NamedTuple):
    kl: float = 0.0
    good: int = 0
    bad: int = 0


@dataclass(frozen=True)
class KTOObjective(SequenceObjective[KTOConfig]):
    @property
    def couples_a_step(self) -> bool:
        return True

    def prepare(self, batches: list[MicroBatch], processes: Processes) -> list[MicroBatch]:
        """Estimate the KL divergence on all ranks' mismatched examples, and give it to each example."""
        assert self.reference
        examples = [example for batch in batches for example in batch.inputs.examples]
        mismatched = [it.fields[MISMATCHED] for it in examples if MISMATCHED in it.fields]
        self.reference.ensure(examples + mismatched, processes)
        batch_size = _ROOM_WITHOUT_GRADIENTS * self.args.per_device_train_batch_size
        parts = [self._log_ratio(it.inputs) for it in replace(self.splitter, routed=False)(mismatched, batch_size)]
        own = float(sum(parts)), len(mismatched), sum(int(it.fields[LABEL]) for it in examples), len(examples)
        total, count, good, rows = map(sum, zip(*processes.gather("the KL estimate", own), strict=True))
        step = _Step(max(total / count, 0.0) if count else 0.0, good, rows - good)

        def told(batch: SequenceBatch) -> SequenceBatch:
            return replace(batch, examples=[replace(it, fields={**it.fields, _STEP: step}) for it in batch.examples])

        return [replace(it, inputs=told(it.inputs)) for it in batches]

    def loss(self, batch: Scored[TokenScores]) -> Sums:
        answers = _answers(batch)
        losses = self._losses(answers) * sent_to(answers.length.device, list(map(self._weight, batch.examples)))
        return Sums({"kto": Term(losses.sum(), "examples")}, self._metrics(batch, answers))

    def user_losses(self, batch: Scored[TokenScores]) -> list[Tensor]:
        return [self._losses(_answers(batch))]

    def _losses(self, answers: LabelledAnswers) -> Tensor:
        loss = self.args.loss_type
        losses = (loss if callable(loss) else UNPAIRED_LOSSES[loss])(answers, self.args)
        return checked_losses(losses, answers.log_prob, loss, "row")

    def _weight(self, example: Example) -> float:
        """Multiply the weight of the answer's class, its `weight_column`, and the weight that the data gives it."""
        args, sequence = self.args, example.sequences[0]
        weight = args.desirable_weight if example.fields[LABEL] else args.undesirable_weight
        weight *= example.fields[args.weight_column] if args.weight_column else 1
        return weight * float(sequence.weights_or_ones[sequence.targets[0]])

    @torch.no_grad()
    def _metrics(self, batch: Scored[TokenScores], answers: LabelledAnswers) -> dict[str, tuple[Tensor, float]]:
        examples, rewards = batch.examples, self.args.beta * answers.log_ratio
        step: _Step = examples[0].fields[_STEP]
        metrics = {"kl": summed(torch.full_like(rewards, step.kl)), "entropy": summed(batch.scores.entropies)}
        logits = _totals(batch, batch.scores.mean_logits)
        for side, label in (("chosen", True), ("rejected", False)):
            own, are_own = [it for it in examples if it.fields[LABEL] == label], answers.label == label
            metrics[f"logits/{side}"] = (logits * are_own).sum(), sum(map(_length, own))
            metrics[f"logps/{side}"] = (answers.log_prob * are_own).sum(), len(own)
            metrics[f"rewards/{side}"] = (rewards * are_own).sum(), len(own)
        if step.good and step.bad:  # the difference of the step's two means, as a mean over all of its rows
            shares = (rewards / step.good).where(answers.label, -rewards / step.bad)
            metrics["rewards/margins"] = summed(shares * (step.good + step.bad))
        return metrics

    def _log_ratio(self, batch: SequenceBatch) -> Tensor:
        """Total the log-ratios of a micro-batch without gradients, in halves if memory runs out."""

        def compute() -> Tensor:
            with torch.no_grad(), in_mode(self.scorer.model, training=False), self.scorer.ready_for(batch):
                scored = self.score(batch, replace(self.scorer.head, detail=Detail.LOG_PROBS))[0]
            assert scored.ref_log_probs is not None
            return (scored.scores.log_probs - scored.ref_log_probs).sum()

        if (total := unless_out_of_memory(compute)) is not None:
            return total
        if not batch.halves() or needs_all_ranks(self.scorer.model):
            origins = [it.origin for it in batch.examples]
            raise fatal("The pass that estimates the KL divergence", origins, "it cannot be taken again in halves")
        return torch.stack(list(map(self._log_ratio, batch.halves()))).sum()


def _answers(batch: Scored[TokenScores]) -> LabelledAnswers:
    assert batch.ref_log_probs is not None
    tokens, step = batch.scores.log_probs, batch.examples[0].fields.get(_STEP, _Step())
    # Subtracting token by token keeps the digits that the difference of two long sums would lose.
    log_probs, log_ratios = _totals(batch, tokens), _totals(batch, tokens - batch.ref_log_probs)
    lengths = sent_to(tokens.device, list(map(_length, batch.examples)), tokens.dtype)
    return LabelledAnswers(log_probs, log_ratios, lengths, batch.column(LABEL).bool(), step.kl, batch.column)


def _totals(batch: Scored[TokenScores], token_values: Tensor) -> Tensor:
    """Total each example's values. An answer of several turns may be several sequences."""
    return pad_sequence(list(token_values.split(list(map(_length, batch.examples)))), batch_first=True).sum(dim=1)


def _length(example: Example) -> int:
    return sum(it.trained_count for it in example.sequences)
