"""One call of `train`: what comes before the loop, its checkpoints, and what comes after it."""

import logging
import math
import secrets
import tempfile
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import set_seed

from truestep.checkpoint.finding import Checkpoint, run_of
from truestep.checkpoint.manifest import Damaged, verified
from truestep.checkpoint.saving import STAGING
from truestep.checkpoint.weights import go_back_to
from truestep.distributed.base import Processes
from truestep.engine.loader import Work
from truestep.engine.loop import Loop, Position
from truestep.engine.memory import Memory, MemoryPlan
from truestep.engine.optimizers import build_optimizer, build_schedule, notes_on_own_optimizer
from truestep.engine.schedule import Schedule
from truestep.engine.snapshot import Snapshot, write_trainer_state, write_training_state
from truestep.engine.step import Stepper
from truestep.engine.trained_weights import TrainedWeights
from truestep.errors import InputError, first_few
from truestep.models.changes import being_trained
from truestep.models.frozen import rounded_weights, widen
from truestep.models.generation import take_first_tokens
from truestep.models.modes import checkpointing_activations, in_mode
from truestep.models.noise import noisy_embeddings
from truestep.parallel.placing import attach_optimizer, between_steps, parallel_for
from truestep.parallel.tensors import local
from truestep.randomness import draw_apart
from truestep.tracking.progress import TrainingProgress
from truestep.tracking.trackers.wandb import logged_models
from truestep.trainers import checks, resuming
from truestep.versions import is_checkpointing

if TYPE_CHECKING:
    from truestep.trainers.base import BaseTrainer

log = logging.getLogger(__name__)


class Run:
    """Holds what lasts for one run. It is the trainer's other half, and so uses its private parts."""

    def __init__(self, trainer: "BaseTrainer", schedule: Schedule, checkpoint: Checkpoint | None) -> None:
        """Choose the objective and the optimizer, and check the checkpoint. A refusal leaves the trainer as it was."""
        self.trainer, self.task, self.args, self.processes = trainer, trainer._task, trainer.args, trainer._processes
        self.schedule, self.checkpoint, self.device = schedule, checkpoint, trainer._context.precision.device
        state, before = trainer.state, [(it, dict(vars(it))) for it in (trainer, self.task)]
        trainer._begin_state(schedule.first_state())
        try:
            if checkpoint:
                take_first_tokens(trainer.model, checkpoint.manifest.get("model", {}).get("first_tokens", {}))
            with between_steps(trainer.model):
                widen(weight for weight in rounded_weights(trainer.model) if weight.requires_grad)
                self.objective, self.findings = self.task.begin_run()
            trainer.state.log_history.clear()  # of what a user's loss logged while it was measured
            self.optimizer, self.lr_scheduler, self.is_from_settings = self._optimizers()
            self.trained = TrainedWeights(trainer.model, self.optimizer, self.lr_scheduler, self._weight_decay)
            self.identity = resuming.Identity(self.args, trainer.model, self.task.identity(checkpoint))
            self.snapshot = self._snapshot(checkpoint) if checkpoint else None
        except InputError:
            trainer._callbacks.state = state
            for owner, attributes in before:  # such as the model that `model_init` had made
                vars(owner).update(attributes)
            raise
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
            with trainer._display.tidy():
                snapshot.restore_weights(trainer.model, self.optimizer, self.trained)
            self.task.load_state_dict(snapshot.task_state)
        loop = self._new_loop(self._plan_memory(), stack)
        set_seed(self.args.seed)
        draw_apart(self.device, self.args.seed + trainer.state.global_step, rank)
        trainer._session.send(lambda tracker: tracker.watch(trainer.model, trainer.state.logging_steps))
        if snapshot:
            snapshot.restore_loop(loop, is_from_settings=self.is_from_settings)
        trainer._callbacks.emit("on_train_begin")
        if snapshot:
            self.trained.freeze_as_restored()
            snapshot.restore_random_state(rank, self.device)
        return loop

    def finish(self, summary: dict[str, float]) -> None:
        trainer = self.trainer
        if self.args.load_best_model_at_end:
            self._load_the_best()
        trainer._answer_sample_prompts()
        trainer.log(summary)
        trainer._callbacks.emit("on_train_end")
        if self.processes.from_main("the trackers' wishes", lambda: self._sends_models):
            with trainer._display.tidy(), tempfile.TemporaryDirectory(prefix=STAGING, dir=self.args._folder) as folder:
                trainer._output.save_model(Path(folder), trainer.model, trainer._tokenizer_to_save)
                trainer._session.send(lambda tracker: tracker.saved(Path(folder), is_checkpoint=False), is_slow=True)
        trainer._publisher.finish()

    def _optimizers(self) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, bool]:
        """Build what the user has not given, and say whether the optimizer follows the settings alone."""
        trainer, model, kind = self.trainer, self.trainer.model, self.trainer._optimizer_class
        # What the last run built is spent.
        own_optimizer = None if trainer.optimizer in trainer._built_here else trainer.optimizer
        own_schedule = None if trainer.lr_scheduler in trainer._built_here else trainer.lr_scheduler
        for note in notes_on_own_optimizer(self.args, own_optimizer, kind, own_schedule):
            log.info(note)
        if own_optimizer:
            attach_optimizer(own_optimizer, model)
        checks.something_is_trained(model, own_optimizer)
        optimizer = own_optimizer or build_optimizer(model, self.args, kind)
        attach_optimizer(optimizer, model)
        schedule = own_schedule or build_schedule(optimizer, self.args, self.schedule.total_steps)
        trainer.optimizer, trainer.lr_scheduler = optimizer, schedule
        trainer._built_here = [it for it in (optimizer, schedule) if it not in (own_optimizer, own_schedule)]
        return optimizer, schedule, own_optimizer is None and kind is None

    @property
    def _weight_decay(self) -> float | None:
        """That of the optimizer, unless the user built it."""
        _, options = self.trainer._optimizer_class or (None, {})
        is_built_here = self.optimizer in self.trainer._built_here
        return options.get("weight_decay", self.args.weight_decay) if is_built_here else None

    def _snapshot(self, checkpoint: Checkpoint) -> Snapshot:
        """Refuse a checkpoint that does not fit, before any weight is changed; or else take over its progress."""
        snapshot, state = Snapshot(checkpoint.path), self.trainer.state
        snapshot.check(self.trainer.model, self.optimizer, self.lr_scheduler)
        now = self.identity.as_for(checkpoint)
        snapshot.position = position = resuming.position_in(checkpoint, snapshot.position, now, self.args)
        snapshot.restore_state(state)
        if (best := state.best_model_checkpoint) and run_of(Path(best)) == checkpoint.manifest["run_id"]:
            copy_in = partial(self.trainer._output.saver.copy_in, Path(best))
            state.best_model_checkpoint = str(self.processes.from_main("the best checkpoint", copy_in))
        if position.has_changed:  # and so the epochs no longer add up to the steps
            left = state.max_steps - state.global_step + position.steps_in_epoch
            state.num_train_epochs = position.epoch + math.ceil(left / (self.schedule.sampler.steps_per_epoch or 1))
        return snapshot

    def _announce(self) -> None:
        """Describe the run in `run.json`, to the trackers and on the console."""
        trainer, total, size = self.trainer, self.schedule.total_steps, self.processes.size
        record = trainer._record(run_id=self.id, total_steps=total, **self.findings)
        record["data"]["train"] |= self.identity.parts["data"]
        trainer._output.files.begin(record, trainer.state.log_history, trainer.state.global_step)
        trainer._session.send(lambda tracker: tracker.start(record))
        if self.processes.is_main and (earlier := trainer._output.saver.earlier_checkpoints()):
            log.warning(f"An earlier run's {first_few(earlier, ', ')} stay until this run saves at the same step.")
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
        parallel = parallel_for(model, self.optimizer, self.processes, self.device)
        if args._checkpoints_activations or (plan and plan.checkpointing):
            stack.enter_context(self._checkpointing())

        def start_checkpointing() -> bool:
            if can := getattr(model, "supports_gradient_checkpointing", False) and not is_checkpointing(model):
                stack.enter_context(self._checkpointing())
            return can

        def log_with_speed(row: dict[str, float]) -> None:
            trainer._output.files.note({"step": trainer.state.global_step} | progress.speed())
            trainer.log(row)

        scaler = torch.amp.GradScaler(self.device.type, enabled=task.precision.autocast_dtype == torch.float16)
        memory = Memory(self.objective.splitter, start_checkpointing, plan=plan)
        stepper = Stepper(
            *(model, self.objective, parallel, self.optimizer, scaler, trainer._callbacks, memory, self.device),
            trained=self.trained,
            max_grad_norm=args.max_grad_norm,
            skips_non_finite=args.skip_non_finite_steps,
        )
        progress = TrainingProgress(trainer._display, stack, self.schedule.total_steps, trainer.state.global_step)
        loader = task.loader(task.train_set, self.schedule.sampler, self.objective, training=True)
        loop = Loop(
            *(loader, self.schedule, stepper, self.lr_scheduler, trainer._callbacks, progress),
            position=self.snapshot.position if self.snapshot else Position(),
            log=log_with_speed,
            evaluate=trainer.evaluate,
            save=lambda: self._write_checkpoint(loop),
            before_step=lambda work: self._before_step(loop, work),
            after_step=lambda: task.after_step(trainer.state.global_step),
        )
        return loop

    def _before_step(self, loop: Loop, work: Work) -> Work:
        """Let the task check that its objective still holds, and switch to the one that it returns."""
        task, stepper = self.task, loop.stepper
        objective = task.check_step(stepper.objective, work, self.trainer.state.global_step + 1)
        if objective is stepper.objective:
            return work
        stepper.objective, stepper.memory.splitter = objective, objective.splitter
        loop.loader.splitter = task.loader(task.train_set, self.schedule.sampler, objective, training=True).splitter
        return work.cut_again()

    def _checkpointing(self) -> AbstractContextManager[None]:
        options = self.args.gradient_checkpointing_kwargs or self.args.activation_checkpointing_kwargs
        return checkpointing_activations(self.trainer.model, options)

    def _write_checkpoint(self, loop: Loop) -> None:
        trainer, args, state = self.trainer, self.args, self.trainer.state
        path = trainer._output.saver.checkpoint_at(step := state.global_step)
        if state.best_global_step == step:
            state.best_model_checkpoint = str(path)

        def write_rest(folder: Path, processes: Processes) -> None:
            if processes.is_main:
                write_trainer_state(loop, folder)
            if loop.is_told_to_stop or not args.save_only_model:
                write_training_state(loop, folder, processes, self.task.state_dict())
                self.task.add_to_checkpoint(folder)

        facts = {"step": step, "run_id": self.id, "trackers": trainer._session.run_ids} | self.identity.facts()
        with trainer._display.tidy():
            tokenizer, best = trainer._tokenizer_to_save, state.best_model_checkpoint
            trainer._output.save_checkpoint(facts, trainer.model, tokenizer, write_rest, args.save_total_limit, best)
        if self._sends_models:
            trainer._session.send(lambda tracker: tracker.saved(path, is_checkpoint=True), is_slow=True)
        trainer._publisher.upload_checkpoint(args, trainer._saved_in(path), step)

    def _load_the_best(self) -> None:
        trainer, state, best = self.trainer, self.trainer.state, self.trainer.state.best_model_checkpoint
        if fault := self.processes.from_main("a check of the best model", partial(_fault_of, best, self.id)):
            log.warning(f"load_best_model_at_end: {fault}, so the last weights are kept.")
            return
        with trainer._display.tidy():
            left = go_back_to(trainer.model, Path(str(best)), self.processes)
        if left:
            log.warning(
                f"load_best_model_at_end: {first_few(left, ', ', shown=2)} were changed after {best}, but by no "
                "optimizer, so they keep their last values."
            )
        trainer._answered_at, trainer._restored_step = None, state.best_global_step
        log.info(f"Loaded the best model, {best} ({self.args.metric_for_best_model} {state.best_metric:.4g}).")

    @property
    def _sends_models(self) -> bool:
        return "wandb" in self.trainer._session.run_ids and bool(logged_models())


def _fault_of(best: str | None, run_id: str) -> str | None:
    if best is None:
        return "no evaluation gave a best model"
    try:
        is_own = verified(Path(best))["run_id"] == run_id
    except Damaged as fault:
        return f"{best} cannot be used ({fault})"
    return None if is_own else f"{best} is another run's"
