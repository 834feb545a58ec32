"""Making a generation batch: sampling groups, rewarding them, and scoring them without gradients."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Generic

import numpy as np

from truestep.data.examples import Example
from truestep.errors import CollectError, InputError
from truestep.models.modes import in_mode
from truestep.objective import Sums
from truestep.randomness import seeded
from truestep.rollout.records import Groups
from truestep.rollout.sampler import PolicySampler
from truestep.scoring.scorer import Scorer
from truestep.tasks.base import Context
from truestep.tasks.policy import figures
from truestep.tasks.policy.advantages import Advantages, Values, weighted_sum
from truestep.tasks.policy.episodes import Episode, RolloutFunc, rolled_out, rollouts_from
from truestep.tasks.policy.objective import Args
from truestep.tasks.policy.rewards import Rewards
from truestep.tasks.policy.rollouts import Rollout
from truestep.tasks.policy.scoring import Rated, rated
from truestep.tasks.policy.signs import Signs
from truestep.tasks.policy.splitter import RolloutSplitter
from truestep.tasks.sequences.referenced import ReferencedTask

IN_EVALUATION = 2**32 - 1
"""Takes the step's place in the key of a draw, so that every evaluation has the same random numbers."""


class GeneratingTask(ReferencedTask[Any], Generic[Args]):
    args: Args
    example_noun = "completion"
    has_kl_in_its_loss = True
    """If not, the KL is a penalty on the reward: it needs the policy's log-probs at once, and has no gradient."""

    def __init__(
        self,
        context: Context,
        model: object,
        reward_funcs: object,
        reward_processing_classes: object,
        rollout_func: RolloutFunc | None,
        **loading: Any,
    ) -> None:
        if not (rollout_func is None or callable(rollout_func)):
            raise InputError(f"rollout_func must be a function, not {rollout_func!r:.80}.")
        super().__init__(context, model, **loading)
        self.rewards = Rewards(reward_funcs, reward_processing_classes, context, self.lm)
        self.rollout_func, self.policy_sampler, self.signs = rollout_func, PolicySampler(self.processes), Signs()

    @abstractmethod
    def advantages(self, rewards: Values, rollouts: list[Rollout]) -> tuple[Advantages, dict[str, float]]:
        """Turn rewards, as [group, completion, function], into advantages. Also gives any further metrics."""

    def has_gradient(self, rollout: Rollout) -> bool:
        has_other_terms = (
            self.router_loss or self.args._has_entropy_bonus or (self.args.beta and self.has_kl_in_its_loss)
        )
        return bool(rollout.sequences and (rollout.advantage or has_other_terms))

    @property
    def reward_weights(self) -> Values:
        count, weights = len(self.rewards.names), self.args.reward_weights
        if weights and len(weights) != count:  # it was assigned since the trainer was built
            raise CollectError(f"reward_weights must have one entry for each of {count} rewards, not {len(weights)}.")
        return np.array(weights or [1.0] * count)

    @property
    def steps_taken(self) -> int:
        return self.context.callbacks.state.global_step

    def generated(self, rows: list[Example], size: int, *, training: bool) -> tuple[list[Rollout], Sums]:
        """Sample a group of `size` for each row, and give each completion its advantage. Also returns the metrics."""
        args, names, step = self.args, self.rewards.names, self.steps_taken + training
        episodes = self.episodes(rows, size, self.steps_taken if training else IN_EVALUATION)
        attempts = [it.attempt(rows[at // size]) for at, it in enumerate(episodes)]
        judged, is_truncated = self.rewards.score(attempts, size), [it.is_truncated for it in episodes]

        rollouts = self.with_reference(rollouts_from(rows, episodes, masks_truncated=args.mask_truncated_completions))
        if args.beta and not self.has_kl_in_its_loss:
            if not self.steps_taken:  # computed as the reference's were, so that rounding makes no KL of equal weights
                rollouts = [replace(it, log_probs=None) for it in rollouts]
            rollouts = self._with_log_probs(rollouts, rollouts)
        advantages, metrics = self.advantages(judged.rewards.reshape(len(rows), size, -1), rollouts)
        values, totals = advantages.values.flatten(), weighted_sum(judged.rewards, self.reward_weights)
        rollouts = [replace(it, advantage=value) for it, value in zip(rollouts, values.tolist(), strict=True)]

        self.context.show_groups(Groups(step, training, size, attempts, judged, names, totals, values, is_truncated))
        self.signs.check_rewards(totals.reshape(-1, size), is_truncated, step if training else None, args)
        trained = [it for it in rollouts if training and self.has_gradient(it)]
        if self.signs.wants_log_probs(trained[:size], args):
            self.signs.check_log_probs(self.rated_by(self.current_scorer(), trained[:size]))
        if args._steps_a_generation > 1:
            rollouts = self._with_log_probs(rollouts, trained)

        metrics |= figures.of_rewards(names, judged.rewards, totals) | {"frac_reward_zero_std": advantages.flat_share}
        sums = figures.of_lengths([it.length for it in episodes], is_truncated)
        return rollouts, figures.with_means(sums, judged.metrics | metrics)

    def episodes(self, rows: list[Example], size: int, step: int) -> list[Episode]:
        args, tokenizer, repeated = self.args, self.lm.tokenizer, [row for row in rows for _ in range(size)]
        if self.rollout_func is None:
            keys = [(args.seed, step, *divmod(at, size)) for at in range(len(repeated))]
            prompts = [row.sequences[0].ids for row in repeated]
            completions = self.policy_sampler.sample(self.current_scorer(), prompts, keys, args, tokenizer)
            return list(map(Episode.sampled, prompts, completions))
        generation: Any = self.model.generation_config
        stops = {*np.ravel(generation.eos_token_id).tolist(), tokenizer.pad_token_id}
        # Unseeded, all ranks would draw the same numbers.
        with seeded(args.seed, step, self.processes.rank), in_mode(self.model, training=False):
            episodes = rolled_out(self.rollout_func, self.context.trainer, repeated, size, stops, self.processes)
        try:
            self.lm.sources[0].check_fits(rollouts_from(rows, episodes))
        except InputError as error:
            raise CollectError(f"What rollout_func returned does not fit the model. {error}") from None
        return episodes

    def with_reference(self, rollouts: list[Rollout]) -> list[Rollout]:
        """Add the reference's log-probs where `beta` needs them and they are missing."""
        if not (self.args.beta and (lacking := [it for it in rollouts if it.sequences and it.ref_log_probs is None])):
            return rollouts
        if self.reference is None:
            raise InputError("beta needs a reference, but was 0 when the trainer was built, so there is none.")
        self.follow_ref_model()
        self.reference.follow(self.current_scorer())
        with self.reference.model.present():
            found = self.rated_by(self.reference.model.scorer(), lacking)
        return [replace(it, ref_log_probs=found[it].log_probs) if it in found else it for it in rollouts]

    def rated_by(self, scorer: Scorer, rollouts: Sequence[Rollout]) -> dict[Rollout, Rated]:
        args, device = self.args, self.precision.device
        splitter = RolloutSplitter(scorer.planner, device, args.max_tokens_per_micro_batch, room=self._room)
        return rated(rollouts, scorer, args.temperature, splitter, args.per_device_train_batch_size, self.processes)

    def _with_log_probs(self, rollouts: list[Rollout], wanted: Sequence[Rollout]) -> list[Rollout]:
        """Give the `wanted` rollouts the policy's present log-probs, where the sampler has not."""
        found = self.rated_by(self.current_scorer(), [it for it in wanted if it.log_probs is None])
        return [replace(it, **found[it]._asdict()) if it in found else it for it in rollouts]
