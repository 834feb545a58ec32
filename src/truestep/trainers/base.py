"""Training: what every trainer does with its model, its examples and its objective."""

import logging
import math
import os
import secrets
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed
from transformers.trainer_utils import TrainOutput

from truestep.checkpoint.finding import Checkpoint, run_of
from truestep.checkpoint.manifest import Damaged, verified
from truestep.checkpoint.saving import STAGING
from truestep.checkpoint.weights import read_weights
from truestep.data.sets import ExampleSet
from truestep.distributed.agreement import require_shared_folder
from truestep.distributed.base import Processes
from truestep.distributed.joining import on_all_processes
from truestep.engine.loop import Loop
from truestep.engine.memory import Memory, MemoryPlan
from truestep.engine.optimizers import build_optimizer, build_schedule, notes_on_own_optimizer
from truestep.engine.position import Position
from truestep.engine.schedule import Schedule
from truestep.engine.snapshot import Snapshot, write_trainer_state, write_training_state
from truestep.engine.step import Stepper
from truestep.errors import InputError, first_few
from truestep.models.frozen import rounded_weights, widen
from truestep.models.generation import restore_cache
from truestep.models.modes import checkpointing_activations, in_mode
from truestep.models.noise import noisy_embeddings
from truestep.objective import Objective
from truestep.parallel.placing import attach_optimizer, parallel_for
from truestep.parallel.shards import reshard
from truestep.randomness import draw_apart
from truestep.tasks.dpo import DPOObjective
from truestep.tasks.sequences.budgeting import Budgeting
from truestep.tasks.sft import SFTObjective
from truestep.tracking.progress import TrainingProgress
from truestep.tracking.trackers.wandb import logged_models
from truestep.trainers import checks, resuming
from truestep.trainers.core import TrainerCore
from truestep.versions import is_checkpointing

log = logging.getLogger(__name__)


class BaseTrainer(TrainerCore):
    @abstractmethod
    def _training_objective(self) -> tuple[Objective, dict[str, Any]]:
        """The objective, and what was found out in choosing it, for `run.json`."""

    def _identity(self, checkpoint: Checkpoint | None) -> dict[str, Any]:
        """What decides the steps, and so must be the same when a run is resumed."""
        return resuming.identity(self.args, self._fingerprint(self._training_examples), self.model)

    def _fingerprint(self, examples: ExampleSet) -> dict[str, Any]:
        return resuming.fingerprint(examples)

    def _before_steps(self, timetable: Schedule, checkpoint: Checkpoint | None) -> None:
        """Work that a run needs done first, while the model still has its first weights."""

    def _after_step(self) -> None:
        """Called once the weights and `state.global_step` have moved on."""

    def _save_more(self, folder: Path) -> None:
        """All processes may add to a checkpoint."""

    @on_all_processes
    def train(self, resume_from_checkpoint: bool | str | os.PathLike[str] | None = None) -> TrainOutput:
        """Train from the model's present weights, or from a checkpoint. The model is left in the mode in which it came.

        `True` takes the newest whole checkpoint in `output_dir`, and starts afresh if there is none at all.
        """
        self._catch_up()
        args, timetable = self.args, self._timetable()
        wanted = args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        wanted = os.fspath(wanted) if isinstance(wanted, os.PathLike) else wanted or False
        checks.settings_are_shared(args, self._processes)
        self._publisher.finish()  # whose files would be cleared away as leftovers
        steps_before = self.state.global_step
        if steps_before or self._output.folder != self.args._folder:
            self._open_folder()  # a new run, to which the last one's files are another's
        self._output.saver.may_overwrite = args.overwrite_output_dir
        with ExitStack() as stack:
            checkpoint = stack.enter_context(self._output.taken(wanted))
            if wanted and steps_before and not checkpoint:
                raise InputError(
                    f"There is no checkpoint to resume, and this trainer's model has taken {steps_before} steps, so it "
                    "cannot start afresh either. Build a new trainer on the first model."
                )
            require_shared_folder(self._processes, self.args._folder)
            self._session.log_file.open_in(self.args._folder)
            self._publisher.prepare(args)
            restore_cache(self.model)
            self._session.open(checkpoint.manifest["trackers"] if checkpoint else None)
            stack.enter_context(self._session.failing_on_error())
            with ExitStack() as training:
                summary = self._ready_loop(timetable, checkpoint, training).run()
            self._end_with_the_best()
            self._answer_sample_prompts()
            self.log(summary)
            self._callbacks.emit("on_train_end")
            self._send_final_model()
            self._publisher.finish()
        return TrainOutput(self.state.global_step, summary["train_loss"], summary | {"epoch": self.state.epoch})

    def _ready_loop(self, timetable: Schedule, checkpoint: Checkpoint | None, stack: ExitStack) -> Loop:
        with self._new_state(timetable):
            reshard(self.model)
            widen(weight for weight in rounded_weights(self.model) if weight.requires_grad)
            objective, findings = self._training_objective()
            self.state.log_history.clear()  # of what a user's loss logged while it was measured
            is_built_from_settings = self._build_optimizer(timetable)
            identity = self._identity(checkpoint)
            snapshot = self._resumed(checkpoint, identity, timetable) if checkpoint else None
        self._begin_record(timetable, checkpoint, identity, findings)
        self._before_steps(timetable, checkpoint)
        reshard(self.model)
        if snapshot:
            with self._display.tidy():
                snapshot.restore_weights(self.model, self.optimizer)
        self._memory_plan = self._plan_memory(objective, snapshot)

        loop = self._loop(timetable, objective, snapshot.position if snapshot else Position(), identity, stack)
        device, rank = self._precision.device, self._processes.rank
        set_seed(self.args.seed)
        draw_apart(device, self.args.seed + self.state.global_step, rank)
        self._session.send(lambda tracker: tracker.watch(self.model, self.state.logging_steps))
        if snapshot:
            snapshot.restore_loop(loop, is_built_from_settings=is_built_from_settings)
        self._callbacks.emit("on_train_begin")
        if snapshot:
            snapshot.restore_random_state(rank, device)
        return loop

    def _plan_memory(self, objective: Objective, snapshot: Snapshot | None) -> MemoryPlan | None:
        """Fit micro-batches that are counted in tokens to the memory that is free now, with any reference put away."""
        if not isinstance(objective, SFTObjective | DPOObjective):
            return None
        args, processes, split = self.args, self._processes, objective.split
        # Only on a CPU is a resumed run equal bit for bit. A GPU may be another one, and chooses anew.
        is_on_cpu = self._precision.device.type == "cpu"
        if plan := snapshot.memory_plan(args, processes, split.size_unit) if snapshot and is_on_cpu else None:
            plan = plan._replace(checkpointing=plan.checkpointing and not args._refuses_checkpointing)
            checkpointing = ", with activation checkpointing" if plan.checkpointing else ""
            log.info(f"Memory: as in the checkpoint, micro-batches of at most {plan.room:,} tokens{checkpointing}.")
        else:
            examples = self._training_examples
            plan = Budgeting(
                objective.scorer, split, self.optimizer, examples, processes, args, self._checkpointing
            ).plan()
        self._output.files.add_to_record({"memory": plan._asdict()})
        return plan

    @contextmanager
    def _new_state(self, timetable: Schedule) -> Iterator[None]:
        """A run that is refused leaves the trainer as it was, with the model that `model_init` had made before."""
        state, attributes = self.state, dict(vars(self))
        self._begin_state(timetable.first_state())
        try:
            yield
        except InputError:
            self._callbacks.state = state
            vars(self).update(attributes)
            raise

    def _resumed(self, checkpoint: Checkpoint, identity: dict[str, Any], timetable: Schedule) -> Snapshot:
        """Refuses a checkpoint that does not fit, before anything is changed; and then takes over its progress."""
        snapshot, state = Snapshot(checkpoint.path), self.state
        snapshot.check(self.model, self.optimizer, self.lr_scheduler)
        snapshot.position = position = resuming.position_in(checkpoint, snapshot.position, identity, self.args)
        snapshot.restore_state(state)
        if (best := state.best_model_checkpoint) and run_of(Path(best)) == checkpoint.manifest["run_id"]:
            copy_in = partial(self._output.saver.copy_in, Path(best))
            state.best_model_checkpoint = str(self._processes.from_main("the best checkpoint", copy_in))
        if position.has_changed:  # and so the epochs no longer add up to the steps
            left = state.max_steps - state.global_step + position.steps_in_epoch
            state.num_train_epochs = position.epoch + math.ceil(left / (timetable.order.steps_per_epoch or 1))
        return snapshot

    def _begin_record(
        self, timetable: Schedule, checkpoint: Checkpoint | None, identity: dict[str, Any], findings: dict[str, Any]
    ) -> None:
        new_id = self._processes.from_main("the run's id", partial(secrets.token_hex, 8))
        self._run_id = checkpoint.manifest["run_id"] if checkpoint else new_id
        record = self._record(run_id=self._run_id, total_steps=timetable.total_steps, **findings)
        record["data"]["train"] |= identity["data"]
        self._output.files.begin(record, self.state.log_history, self.state.global_step)
        self._describe_to_trackers(record)
        self._announce(timetable, checkpoint)

    def _loop(
        self, timetable: Schedule, objective: Objective, position: Position, identity: dict[str, Any], stack: ExitStack
    ) -> Loop:
        """`stack` puts the model back as it was."""
        args, device, total = self.args, self._precision.device, timetable.total_steps
        stack.enter_context(in_mode(self.model, training=True))
        stack.enter_context(self._output.files.training())
        if args.neftune_noise_alpha:
            stack.enter_context(noisy_embeddings(self.model, args.neftune_noise_alpha))
        stepper = Stepper(
            self.model,
            objective,
            parallel_for(self.model, self.optimizer, self._processes, device),
            self.optimizer,
            torch.amp.GradScaler(device.type, enabled=self._precision.autocast_dtype == torch.float16),
            self._callbacks,
            Memory(objective.split, self._checkpointing_switch(stack), plan=self._memory_plan),
            device,
            args.max_grad_norm,
            args.skip_non_finite_steps,
        )
        advance_bar = stack.enter_context(self._display.bar("training", total))
        progress = TrainingProgress(advance_bar, total, self.state.global_step, in_lines=not self._display.has_bars)

        def log_with_speed(row: dict[str, float]) -> None:
            self._output.files.note({"step": self.state.global_step} | progress.speed())
            self.log(row)

        loop = Loop(
            self._feed(self._training_examples, timetable.order, objective, args.per_device_train_batch_size),
            timetable,
            stepper,
            self.lr_scheduler,
            self._callbacks,
            progress,
            position,
            log=log_with_speed,
            evaluate=self.evaluate,
            save=lambda: self._write_checkpoint(loop, identity),
            after_step=self._after_step,
        )
        return loop

    def _build_optimizer(self, timetable: Schedule) -> bool:
        """What the last run built is spent; what the user passed or assigned is theirs to manage, and gives False."""
        reshard(self.model)
        optimizer, schedule = (None if it in self._built_here else it for it in (self.optimizer, self.lr_scheduler))
        for note in notes_on_own_optimizer(self.args, optimizer, self._optimizer_class, schedule):
            log.info(note)
        if optimizer:
            attach_optimizer(optimizer, self.model)
        checks.something_is_trained(self.model, optimizer)
        self.optimizer = optimizer or build_optimizer(self.model, self.args, self._optimizer_class)
        attach_optimizer(self.optimizer, self.model)
        self.lr_scheduler = schedule or build_schedule(self.optimizer, self.args, timetable.total_steps)
        self._built_here = [it for it in (self.optimizer, self.lr_scheduler) if it not in (optimizer, schedule)]
        return optimizer is None and self._optimizer_class is None

    def _checkpointing_switch(self, stack: ExitStack) -> Callable[[], bool]:
        """Turns activation checkpointing on if it is asked for or needed, and gives a way to turn it on later."""
        model = self.model
        if self.args._checkpoints_activations or (self._memory_plan and self._memory_plan.checkpointing):
            stack.enter_context(self._checkpointing())

        def start() -> bool:
            if can := getattr(model, "supports_gradient_checkpointing", False) and not is_checkpointing(model):
                stack.enter_context(self._checkpointing())
            return can

        return start

    def _checkpointing(self) -> AbstractContextManager[None]:
        options = self.args.gradient_checkpointing_kwargs or self.args.activation_checkpointing_kwargs
        return checkpointing_activations(self.model, options)

    def _announce(self, timetable: Schedule, checkpoint: Checkpoint | None) -> None:
        args, size = self.args, self._processes.size
        if self._processes.is_main and (earlier := self._output.saver.earlier_checkpoints()):
            log.warning(f"An earlier run's {first_few(earlier, ', ')} stay until this run saves at the same step.")
        spread = f", over {size} processes ({'FSDP2' if args._shards else 'DDP'})" if size > 1 else ""
        log.info(f"Steps: {timetable.total_steps:,}; examples in a step: {timetable.order.step_size:,}{spread}.")
        if checkpoint:
            log.info(f"Resuming from {checkpoint.path}.")

    def _write_checkpoint(self, loop: Loop, identity: dict[str, Any]) -> None:
        args, state = self.args, self.state
        path = self._output.saver.checkpoint_at(state.global_step)
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(path)

        def write_rest(folder: Path, processes: Processes) -> None:
            if processes.is_main:
                write_trainer_state(loop, folder)
            if loop.is_told_to_stop or not args.save_only_model:
                write_training_state(loop, folder, processes)
                self._save_more(folder)

        facts = {
            "step": state.global_step,
            "run_id": self._run_id,
            "identity": identity,
            "trackers": self._session.run_ids,
        }
        with self._display.tidy():
            tokenizer, best = self._tokenizer_to_save, state.best_model_checkpoint
            self._output.save_checkpoint(facts, self.model, tokenizer, write_rest, args.save_total_limit, best)
        if self._sends_models:
            self._session.send(lambda tracker: tracker.saved(path, is_checkpoint=True), is_slow=True)
        self._publisher.upload_checkpoint(args, self._saved_in(path), state.global_step)

    def _end_with_the_best(self) -> None:
        args, best = self.args, self.state.best_model_checkpoint
        if not args.load_best_model_at_end:
            return
        if fault := self._processes.from_main("a check of the best model", partial(_fault_of, best, self._run_id)):
            log.warning(f"load_best_model_at_end: {fault}, so the last weights are kept.")
            return
        with self._display.tidy():
            read_weights(self.model, Path(best))
        self._answered_at, self._back_at = None, self.state.best_global_step
        log.info(f"Loaded the best model, {best} ({args.metric_for_best_model} {self.state.best_metric:.4g}).")

    @property
    def _sends_models(self) -> bool:
        return "wandb" in self._session.run_ids and bool(logged_models())

    def _send_final_model(self) -> None:
        if self._processes.from_main("the trackers' wishes", lambda: self._sends_models):
            with self._display.tidy(), tempfile.TemporaryDirectory(prefix=STAGING, dir=self.args._folder) as folder:
                self._output.save_model(Path(folder), self.model, self._tokenizer_to_save)
                self._session.send(lambda tracker: tracker.saved(Path(folder), is_checkpoint=False), is_slow=True)


def _fault_of(best: str | None, run_id: str) -> str | None:
    if best is None:
        return "no evaluation gave a best model"
    try:
        is_own = verified(Path(best))["run_id"] == run_id
    except Damaged as fault:
        return f"{best} cannot be used ({fault})"
    return None if is_own else f"{best} is another run's"
