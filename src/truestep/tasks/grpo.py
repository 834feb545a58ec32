"""Group relative policy optimisation: a completion is pushed by how its reward compares with its group's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.checkpoint.finding import Checkpoint
from truestep.config.grpo import GRPOConfig
from truestep.engine.schedule import Schedule
from truestep.losses import policy
from truestep.objective import Sums, Term
from truestep.scoring.head import VocabularyHead
from truestep.tasks.policy.advantages import Advantages, Values, of_grpo
from truestep.tasks.policy.correction import correction
from truestep.tasks.policy.objective import PolicyObjective
from truestep.tasks.policy.padded import Padded
from truestep.tasks.policy.rollouts import Rollout
from truestep.tasks.policy.task import PolicyTask

_TIE = 1e-5  # a group's first tokens have one entropy, which rounding must not part
_LARGEST_LOG_RATIO = 20.0


@dataclass(frozen=True)
class GRPOObjective(PolicyObjective[GRPOConfig]):
    @property
    def head(self) -> VocabularyHead:
        return replace(super().head, differentiates_entropy=self.args._has_entropy_bonus)

    def sums_of(self, batch: Padded) -> Sums:
        args, sums = self.args, Sums({})
        losses = self._terms(batch, correction(batch, args, sums), sums)
        if args.off_policy_mask_threshold is not None:
            reported = batch.stored("reported_log_probs")
            sampled = (
                batch.old_log_probs if reported is None else reported.where(~reported.isnan(), batch.old_log_probs)
            )
            fall = batch.mean(sampled - batch.log_probs.detach())
            losses = losses * ((batch.advantages >= 0) | (fall <= args.off_policy_mask_threshold))
        kept = batch.mask if (is_uncertain := batch.stored("is_uncertain")) is None else is_uncertain
        losses = losses * kept
        if args.beta and (ref_log_probs := batch.stored("ref_log_probs")) is not None:
            kl = policy.kl_estimate(batch.log_probs, ref_log_probs)
            kl = kl * batch.log_ratios.exp() if args.use_bias_correction_kl else kl
            losses, sums.metrics["kl"] = losses + args.beta * kl, batch.metric(kl)

        total = (batch.mean if args.loss_type in ("grpo", "sapo") else batch.total)(losses).sum()
        sums.losses["policy"] = Term(total, "shares")
        if args._has_entropy_bonus:
            sums.metrics["policy_loss"] = total, sum(it.share for it in batch.rollouts)
            if (coefficient := batch.rollouts[0].entropy_coef) and batch.token_count and batch.entropies is not None:
                sums.losses["entropy"] = Term(-coefficient * (batch.entropies * kept).sum(), "uncertain_tokens")
        return sums

    def _terms(self, batch: Padded, corrections: Tensor | None, sums: Sums) -> Tensor:
        """Compute the term that `loss_type` names, and add its metrics to `sums`."""
        args, advantages = self.args, batch.advantages
        if args.loss_type == "vespo":
            return self._vespo(batch, corrections, sums)
        of_tokens = args.importance_sampling_level == "token"
        ratios = (batch.log_ratios if of_tokens else batch.mean(batch.log_ratios)).exp()
        if args.loss_type == "cispo":
            terms = policy.cispo(ratios, advantages, batch.log_probs, args._epsilon_high)
            is_capped = (ratios > args._epsilon_high) & (advantages > 0)
            sums.metrics["cispo_clip_ratio"] = batch.metric(is_capped, of_tokens=of_tokens)
        elif args.loss_type == "sapo":
            terms = policy.sapo(ratios, advantages, args.sapo_temperature_pos, args.sapo_temperature_neg)
        else:
            terms = policy.clipped(ratios, advantages, 1 - args.epsilon, 1 + args._epsilon_high, args.delta)
            self.add_clip_metrics(batch, ratios.clamp(max=args.delta or torch.inf), sums, of_tokens=of_tokens)
        return terms if corrections is None else terms * corrections

    def _vespo(self, batch: Padded, corrections: Tensor | None, sums: Sums) -> Tensor:
        """Here the correction is part of the completion's ratio, once, and what it masks has no term."""
        args, log_ratios = self.args, batch.log_ratios.clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
        corrections = torch.ones_like(batch.lengths) if corrections is None else corrections
        is_kept = corrections > 0
        logs = corrections.where(is_kept, 1).log()  # which is 0 on padding
        log_ratio = batch.total(log_ratios * is_kept) + (logs * batch.mask[:, : logs.shape[1]]).sum(1, keepdim=True)
        signs = (args.vespo_k_pos, args.vespo_lambda_pos), (args.vespo_k_neg, args.vespo_lambda_neg)
        weights = policy.vespo_weight(log_ratio, batch.advantages, *signs)
        sums.metrics["vespo/phi_seq_mean"] = batch.metric(weights, of_tokens=False)
        return -weights * batch.advantages * batch.log_probs * is_kept


class GRPOTask(PolicyTask[GRPOConfig]):
    name, objective_class = "grpo", GRPOObjective
    _adapted: tuple[float, bool] | None = None
    """Under use_adaptive_entropy, the bonus's weight, and whether the last step's entropy was low."""

    def advantages(self, rewards: Values, rollouts: list[Rollout]) -> tuple[Advantages, dict[str, float]]:
        return of_grpo(rewards, self.reward_weights, self.args), {}

    def for_a_step(self, rollouts: list[Rollout], whole: Sequence[Rollout], training: bool) -> list[Rollout]:
        args = self.args
        if args.top_entropy_quantile < 1 or args.use_adaptive_entropy:
            rollouts = self._with_present_entropies(rollouts)
        if args.top_entropy_quantile < 1 and (every := _entropies(rollouts)).size:
            least = np.quantile(every, 1 - args.top_entropy_quantile) - _TIE
            rollouts = [
                it if it.entropies is None else replace(it, is_uncertain=it.entropies >= least) for it in rollouts
            ]
        weight, was_low = self._bonus
        if training and args.use_adaptive_entropy:
            self._adapt(_entropies(rollouts))
        shares = self._shares(rollouts, whole)
        return [
            replace(it, share=share, entropy_coef=weight * was_low) for it, share in zip(rollouts, shares, strict=True)
        ]

    def step_metrics(self) -> dict[str, float]:
        return {"entropy_coef": self._bonus[0]} if self.args._has_entropy_bonus else {}

    def before_steps(self, schedule: Schedule, checkpoint: Checkpoint | None) -> None:
        super().before_steps(schedule, checkpoint)
        self._adapted = None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({"adaptive_entropy": self._adapted} if self._adapted else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._adapted = state.get("adaptive_entropy")

    def _shares(self, rollouts: list[Rollout], whole: Sequence[Rollout]) -> list[float]:
        """Spread over the step's rollouts the count that `loss_type` divides by."""
        args = self.args
        if args.loss_type in ("grpo", "sapo", "luspo", "dr_grpo"):
            return [(args.loss_type == "dr_grpo" and args.max_completion_length) or 1] * len(rollouts)
        counted = rollouts if args.loss_type == "bnpo" else whole
        return [max(1, sum(it.trained_count for it in counted)) / len(counted)] * len(rollouts)

    def _with_present_entropies(self, rollouts: list[Rollout]) -> list[Rollout]:
        unknown = [it for it in rollouts if it.entropies is None or not it.is_fresh]
        found = self.rated_by(self.current_scorer(), unknown)
        return [replace(it, entropies=found[it].entropies) if it in found else it for it in rollouts]

    @property
    def _bonus(self) -> tuple[float, bool]:
        """The weight of the entropy bonus, and whether it applies."""
        args = self.args
        return (self._adapted or (args.entropy_coef, False)) if args.use_adaptive_entropy else (args.entropy_coef, True)

    def _adapt(self, entropies: Values) -> None:
        """Move the weight for the next step, by this one's entropy."""
        args, (weight, _) = self.args, self._bonus
        if entropies.sum() / max(1, entropies.size) <= args.entropy_target:
            self._adapted = min(weight + args.entropy_coef_delta, args.entropy_coef_max), True
        else:
            self._adapted = max(weight - args.entropy_coef_delta, args.entropy_coef_min), False


def _entropies(rollouts: list[Rollout]) -> Values:
    """Join the entropies of the tokens that are kept."""
    kept = (
        it.entropies[slice(None) if it.is_uncertain is None else it.is_uncertain]
        for it in rollouts
        if it.entropies is not None
    )
    return np.concatenate([np.zeros(0), *kept])
