"""Preference training: a loss for each pair, mostly from how the policy has moved away from a reference."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from truestep.config.dpo import DPOConfig
from truestep.config.losses import PER_TOKEN, SORTING, WITH_SFT, name_of
from truestep.data.encoding.summary import is_weighted
from truestep.data.examples import Example
from truestep.data.formats.catalog import pair_formats
from truestep.data.sets import ExampleSet, Use
from truestep.distributed.base import Processes
from truestep.errors import InputError, refuse_unsupported
from truestep.losses import ranking
from truestep.losses.preference import PAIR_LOSSES, Answers, PairLoss, implied_reward
from truestep.models.devices import sent_to
from truestep.models.modes import in_mode
from truestep.models.out_of_memory import fatal, unless_out_of_memory
from truestep.objective import MicroBatch, Sums, Term, summed
from truestep.parallel.placing import needs_all_ranks
from truestep.scoring.head import VocabularyHead
from truestep.scoring.planner import SequenceBatch
from truestep.scoring.reference.scores import ReferenceSettings
from truestep.scoring.scores import Detail, TokenScores
from truestep.tasks.base import Context
from truestep.tasks.sequences.objective import Scored, SequenceObjective, checked_losses
from truestep.tasks.sequences.splitter import SequenceSplitter
from truestep.tasks.sequences.task import LanguageModelTask
from truestep.tasks.sequences.tokenising import Tokenising

log = logging.getLogger(__name__)

# Smaller margins are rounding, and counting them would make the accuracy depend on the split.
TIE_MARGIN = 1e-4

Pairs = Scored[TokenScores]
"""Each example has two sequences: the chosen one, then the rejected one."""


class DPOObjective(SequenceObjective[DPOConfig]):
    def loss(self, batch: Pairs) -> Sums:
        chosen, rejected = self._answers(batch)
        sums, terms = Sums({}, self._metrics(batch, chosen, rejected)), _terms(self.args)
        for name, (loss, weight) in terms.items():
            losses, unit = self._losses(loss, batch, chosen, rejected), "chosen_tokens" if loss == "sft" else "examples"
            total = (losses if loss in self._sorting else self._weighted(losses, batch)).sum()
            sums.losses[name] = Term(weight * total, unit)
            if len(terms) > 1:
                sums.metrics[f"loss/{name}"] = total, sum(batch.lengths[::2]) if loss == "sft" else len(losses)
        return sums

    def user_losses(self, batch: Pairs) -> list[Tensor]:
        return [self._losses(loss, batch, *self._answers(batch)) for loss in self.args.loss_type if callable(loss)]

    @property
    def head(self) -> VocabularyHead:
        return replace(self.scorer.head, detail=Detail.COLLISIONS if self.args.use_weighting else Detail.METRICS)

    @property
    def splitter(self) -> SequenceSplitter:
        return replace(super().splitter, sequences_per_example=2, more_counts=_chosen_tokens)

    @property
    def couples_a_step(self) -> bool:
        return bool(self._sorting)

    def prepare(self, batches: list[MicroBatch], processes: Processes) -> list[MicroBatch]:
        """Give each pair, for a loss that sorts the step, the values that it is matched with."""
        batches = super().prepare(batches, processes)
        if not (names := self._sorting):
            return batches
        own = torch.cat([torch.empty(len(names), 2, 0), *(self._lists(it.inputs) for it in batches)], dim=2)
        by_rank = processes.gather("the sorting of a step", own)
        partners = torch.stack([ranking.partners_in(lists) for lists in torch.cat(by_rank, dim=2)])
        of_this_rank = partners.split([it.shape[2] for it in by_rank], dim=2)[processes.rank]
        of_pairs = (dict(zip(map(_partners, names), it, strict=True)) for it in of_this_rank.permute(2, 0, 1).tolist())

        def matched(batch: SequenceBatch) -> SequenceBatch:
            pairs = [replace(it, fields={**it.fields, **next(of_pairs)}) for it in batch.examples]
            return replace(batch, examples=pairs)

        return [replace(it, inputs=matched(it.inputs)) for it in batches]

    def _weighted(self, losses: Tensor, batch: Pairs) -> Tensor:
        """Multiply each pair's loss by its `weight_column`, and by the weight that all of its tokens have."""
        if self.args.weight_column:
            losses = losses * batch.column(self.args.weight_column)
        chosen = [pair.sequences[0] for pair in batch.examples]
        if any(it.weights is not None for it in chosen):
            losses = losses * sent_to(losses.device, [float(it.weights_or_ones[0]) for it in chosen], losses.dtype)
        return losses

    def _answers(self, batch: Pairs) -> tuple[Answers, Answers]:
        tokens, tail_weight = batch.scores.log_probs, self.args.ld_alpha
        log_probs = log_ratios = _by_side(batch, tokens, tail_weight)
        if batch.ref_log_probs is not None:
            # Subtracting token by token keeps the digits that the difference of two long sums would lose.
            log_ratios = _by_side(batch, tokens - batch.ref_log_probs, tail_weight)
        lengths = sent_to(tokens.device, batch.lengths, tokens.dtype).view(-1, 2).T
        rewards = implied_reward(log_ratios, self.args)
        chosen, rejected = map(Answers, log_probs, log_ratios, rewards, lengths, [batch.column] * 2)
        return chosen, rejected

    def _losses(self, loss: str | PairLoss, batch: Pairs, chosen: Answers, rejected: Answers) -> Tensor:
        """Compute one term of the loss for each pair."""
        scores = batch.scores
        if loss == "sft":
            return -_by_side(batch, scores.log_probs)[0]
        if isinstance(loss, str) and loss in SORTING:
            lists = ranking.lists_of(loss, chosen, rejected)
            return ranking.ranked_loss(lists, batch.column(_partners(loss)).T, self.args)
        losses = (loss if callable(loss) else PAIR_LOSSES[loss])(chosen, rejected, self.args)
        losses = checked_losses(losses, chosen.log_prob, loss, "pair", is_trained=len(self.args.loss_type) == 1)
        if self.args.use_weighting:  # Zhou et al. 2024, "WPO": how likely the policy is to give both answers
            aligned = _by_side(batch, scores.log_probs.detach() - scores.log_collisions)
            losses = losses * (aligned[0] / chosen.length + aligned[1] / rejected.length).exp()
        return losses

    @property
    def _sorting(self) -> list[str]:
        return [loss for loss in self.args.loss_type if isinstance(loss, str) and loss in SORTING]

    def _lists(self, batch: SequenceBatch) -> Tensor:
        """Compute what each sorting loss sorts, as [loss, upper or lower, pair], in halves if memory runs out."""

        def compute() -> Tensor:
            with torch.no_grad(), in_mode(self.scorer.model, training=False), self.scorer.ready_for(batch):
                answers = self._answers(self.score(batch, replace(self.head, detail=Detail.LOG_PROBS))[0])
            return torch.stack([ranking.lists_of(name, *answers) for name in self._sorting]).cpu()

        if (lists := unless_out_of_memory(compute)) is not None:
            return lists
        if not batch.halves() or needs_all_ranks(self.scorer.model):
            raise fatal("The pass that sorts the pairs", (), "it cannot be taken again in halves")
        return torch.cat(list(map(self._lists, batch.halves())), dim=2)

    @torch.no_grad()
    def _metrics(self, batch: Pairs, chosen: Answers, rejected: Answers) -> dict[str, tuple[Tensor, float]]:
        is_per_token = self.reference is None and not PER_TOKEN.isdisjoint(_terms(self.args))
        beta = self.args.beta
        wanted, unwanted = (beta * it.log_ratio / (it.length if is_per_token else 1) for it in (chosen, rejected))
        logits, hits = _by_side(batch, batch.scores.mean_logits), _by_side(batch, batch.scores.is_top)
        chosen_tokens, rejected_tokens = sum(batch.lengths[::2]), sum(batch.lengths[1::2])
        return {
            "entropy": summed(batch.scores.entropies),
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


class DPOTask(LanguageModelTask[DPOConfig]):
    name, objective_class, applies_weights = "dpo", DPOObjective, True

    def __init__(self, context: Context, model: object, **loading: Any) -> None:
        if not context.trainer.args._needs_reference:
            refuse_unsupported("this loss_type needs no reference", ref_model=loading.get("ref_model"))
        super().__init__(context, model, **loading)

    def examples(self, dataset: object, name: str, use: Use) -> ExampleSet:
        pairs = tokenised_pairs(self.lm.tokenising, self.args, dataset, name, use)
        if (sorting := SORTING & set(map(name_of, self.args.loss_type))) and is_weighted(pairs):
            log.warning(f"{name}: the rows' weights do not apply to {min(sorting)}, which mixes the pairs of a step.")
        return pairs

    def metric_names(self) -> list[str]:
        terms = _terms(self.args)
        return [
            *("loss", "aux_loss", "entropy", "mean_token_accuracy", "rewards/margins", "rewards/accuracies"),
            *(f"{kind}/{side}" for kind in ("logits", "logps", "rewards") for side in ("chosen", "rejected")),
            *(f"loss/{name}" for name in terms if len(terms) > 1),
        ]

    def reference_settings(self) -> ReferenceSettings | None:
        args = self.args
        precomputing = args.precompute_ref_log_probs, args.precompute_ref_batch_size, args.ref_cache_dir
        syncing = args.ref_model_sync_steps if args.sync_ref_model else None, args.ref_model_mixup_alpha
        return ReferenceSettings("pair", *precomputing, *syncing) if args._needs_reference else None

    def objective(self) -> SequenceObjective[DPOConfig]:
        if self.args.sync_ref_model and hasattr(self.model, "peft_config"):
            raise InputError(
                "sync_ref_model cannot be used with an adapter: a mix of two adapters is no mix of models."
            )
        return super().objective()


def tokenised_pairs(tokenising: Tokenising, args: DPOConfig, dataset: object, name: str, use: Use) -> ExampleSet:
    recipe = tokenising.recipe(pair_formats(args.as_chat))
    truncation = replace(recipe.truncation, max_prompt_length=args.max_prompt_length)
    return tokenising.examples(dataset, name, use, replace(recipe, needs_every_sequence=True, truncation=truncation))


def _by_side(batch: Pairs, token_values: Tensor, tail_weight: float | None = None) -> Tensor:
    """Total each answer's values, as [chosen or rejected, pair]. A tail is what is longer than the other answer."""
    rows = batch.by_sequence(token_values).unflatten(0, (-1, 2))
    if tail_weight is not None:  # Liu et al. 2024, "Length Desensitization in Direct Preference Optimization"
        shorter = sent_to(rows.device, batch.lengths).view(-1, 2, 1).amin(dim=1, keepdim=True)
        rows = rows.where(torch.arange(rows.shape[2], device=rows.device) < shorter, tail_weight * rows)
    return rows.sum(dim=2).T


def _chosen_tokens(pairs: Sequence[Example]) -> dict[str, int]:
    return {"chosen_tokens": sum(pair.sequences[0].trained_count for pair in pairs)}


def _partners(loss: str) -> str:
    return f"partners under {loss}"


def _terms(args: DPOConfig) -> dict[str, tuple[str | PairLoss, float]]:
    """List each loss and its weight, by name."""
    terms: dict[str, tuple[str | PairLoss, float]] = {}
    for given, weight in zip(args.loss_type, args.loss_weights or [1.0] * len(args.loss_type), strict=True):
        for loss in (given, "sft") if name_of(given) in WITH_SFT and not callable(given) else (given,):
            terms[name_of(loss)] = loss, weight + terms.get(name_of(loss), (loss, 0))[1]
    return terms
