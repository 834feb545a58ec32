"""Preference training: a loss for each pair, mostly from how the policy has moved away from a reference."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from truestep.config.dpo import DPOConfig, name_of
from truestep.config.losses import PER_TOKEN, SORTING, WITH_SFT
from truestep.data.examples import TokenSequence
from truestep.distributed.base import Processes
from truestep.errors import InputError
from truestep.losses import ranking
from truestep.losses.preference import OF_A_PAIR, Answers, implied_reward
from truestep.models.devices import sent_to
from truestep.models.modes import DropoutSwitch, in_mode
from truestep.models.out_of_memory import fatal, unless_out_of_memory
from truestep.objective import MicroBatch, Sums, Term, summed
from truestep.parallel.tensors import is_sharded
from truestep.scoring.planner import Group, SequenceBatch
from truestep.scoring.scorer import Scorer
from truestep.scoring.scores import Detail, TokenScores
from truestep.tasks.router_loss import RouterLoss
from truestep.tasks.sequences.splitter import SequenceSplitter

# Smaller margins are rounding, and counting them would make the accuracy depend on the split.
TIE_MARGIN = 1e-4


class ReferenceScores(Protocol):
    def ensure(self, pairs: Sequence[Group], processes: Processes) -> None: ...

    def log_probs(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """Of every trained token, in the order in which a `Scorer` gives them."""


@dataclass(frozen=True)
class _Pairs:
    batch: SequenceBatch
    """Chosen, rejected, chosen, rejected, ..."""
    reference: Tensor | None
    partners: dict[str, Tensor] = field(default_factory=dict)
    is_filler: bool = False

    def part(self, start: int, stop: int) -> "_Pairs":
        """The pairs of these sequences, with what was prepared for them."""
        tokens = slice(sum(self.lengths[:start]), sum(self.lengths[:stop]))
        partners = {name: values[:, start // 2 : stop // 2] for name, values in self.partners.items()}
        return _Pairs(
            self.batch.part(start, stop), None if self.reference is None else self.reference[tokens], partners
        )

    @property
    def lengths(self) -> list[int]:
        return [sequence.trained_count for sequence in self.batch.sequences]

    def by_side(self, token_values: Tensor, tail_weight: float | None = None) -> Tensor:
        """Each answer's total, as [chosen or rejected, pair]. A tail is what is longer than the other answer."""
        rows = pad_sequence(list(token_values.split(self.lengths)), batch_first=True).unflatten(0, (-1, 2))
        if tail_weight is not None:  # Liu et al. 2024, "Length Desensitization in Direct Preference Optimization"
            shorter = sent_to(rows.device, self.lengths).view(-1, 2, 1).amin(dim=1, keepdim=True)
            rows = rows.where(torch.arange(rows.shape[2], device=rows.device) < shorter, tail_weight * rows)
        return rows.sum(dim=2).T


@dataclass(frozen=True)
class DPOObjective:
    scorer: Scorer
    reference: ReferenceScores | None
    args: DPOConfig
    token_budget: int | None
    dropout: DropoutSwitch | None
    router_loss: RouterLoss | None

    @staticmethod
    def metric_names(args: DPOConfig) -> list[str]:
        return [
            *("loss", "aux_loss", "entropy", "mean_token_accuracy", "rewards/margins", "rewards/accuracies"),
            *(f"{kind}/{side}" for kind in ("logits", "logps", "rewards") for side in ("chosen", "rejected")),
            *(f"loss/{name}" for name in _terms(args) if len(_terms(args)) > 1),
        ]

    @property
    def split(self) -> SequenceSplitter:
        scorer, routed = self.scorer, bool(self.router_loss)
        return SequenceSplitter(scorer.planner, scorer.precision.device, self.token_budget, routed, in_pairs=True)

    def prepare(self, batches: list[MicroBatch], processes: Processes) -> list[MicroBatch]:
        if reference := self.reference:
            sequences = [sequence for batch in batches for sequence in batch.inputs.sequences]
            reference.ensure(list(zip(sequences[::2], sequences[1::2], strict=True)), processes)
        every = [_Pairs(it.inputs, reference.log_probs(it.inputs.sequences) if reference else None) for it in batches]
        if sorting := [name for name, (loss, _) in _terms(self.args).items() if sorts(loss)]:
            self._find_partners(every, sorting, processes)
        return [replace(batch, inputs=pairs) for batch, pairs in zip(batches, every, strict=True)]

    def filler(self, batch: MicroBatch) -> MicroBatch:
        filler = self.split.filler(batch.inputs.batch, batch.origins)
        return replace(filler, inputs=_Pairs(filler.inputs, None, is_filler=True))

    @contextmanager
    def forward(self, batch: MicroBatch) -> Iterator[Sums]:
        pairs: _Pairs = batch.inputs
        with self.scorer.ready_for(pairs.batch), self.dropout.off() if self.dropout else nullcontext():
            detail = Detail.COLLISIONS if self.args.use_weighting else Detail.METRICS
            scores, routings = self.scorer(pairs.batch, detail)
            if pairs.is_filler:  # a preference loss need not be finite on such answers
                yield Sums({"filler": Term(scores.log_probs.sum(), None)})
                return
            chosen, rejected = self._answers(pairs, scores)
            sums = Sums({}, self._metrics(pairs, scores, chosen, rejected))
            for name, (loss, weight) in (terms := _terms(self.args)).items():
                total, unit = self._term(loss, pairs, scores, chosen, rejected)
                sums.losses[name] = Term(weight * total, unit)
                if len(terms) > 1:
                    sums.metrics[f"loss/{name}"] = total, batch.counts[unit]
            if self.router_loss:
                self.router_loss.add_to(sums, routings, "sequences")
            yield sums

    def _answers(self, pairs: _Pairs, scores: TokenScores) -> tuple[Answers, Answers]:
        tokens, tail_weight = scores.log_probs, self.args.ld_alpha
        log_probs = log_ratios = pairs.by_side(tokens, tail_weight)
        if pairs.reference is not None:
            # Subtracting token by token keeps the digits that the difference of two long sums would lose.
            log_ratios = pairs.by_side(tokens - sent_to(tokens.device, pairs.reference), tail_weight)
        lengths = sent_to(tokens.device, pairs.lengths, tokens.dtype).view(-1, 2).T
        chosen, rejected = map(Answers, log_probs, log_ratios, implied_reward(log_ratios, self.args), lengths)
        return chosen, rejected

    def _term(
        self, loss: Any, pairs: _Pairs, scores: TokenScores, chosen: Answers, rejected: Answers
    ) -> tuple[Tensor, str]:
        if loss == "sft":
            return -pairs.by_side(scores.log_probs)[0].sum(), "chosen_tokens"
        if sorts(loss):
            lists = ranking.lists_of(loss, chosen, rejected)
            return ranking.ranked_loss(lists, sent_to(lists.device, pairs.partners[loss]), self.args).sum(), "pairs"
        losses = (loss if callable(loss) else OF_A_PAIR[loss])(chosen, rejected, self.args)
        if not isinstance(losses, Tensor) or losses.shape != chosen.length.shape:
            raise InputError(f"loss_type: {name_of(loss)} must return a tensor with one loss a pair, not their mean.")
        if self.args.use_weighting:  # Zhou et al. 2024, "WPO": how likely the policy is to give both answers
            aligned = pairs.by_side(scores.log_probs.detach() - scores.log_collisions)
            losses = losses * (aligned[0] / chosen.length + aligned[1] / rejected.length).exp()
        return losses.sum(), "pairs"

    def _find_partners(self, every: list[_Pairs], names: list[str], processes: Processes) -> None:
        own = [torch.empty(len(names), 2, 0)]
        own += [self._lists(pairs, names) for pairs in every]
        parts = processes.gather("the sorting of a step", torch.cat(own, dim=2))
        for name, lists in zip(names, torch.cat(parts, dim=2), strict=True):
            partners = ranking.partners_in(lists).split([part.shape[2] for part in parts], dim=1)[processes.rank]
            for pairs, theirs in zip(every, partners.split([it.shape[2] for it in own], dim=1)[1:], strict=True):
                pairs.partners[name] = theirs

    def _lists(self, pairs: _Pairs, names: list[str]) -> Tensor:
        """What each sorting loss sorts, as [loss, upper or lower, pair]. It is halved if memory runs out."""

        def compute() -> Tensor:
            with torch.no_grad(), in_mode(self.scorer, training=False), self.scorer.ready_for(pairs.batch):
                answers = self._answers(pairs, self.scorer(pairs.batch, Detail.LOG_PROBS)[0])
            return torch.stack([ranking.lists_of(name, *answers) for name in names]).cpu()

        if (lists := unless_out_of_memory(compute)) is not None:
            return lists
        count = len(pairs.batch.sequences)
        if count == 2 or any(map(is_sharded, self.scorer.parameters())):
            raise fatal("The pass that sorts the pairs", (), "it cannot be taken again in halves")
        halves = pairs.part(0, count // 4 * 2), pairs.part(count // 4 * 2, count)
        return torch.cat([self._lists(half, names) for half in halves], dim=2)

    @torch.no_grad()
    def _metrics(
        self, pairs: _Pairs, scores: TokenScores, chosen: Answers, rejected: Answers
    ) -> dict[str, tuple[Tensor, float]]:
        is_per_token = self.reference is None and not PER_TOKEN.isdisjoint(_terms(self.args))
        wanted, unwanted = (
            self.args.beta * it.log_ratio / (it.length if is_per_token else 1) for it in (chosen, rejected)
        )
        logits, hits = pairs.by_side(scores.mean_logits), pairs.by_side(scores.is_top)
        chosen_tokens, rejected_tokens = sum(pairs.lengths[::2]), sum(pairs.lengths[1::2])
        return {
            "entropy": summed(scores.entropies),
            "mean_token_accuracy": (hits[0].sum(), chosen_tokens),
            "logits/chosen": (logits[0].sum(), chosen_tokens),
            "logits/rejected": (logits[1].sum(), rejected_tokens),
            "logps/chosen": summed(chosen.log_prob),
            "logps/rejected": summed(rejected.log_prob),
            "rewards/chosen": summed(wanted),
            "rewards/rejected": summed(unwanted),
            "rewards/margins": summed(wanted - unwanted),
            "rewards/accuracies": summed(wanted - unwanted > TIE_MARGIN),
        }


def sorts(loss: Any) -> bool:
    """Whether it ranks the whole step's pairs. A user's own loss need not be hashable."""
    return isinstance(loss, str) and loss in SORTING


def _terms(args: DPOConfig) -> dict[str, tuple[Any, float]]:
    """By name, each loss and its weight."""
    terms: dict[str, tuple[Any, float]] = {}
    for given, weight in zip(args.loss_type, args.loss_weights or [1.0] * len(args.loss_type), strict=True):
        for loss in (given, "sft") if name_of(given) in WITH_SFT and not callable(given) else (given,):
            terms[name_of(loss)] = loss, weight + terms.get(name_of(loss), (loss, 0))[1]
    return terms
