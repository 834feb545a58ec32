"""What GRPO and RLOO share: the order of the prompts, and dealing a generation batch to its steps."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from truestep.checkpoint.finding import Checkpoint
from truestep.config.base import changed_names
from truestep.config.policy import OF_THE_CORRECTION
from truestep.data.sampling import RepeatedOrder, Sampler, StepOrder
from truestep.data.sets import ExampleSet, Use
from truestep.engine.optimizers import at_training_point
from truestep.engine.schedule import Schedule
from truestep.errors import CollectError, InputError, refuse_unsupported
from truestep.models.modes import in_mode
from truestep.objective import Objective, Sums
from truestep.scoring.reference.scores import ReferenceSettings
from truestep.tasks.base import Options
from truestep.tasks.collated.task import Predicted
from truestep.tasks.policy.budgeting import BudgetingWithCompletions
from truestep.tasks.policy.episodes import rollouts_from
from truestep.tasks.policy.figures import with_means
from truestep.tasks.policy.generating import IN_EVALUATION, GeneratingTask
from truestep.tasks.policy.objective import Args
from truestep.tasks.policy.rollouts import GenerationBatch, Rollout
from truestep.tasks.policy.signs import Signs
from truestep.tasks.sequences.prompts import tokenised_prompts

log = logging.getLogger(__name__)

_OF_THE_SAMPLER = ("top_p", "top_k", "min_p", "repetition_penalty", "generation_kwargs", "chat_template_kwargs")


class PolicyTask(GeneratingTask[Args]):
    """A subclass gives the advantages and the objective."""

    budgeting_class = BudgetingWithCompletions
    _batch: GenerationBatch | None = None
    _first_sizes: dict[str, int]

    def for_a_step(self, rollouts: list[Rollout], whole: Sequence[Rollout], training: bool) -> list[Rollout]:
        """Add what depends on the whole step, or on the `whole` generation batch."""
        return rollouts

    def step_metrics(self) -> dict[str, float]:
        """Give any further metrics of the training step that `for_a_step` has just seen."""
        return {}

    def examples(self, dataset: object, name: str, use: Use) -> ExampleSet:
        examples = tokenised_prompts(self.lm.tokenising, self.args, dataset, name, "eval" if use == "predict" else use)
        self.rewards.expect(examples, name, may_gain_columns=self.rollout_func is not None)
        return examples

    def sampler(self, examples: ExampleSet) -> Sampler:
        args, count = self.args, examples.count
        prompts, steps = args._stride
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
        unread, lack = (
            (_OF_THE_SAMPLER, "unless your rollout_func reads it")
            if self.rollout_func
            else (OF_THE_CORRECTION, "without a rollout_func")
        )
        if given := [name for name in changed_names(self.args) if name in unread]:
            self.say_once(f"{', '.join(given)} has no effect {lack}.")
        if (self.args.metric_for_best_model or "").endswith("loss"):
            log.warning(
                f"metric_for_best_model is {self.args.metric_for_best_model!r}, but this loss is near 0 whether or not "
                "the model learns. Watch 'reward' in its place."
            )
        return objective, findings | {"reward_funcs": self.rewards.names}

    def identity(self, checkpoint: Checkpoint | None) -> dict[str, dict[str, Any]]:
        return super().identity(checkpoint) | {"batch": self._sizes}

    def before_steps(self, schedule: Schedule, checkpoint: Checkpoint | None) -> None:
        super().before_steps(schedule, checkpoint)
        self._batch, self._first_sizes, self.signs = None, self._sizes, Signs()

    def collect(self, examples: list[Any], *, training: bool) -> list[Any]:
        if training:  # from the weights whose gradient is taken, which a schedule-free optimizer keeps aside
            with at_training_point(self.context.trainer.optimizer):
                return self._next_step(examples)
        rollouts, sums = self.generated(examples, self.args._eval_group_size, training=False)
        return self._finished(rollouts, rollouts, sums, training=False)

    def trial_step(self) -> list[Any]:
        """Sample a step, with advantages that are made up: real ones may all be 0, which would compare nothing."""
        size = self.args.num_generations
        rows = self.train_set.sample(-(-self.args._step_size // size))
        rollouts = self.with_reference(rollouts_from(rows, self.episodes(rows, size, IN_EVALUATION)))
        rollouts = [replace(it, advantage=1.0 + at % 3) for at, it in enumerate(rollouts)]
        return self._finished(rollouts, rollouts, Sums({}), training=False)

    def state_dict(self) -> dict[str, Any]:
        batch = self._batch
        return {"generation_batch": batch.state_dict()} if batch and batch.serves(self.steps_taken) else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        stored = state.get("generation_batch")
        self._batch = GenerationBatch.from_state_dict(stored) if stored else None

    def evaluate(self, examples: ExampleSet, ignore_keys: Sequence[str] | None, generation: Options) -> dict[str, Any]:
        """Take the eval set as one generation batch, so that no metric depends on a batch size."""
        refuse_unsupported("evaluation samples as training does, by the trainer's settings", **generation)
        args, objective = self.args, self.objective()
        if args.beta:
            self.warn_if_compared_with_itself()
        loader = self.loader(examples, StepOrder(examples.count, 2**62, 0, False), objective, training=False)
        count = examples.count and examples.count * args._eval_group_size
        with in_mode(self.model, training=False):
            return self.evaluate_parts(loader.epoch(0), count, objective, lambda *_: None)

    def predict(self, examples: ExampleSet, ignore_keys: Sequence[str] | None, generation: Options) -> Predicted:
        """Evaluate. As in TRL, there are no predictions."""
        return self.evaluate(examples, ignore_keys, generation), {"predictions": None, "label_ids": None}

    def _next_step(self, examples: list[Any]) -> list[Rollout]:
        args, step, sums = self.args, self.steps_taken, Sums({})
        if changed := [name for name, size in self._sizes.items() if size != self._first_sizes[name]]:
            raise CollectError(f"{' and '.join(changed)} cannot be changed during a run.")
        if examples:  # which only the first step of a generation batch has
            rollouts, sums = self.generated(examples, args.num_generations, training=True)
            if self._batch is None and self.rollout_func is None:
                self.context.record({"sampling": self.policy_sampler.findings})
            self._batch = GenerationBatch(rollouts, step, args._steps_a_generation)
        batch = self._batch
        assert batch, "a checkpoint from within a generation batch has that batch"
        part = [replace(it, is_fresh=step == batch.first_step) for it in batch.part(step, args._step_size)]
        if self.has_kl_in_its_loss:  # beta may have been 0 when they were sampled
            part = self.with_reference(part)
        return self._finished(part, batch.rollouts, sums, training=True)

    @property
    def _sizes(self) -> dict[str, int]:
        """What decides the prompts of each step."""
        args = self.args
        batches = {"global_batch_size": args._step_size, "generation_batch_size": args._generation_size}
        return batches | {"num_generations": args.num_generations, "num_iterations": args.num_iterations}

    def _finished(self, part: list[Rollout], whole: Sequence[Rollout], sums: Sums, *, training: bool) -> list[Rollout]:
        part = [replace(it, needs_pass=self.has_gradient(it)) for it in self.for_a_step(part, whole, training)]
        stands_in = training and not any(it.needs_pass for it in part)
        sums = with_means(sums, self.step_metrics()) if training else sums
        return [replace(part[0], figures=sums, stands_in=stands_in), *part[1:]]
