"""One call of `train`: what comes before the loop, its checkpoints, and what comes after it."""

import logging
import secrets
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import TYPE_CHECKING

import torch
from transformers import set_seed

from truestep.checkpoint.finding import Checkpoint
from truestep.compat.adapted import AdaptedTask
from truestep.compat.flow import HookedLoop
from truestep.data.encoding.prompting import for_the_record
from truestep.engine.loader import Work
from truestep.engine.loop import Loop, Position
from truestep.engine.memory import Memory, MemoryPlan
from truestep.engine.schedule import Schedule
from truestep.engine.step import Stepper
from truestep.engine.trained_weights import TrainedWeights
from truestep.errors import InputError, first_few
from truestep.models.changes import being_trained
from truestep.models.frozen import rounded_weights, widen
from truestep.models.generation import take_first_tokens
from truestep.models.modes import checkpointing_activations, in_mode, overriding
from truestep.models.noise import noisy_embeddings
from truestep.parallel.placing import between_steps, parallel_for
from truestep.parallel.tensors import local
from truestep.randomness import draw_apart
from truestep.tracking.progress import TrainingProgress
from truestep.trainers import resuming
from truestep.trainers.checkpoints import Checkpoints
from truestep.trainers.optimizing import optimizers_for
from truestep.trainers.record import seen_prompts
from truestep.versions import is_checkpointing

if TYPE_CHECKING:
    from truestep.trainers.base import BaseTrainer

log = logging.getLogger(__name__)


class Run(Checkpoints):
    """Holds what lasts for one run. It is the trainer's other half, and so uses its private parts."""

    task: AdaptedTask  # type: ignore[assignment]

    def __init__(
        self, trainer: "BaseTrainer", task: AdaptedTask, schedule: Schedule, checkpoint: Checkpoint | None
    ) -> None:
        """Choose the objective and the optimizer, and check the checkpoint. A refusal leaves the trainer as it was."""
        self.trainer, self.task, self.args, self.processes = trainer, task, trainer.args, trainer._processes
        self.schedule, self.checkpoint, self.device = schedule, checkpoint, trainer._context.precision.device
        state, before = trainer.state, [(it, dict(vars(it))) for it in (trainer, trainer._task)]
        trainer._begin_state(schedule.first_state())
        try:
            if checkpoint:
                take_first_tokens(trainer.model, checkpoint.manifest.get("model", {}).get("first_tokens", {}))
            with between_steps(trainer.model):
                widen(weight for weight in rounded_weights(trainer.model) if weight.requires_grad)
                self.objective, self.findings = self.task.begin_run()
            trainer.state.log_history.clear()  # of what a user's loss logged while it was measured
            self.optimizer, self.lr_scheduler, self.is_from_settings, decay = optimizers_for(trainer, schedule)
            self.trained = TrainedWeights(trainer.model, self.optimizer, self.lr_scheduler, decay)
            self.identity = resuming.Identity(self.args, trainer.model, self.task.identity(checkpoint))
            self.snapshot = self._snapshot(checkpoint) if checkpoint else None
        except InputError:
            trainer._callbacks.state = state
            for owner, attributes in before:  # such as the model that `model_init` had made
                vars(owner).update(attributes)
            raise
        self._operations_per_token = float(trainer._operations_per_token())
        new_id = self.processes.from_main("the run's id", partial(secrets.token_hex, 8))
        self.id: str = checkpoint.manifest["run_id"] if checkpoint else new_id

    def build_loop(self, stack: ExitStack) -> Loop:
        """Restore any checkpoint, and wire the loop's parts together. `stack` puts the model back as it was."""
        trainer, snapshot, rank = self.trainer, self.snapshot, self.processes.rank
        self._announce()
        trainer._context.record = trainer._output.files.add_to_record
        with between_steps(trainer.model):
            self.task.before_steps(self.schedule, self.checkpoint)
            changed = self.identity.changed_at_start if self.args.load_best_model_at_end else None
            stack.enter_context(being_trained(trainer.model, local, changed))
        if snapshot:
            self._restore_weights(snapshot)
            self.task.load_state_dict(snapshot.task_state)
        loop = self._new_loop(self._plan_memory(), stack)
        self._attach(loop)
        set_seed(self.args.seed)
        draw_apart(self.device, self.args.seed + trainer.state.global_step, rank)
        trainer._session.send(lambda tracker: tracker.watch(trainer.model, trainer.state.logging_steps))
        if snapshot:
            self._restore_loop(snapshot, loop, is_from_settings=self.is_from_settings)
        trainer._callbacks.emit("on_train_begin")
        if snapshot:
            self.trained.freeze_as_restored()
            self._restore_random_state(snapshot)
        return loop

    def finish(self, summary: dict[str, float]) -> None:
        trainer = self.trainer
        if self.args.load_best_model_at_end:
            self._load_the_best()
        trainer._answer_sample_prompts()
        summary["total_flos"] = trainer.state.total_flos = (
            self._operations_per_token * trainer.state.num_input_tokens_seen
        )
        trainer.log(summary)
        trainer._callbacks.emit("on_train_end")
        self._send_the_model()

    def _announce(self) -> None:
        """Describe the run in `run.json`, to the trackers and on the console."""
        trainer, total, size = self.trainer, self.schedule.total_steps, self.processes.size
        record = trainer._record(run_id=self.id, total_steps=total, **self.findings)
        record["data"]["train"] = record["data"].get("train", {}) | self.identity.parts["data"]
        # Only the file has the prompts' own text, which no tracker is to be sent.
        statistics = getattr(trainer._context.train_set, "statistics", None)
        own = {"prompting": for_the_record(statistics.prompting)} if statistics else {}
        trainer._output.files.begin(record | own, trainer.state.log_history, trainer.state.global_step)
        if self.processes.is_main and (seen := seen_prompts(trainer._context)):
            seen.write(self.args._folder, self.id)
        trainer._session.send(lambda tracker: tracker.start(record))
        if self.processes.is_main and (earlier := trainer._output.saver.earlier_checkpoints()):
            log.warning(f"An earlier run's {first_few(earlier, ', ')} will stay until this run saves at the same step.")
        spread = f", over {size} processes ({'FSDP2' if self.args._shards else 'DDP'})" if size > 1 else ""
        log.info(f"Steps: {total:,}; examples in a step: {self.args._step_size:,}{spread}.")
        if self.checkpoint:
            log.info(f"Resuming from {self.checkpoint.path}.")

    def _plan_memory(self) -> MemoryPlan | None:
        stored = None
        # Only on a CPU is a resumed run equal bit for bit, and a GPU may be another one by now.
        if self.snapshot and self.device.type == "cpu":
            stored = self.snapshot.memory_plan(self.args, self.processes, self.objective.splitter.size_unit)
        if plan := self.task.plan_memory(stored, self._checkpointing):
            self.trainer._output.files.add_to_record({"memory": plan._asdict()})
        return plan

    def _new_loop(self, plan: MemoryPlan | None, stack: ExitStack) -> Loop:
        trainer, task, args, model = self.trainer, self.task, self.args, self.trainer.model
        stack.enter_context(in_mode(model, training=True))
        stack.enter_context(trainer._output.files.training())
        if args.neftune_noise_alpha:
            stack.enter_context(noisy_embeddings(model, args.neftune_noise_alpha))
        scaler = torch.amp.GradScaler(self.device.type, enabled=task.precision.autocast_dtype == torch.float16)
        parallel = task.parallel(parallel_for(model, self.optimizer, self.processes, self.device))
        stack.enter_context(overriding([(trainer.accelerator, "_scale", scaler.scale)]))
        if args._checkpoints_activations or (plan and plan.checkpointing):
            stack.enter_context(self._checkpointing())

        def start_checkpointing() -> bool:
            if can := getattr(model, "supports_gradient_checkpointing", False) and not is_checkpointing(model):
                stack.enter_context(self._checkpointing())
            return can

        def log_with_speed(row: dict[str, float]) -> None:
            trainer._output.files.note({"step": trainer.state.global_step} | progress.speed())
            trainer.log(row)

        memory = Memory(self.objective.splitter, start_checkpointing, plan=plan)
        stepper = Stepper(
            *(model, self.objective, parallel, self.optimizer, scaler, trainer._callbacks, memory, self.device),
            trained=self.trained,
            max_grad_norm=args.max_grad_norm,
            skips_non_finite=args.skip_non_finite_steps,
            learning_rate=lambda: float(trainer._get_learning_rate()),
        )
        progress = TrainingProgress(trainer._display, stack, self.schedule.total_steps, trainer.state.global_step)
        loader = task.train_loader(self.schedule.sampler, self.objective)
        loop = HookedLoop(
            *(loader, self.schedule, stepper, self.lr_scheduler, trainer._callbacks, progress),
            position=self.snapshot.position if self.snapshot else Position(),
            log=log_with_speed,
            evaluate=trainer._evaluate_between_steps,
            save=lambda: self._write_checkpoint(loop),
            before_step=lambda work: self._before_step(loop, work),
            after_step=self._after_step,
        )
        loop.trainer, trainer._hooked_loop = trainer, loop
        return loop

    def _after_step(self) -> None:
        state, every = self.trainer.state, self.args.torch_empty_cache_steps
        state.total_flos = self._operations_per_token * state.num_input_tokens_seen
        self.task.after_step(state.global_step)
        if every and state.global_step % every == 0:
            self.trainer.accelerator.free_memory()

    def _before_step(self, loop: Loop, work: Work) -> Work:
        """Let the task check that its objective still holds, and switch to the one that it returns."""
        task, stepper = self.task, loop.stepper
        objective = task.check_step(stepper.objective, work, self.trainer.state.global_step + 1)
        if objective is stepper.objective:
            return work
        stepper.objective, stepper.memory.splitter = objective, objective.splitter
        loop.loader.splitter = task.train_loader(self.schedule.sampler, objective).splitter
        return work.cut_again()

    def _checkpointing(self) -> AbstractContextManager[None]:
        options = self.args.gradient_checkpointing_kwargs or self.args.activation_checkpointing_kwargs
        return checkpointing_activations(self.trainer.model, options)
