"""Warnings, each given once a run, of samples from which nothing can be learnt."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from truestep.config.policy import PolicyArguments
from truestep.tasks.policy.advantages import Values, centred, mean
from truestep.tasks.policy.rollouts import Rollout
from truestep.tasks.policy.scoring import Rated

log = logging.getLogger(__name__)

_WIDEST_GAP = 0.3  # between log-probs, on average, which is far more than rounding explains
_IN_A_ROW = 5  # a healthy run has such a generation batch now and then


class Signs:
    def __init__(self) -> None:
        self._given: set[str] = set()
        self._streaks: dict[str, int] = {}

    def check_rewards(
        self, totals: Values, is_truncated: Sequence[bool], step: int | None, args: PolicyArguments
    ) -> None:
        """Look at a generation batch's rewards, as [group, completion]. An evaluation has no `step`."""
        where = "In evaluation" if step is None else f"In step {step}"
        if unscored := int(np.isnan(totals).sum()):
            self._warn(
                "unscored",
                f"{where}, every reward function returned None for {unscored:,} of {totals.size:,} completions. "
                "Those have no advantage.",
            )
        if step is None:
            return
        if step > 1:
            where += f", after {_IN_A_ROW - 1} such generation batches"
        if self._lasts("flat", unscored < totals.size and not np.nan_to_num(centred(totals, 1)).any(), step):
            values = np.unique(totals[~np.isnan(totals)])
            found = f"every reward is {values[0]:g}" if len(values) == 1 else "the rewards within each group are equal"
            self._warn(
                "flat",
                f"{where}, {found}, so they teach nothing. If frac_reward_zero_std stays at 1, read the completions "
                "in the report, and reward what comes part of the way.",
            )
        if self._lasts("cut off", all(is_truncated), step):
            effect = (
                ", so mask_truncated_completions leaves nothing to train" if args.mask_truncated_completions else ""
            )
            self._warn(
                "cut off",
                f"{where}, every completion was cut off before its end{effect}. If completions/clipped_ratio stays "
                f"at 1, raise max_completion_length, which is {args.max_completion_length}.",
            )

    def wants_log_probs(self, rollouts: Sequence[Rollout], args: PolicyArguments) -> bool:
        """Tell whether a user's sampler has reported log-probs that are used, and have yet to be checked."""
        reported = (it.reported_log_probs for it in rollouts if it.reported_log_probs is not None)
        is_due = args.vllm_importance_sampling_correction and "log-probs" not in self._given
        return is_due and any(np.isfinite(it).any() for it in reported)

    def check_log_probs(self, found: Mapping[Rollout, Rated]) -> None:
        pairs = ((it.log_probs, rollout.reported_log_probs) for rollout, it in found.items())
        gaps = np.concatenate([np.abs(own - theirs) for own, theirs in pairs if theirs is not None])
        if (gap := mean(gaps).item()) > _WIDEST_GAP:
            self._warn(
                "log-probs",
                f"The logprobs from rollout_func are off from the policy's by {gap:.2g} a token, so the importance "
                "correction may leave little to train. They must be those of the present weights at the trainer's "
                "temperature. If they are not real, return None for them.",
            )
        self._given.add("log-probs")

    def _lasts(self, kind: str, is_so: bool, step: int) -> bool:
        """Tell whether a sign shows at the start of the run, or has shown in several generation batches in a row."""
        self._streaks[kind] = self._streaks.get(kind, 0) + 1 if is_so else 0
        return is_so and (step == 1 or self._streaks[kind] >= _IN_A_ROW)

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._given:
            self._given.add(kind)
            log.warning(message)
