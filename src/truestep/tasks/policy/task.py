"""What GRPO and RLOO share: sampling groups, rewarding them, and dealing them to steps."""

import logging
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray

from truestep.checkpoint.finding import Checkpoint
from truestep.config.base import changed_names
from truestep.config.policy import OF_THE_CORRECTION
from truestep.data.examples import Example
from truestep.data.sampling import RepeatedOrder, Sampler, StepOrder
from truestep.data.sets import ExampleSet, Use
from truestep.distributed.agreement import digest
from truestep.engine.schedule import Schedule
from truestep.errors import CollectError, InputError, refuse_unsupported
from truestep.models.modes import in_mode
from truestep.objective import Objective, Sums
from truestep.randomness import seeded
from truestep.rollout.records import Groups
from truestep.rollout.sampler import PolicySampler
from truestep.scoring.reference.scores import ReferenceSettings
from truestep.scoring.scorer import Scorer
from truestep.tasks.base import Context, Options
from truestep.tasks.collated.task import Predicted
from truestep.tasks.policy import figures
from truestep.tasks.policy.advantages import Advantages, Values, weighted_sum
from truestep.tasks.policy.budgeting import BudgetingWithCompletions
from truestep.tasks.policy.episodes import Episode, RolloutFunc, rolled_out
from truestep.tasks.policy.objective import Args
from truestep.tasks.policy.rewards import Rewards
from truestep.tasks.policy.rollouts import GenerationBatch, Rollout
from truestep.tasks.policy.scoring import Rated, rated
from truestep.tasks.policy.signs import Signs
from truestep.tasks.policy.splitter import RolloutSplitter
from truestep.tasks.sequences.prompts import tokenised_prompts
from truestep.tasks.sequences.referenced import ReferencedTask
from truestep.tasks.sequences.task import NO_REFERENCE

log = logging.getLogger(__name__)

_OF_THE_SAMPLER = ("top_p", "top_k", "min_p", "repetition_penalty", "generation_kwargs", "chat_template_kwargs")
_IN_EVALUATION = 2**32 - 1
"""Takes the step's place in the key of a draw, so that every evaluation has the same random numbers."""


class PolicyTask(ReferencedTask[Any], Generic[Args]):
    """A subclass gives the advantages and the objective."""

    budgeting_class, example_noun = BudgetingWithCompletions, "completion"
    args: Args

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
        self.rollout_func, self._sampler = rollout_func, PolicySampler(self.processes)
        self._batch: GenerationBatch | None = None
        self._signs = Signs()

    @abstractmethod
    def advantages(self, rewards: Values, rollouts: list[Rollout]) -> tuple[Advantages, dict[str, float]]:
        """Turn rewards, as [group, completion, function], into advantages. Also gives any further metrics."""

    @abstractmethod
    def needs_pass(self, rollout: Rollout) -> bool:
        """Tell whether a rollout with trained tokens and no advantage has a gradient all the same."""

    def for_a_step(
        self, rollouts: list[Rollout], whole: Sequence[Rollout], sums: Sums, training: bool
    ) -> list[Rollout]:
        """Add what depends on the whole step, or on the `whole` generation batch. Metrics go into `sums`."""
        return rollouts

    @property
    def reward_weights(self) -> NDArray[np.float64]:
        return np.array(self.args.reward_weights or [1.0] * len(self.rewards.names))

    def examples(self, dataset: object, name: str, use: Use) -> ExampleSet:
        examples = tokenised_prompts(self.lm.tokenising, self.args, dataset, name, "eval" if use == "predict" else use)
        self.rewards.expect(examples, name, may_gain_columns=self.rollout_func is not None)
        return examples

    def sampler(self, examples: ExampleSet) -> Sampler:
        args, count = self.args, examples.count
        prompts, steps = args._generation_size // args.num_generations, args._steps_a_generation
        if count is not None and count < prompts:
            raise InputError(
                f"A generation batch of {args._generation_size} completions takes {prompts} prompts, but "
                f"train_dataset has {count}. Lower the batch size, or raise num_generations."
            )
        if left := (count or 0) % prompts:
            self.say_once(
                f"A generation batch takes {prompts:,} prompts, so each epoch leaves out {left:,} of {count:,}."
            )
        shuffled = args.train_sampling_strategy == "random"
        return RepeatedOrder(count, prompts, args._order_seed, shuffled, drop_last=True, repeats=steps)

    def reference_settings(self) -> ReferenceSettings | None:
        args = self.args
        sync_steps = args.ref_model_sync_steps if args.sync_ref_model else None
        settings = ReferenceSettings(self.example_noun, False, None, None, sync_steps, args.ref_model_mixup_alpha)
        return settings if args.beta or self.reference else None

    def set_up(self) -> None:
        super().set_up()
        self.rewards.set_up(self.place)

    def begin_run(self) -> tuple[Objective, dict[str, Any]]:
        objective, findings = super().begin_run()
        unread = _OF_THE_SAMPLER if self.rollout_func else OF_THE_CORRECTION
        if given := [name for name in changed_names(self.args) if name in unread]:
            reason = (
                "has no effect unless your rollout_func reads it"
                if self.rollout_func
                else "has no effect without a rollout_func"
            )
            self.say_once(f"{', '.join(given)} {reason}.")
        return objective, findings | {"reward_funcs": self.rewards.names}

    def identity(self, checkpoint: Checkpoint | None) -> dict[str, dict[str, Any]]:
        args = self.args
        batch = {name: getattr(args, name) for name in ("num_generations", "num_iterations")}
        return super().identity(checkpoint) | {"batch": batch | {"generation_batch_size": args._generation_size}}

    def before_steps(self, schedule: Schedule, checkpoint: Checkpoint | None) -> None:
        super().before_steps(schedule, checkpoint)
        self._batch, self._signs = None, Signs()

    def collect(self, examples: list[Any], *, training: bool) -> list[Any]:
        args, step = self.args, self._step
        if not training:
            rollouts, sums = self._generated(
                examples, args.num_generations_eval or args.num_generations, training=False
            )
            return self._finished(rollouts, rollouts, sums, training=False)
        made_of, sums = (
            digest([[it.sequences[0].ids for it in examples], args.num_generations, args._step_size]),
            Sums({}),
        )
        if not ((batch := self._batch) and batch.serves(step) and batch.made_of == made_of):
            rollouts, sums = self._generated(examples, args.num_generations, training=True)
            batch = self._batch = GenerationBatch(rollouts, step, args._steps_a_generation, made_of)
        part = [replace(it, is_fresh=step == batch.first_step) for it in batch.part(step, args._step_size)]
        return self._finished(part, batch.rollouts, sums, training=True)

    def trial_step(self) -> list[Any]:
        """Sample a step, with advantages that are made up: real ones may all be 0, which would compare nothing."""
        size = self.args.num_generations
        rows = self.train_set.sample(-(-self.args._step_size // size))
        rollouts = _rollouts(rows, self._episodes(rows, size, _IN_EVALUATION), masks_truncated=False)
        rollouts = [replace(it, advantage=1.0 + at % 3) for at, it in enumerate(self._with_reference(rollouts))]
        return self._finished(rollouts, rollouts, Sums({}), training=False)

    def state_dict(self) -> dict[str, Any]:
        batch = self._batch
        return {"generation_batch": batch.state_dict()} if batch and batch.serves(self._step) else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        stored = state.get("generation_batch")
        self._batch = GenerationBatch.from_state_dict(stored) if stored else None

    def evaluate(self, examples: ExampleSet, ignore_keys: Sequence[str] | None, generation: Options) -> dict[str, Any]:
        """Take the eval set as one generation batch, so that no metric depends on a batch size."""
        refuse_unsupported("evaluation samples as training does, by the trainer's settings", **generation)
        args, objective = self.args, self.objective()
        loader = self.loader(examples, StepOrder(examples.count, 2**62, 0, False), objective, training=False)
        count = examples.count and examples.count * (args.num_generations_eval or args.num_generations)
        with in_mode(self.model, training=False):
            return self.evaluate_parts(loader.epoch(0), count, objective, lambda *_: None)

    def predict(self, examples: ExampleSet, ignore_keys: Sequence[str] | None, generation: Options) -> Predicted:
        """Evaluate. As in TRL, there are no predictions."""
        return self.evaluate(examples, ignore_keys, generation), {"predictions": None, "label_ids": None}

    def rated_by(self, scorer: Scorer, rollouts: Sequence[Rollout]) -> dict[Rollout, Rated]:
        args, device = self.args, self.precision.device
        splitter = RolloutSplitter(scorer.planner, device, args.max_tokens_per_micro_batch, room=self._room)
        return rated(rollouts, scorer, args.temperature, splitter, args.per_device_train_batch_size, self.processes)

    def with_log_probs(self, rollouts: list[Rollout], wanted: Sequence[Rollout]) -> list[Rollout]:
        """Give the `wanted` rollouts the policy's present log-probs, where the sampler has not."""
        found = self.rated_by(self.current_scorer(), [it for it in wanted if it.log_probs is None])
        return [replace(it, **found[it]._asdict()) if it in found else it for it in rollouts]

    @property
    def _step(self) -> int:
        return self.context.callbacks.state.global_step

    def _generated(self, rows: list[Example], size: int, *, training: bool) -> tuple[list[Rollout], Sums]:
        """Sample a group for each row, and give each completion its advantage."""
        args, step, names = self.args, self._step, self.rewards.names
        episodes = self._episodes(rows, size, step if training else _IN_EVALUATION)
        attempts = [it.attempt(rows[at // size]) for at, it in enumerate(episodes)]
        is_truncated = [it.is_truncated for it in episodes]
        judged = self.rewards.score(attempts, size)
        rollouts = self._with_reference(_rollouts(rows, episodes, masks_truncated=args.mask_truncated_completions))
        advantages, more = self.advantages(judged.rewards.reshape(len(rows), size, -1), rollouts)
        values, totals = advantages.values.flatten(), weighted_sum(judged.rewards, self.reward_weights)
        rollouts = [replace(it, advantage=value) for it, value in zip(rollouts, values.tolist(), strict=True)]

        self.context.show_groups(
            Groups(step + training, training, size, attempts, judged, names, totals, values, is_truncated)
        )
        self._signs.check_rewards(totals.reshape(-1, size), is_truncated, step + 1 if training else None, args)
        if training:
            trained = [it for it in rollouts if self._has_gradient(it)]
            if self._signs.wants_log_probs(trained, args):
                self._signs.check_log_probs(self.rated_by(self.current_scorer(), trained[:size]))
            rollouts = self.with_log_probs(rollouts, trained if args._steps_a_generation > 1 else [])
        more |= figures.of_rewards(names, judged.rewards, totals) | {"frac_reward_zero_std": advantages.flat_share}
        sums = figures.of_lengths([it.length for it in episodes], is_truncated)
        return rollouts, figures.with_means(sums, judged.metrics | more)

    def _episodes(self, rows: list[Example], size: int, step: int) -> list[Episode]:
        args, tokenizer, repeated = self.args, self.lm.tokenizer, [row for row in rows for _ in range(size)]
        if self.rollout_func is None:
            keys = [(args.seed, step, *divmod(at, size)) for at in range(len(repeated))]
            prompts = [row.sequences[0].ids for row in repeated]
            completions = self._sampler.sample(self.current_scorer(), prompts, keys, args, tokenizer)
            if step != _IN_EVALUATION and self._batch is None:
                self.context.record({"sampling": self._sampler.findings})
            return list(map(Episode.sampled, prompts, completions))
        stops = {*np.ravel(self.model.generation_config.eos_token_id).tolist(), tokenizer.pad_token_id}
        with seeded(args.seed, step, self.processes.rank):  # or else all ranks would draw the same numbers
            episodes = rolled_out(self.rollout_func, self.context.trainer, repeated, size, stops, self.processes)
        try:
            self.lm.sources[0].check_fits(_rollouts(rows, episodes, masks_truncated=False))
        except InputError as error:
            raise CollectError(f"What rollout_func returned does not fit the model. {error}") from None
        return episodes

    def _with_reference(self, rollouts: list[Rollout]) -> list[Rollout]:
        if not self.args.beta:
            return rollouts
        if self.reference is None:
            raise InputError(NO_REFERENCE.replace("This loss_type", "A beta above 0"))
        self.follow_ref_model()
        self.reference.follow(self.current_scorer())
        with self.reference.model.present():
            found = self.rated_by(self.reference.model.scorer(), rollouts)
        return [replace(it, ref_log_probs=found[it].log_probs) if it in found else it for it in rollouts]

    def _finished(
        self, rollouts: list[Rollout], whole: Sequence[Rollout], sums: Sums, *, training: bool
    ) -> list[Rollout]:
        rollouts = self.for_a_step(rollouts, whole, sums, training)
        rollouts = [replace(it, needs_pass=self._has_gradient(it)) for it in rollouts]
        stands_in = training and not any(it.needs_pass for it in rollouts)
        return [replace(rollouts[0], figures=sums, stands_in=stands_in), *rollouts[1:]]

    def _has_gradient(self, rollout: Rollout) -> bool:
        return bool(rollout.sequences and (rollout.advantage or self.router_loss or self.needs_pass(rollout)))


def _rollouts(rows: Sequence[Example], episodes: Sequence[Episode], *, masks_truncated: bool) -> list[Rollout]:
    size = len(episodes) // len(rows)
    return [
        it.rollout(rows[at // size].origin, at // size, is_trained=not (masks_truncated and it.is_truncated))
        for at, it in enumerate(episodes)
    ]
