"""REINFORCE leave-one-out: a completion is one action, and its baseline is the mean reward of its siblings."""

from dataclasses import dataclass

import numpy as np

from truestep.config.rloo import RLOOConfig
from truestep.errors import NonFiniteError
from truestep.losses.policy import clipped
from truestep.objective import Sums, Term
from truestep.tasks.policy.advantages import Advantages, Values, of_rloo
from truestep.tasks.policy.correction import correction, is_by_token
from truestep.tasks.policy.objective import PolicyObjective
from truestep.tasks.policy.padded import Padded
from truestep.tasks.policy.rollouts import Rollout
from truestep.tasks.policy.task import PolicyTask


@dataclass(frozen=True)
class RLOOObjective(PolicyObjective[RLOOConfig]):
    def sums_of(self, batch: Padded) -> Sums:
        args, sums = self.args, Sums({})
        corrections, log_ratios = correction(batch, args, sums), batch.log_ratios
        if corrections is not None and is_by_token(args):
            # A completion has one term, so a token's weight scales its part of the gradient.
            log_ratios, corrections = log_ratios.detach() + corrections * (log_ratios - log_ratios.detach()), None
        ratios = batch.total(log_ratios).exp()
        losses = clipped(ratios, batch.advantages, 1 - args.epsilon, 1 + args._epsilon_high)
        self.add_clip_metrics(batch, ratios, sums, of_tokens=False)
        sums.losses["policy"] = Term((losses if corrections is None else losses * corrections).sum(), "examples")
        return sums


class RLOOTask(PolicyTask[RLOOConfig]):
    name, objective_class = "rloo", RLOOObjective
    has_kl_in_its_loss = False

    def advantages(self, rewards: Values, rollouts: list[Rollout]) -> tuple[Advantages, dict[str, float]]:
        args, kl, metrics = self.args, np.zeros(len(rollouts)), {}
        if args.beta:
            for at, it in enumerate(rollouts):
                if it.log_probs is not None and it.ref_log_probs is not None:
                    kl[at] = np.sum(it.log_probs - it.ref_log_probs, dtype=np.float64)
                if not np.isfinite(kl[at]):
                    raise NonFiniteError(f"{it.origin}: a completion's KL from the reference is not finite.")
            metrics["kl"] = kl.sum() / max(1, sum(it.trained_count for it in rollouts))
        return of_rloo(rewards, self.reward_weights, args.beta * kl.reshape(rewards.shape[:2]), args), metrics
