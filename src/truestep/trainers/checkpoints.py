"""A run's checkpoints: resuming from one, having the trainer write them, and going back to the best."""

import logging
import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from truestep.checkpoint.finding import Checkpoint, run_of
from truestep.checkpoint.manifest import Damaged, verified
from truestep.checkpoint.sending import on_every_host
from truestep.compat.overrides import overridden
from truestep.compat.training import Training
from truestep.distributed.base import Processes
from truestep.engine.loop import Loop
from truestep.engine.schedule import Schedule
from truestep.engine.snapshot import Snapshot
from truestep.engine.trained_weights import TrainedWeights
from truestep.trainers import resuming

if TYPE_CHECKING:
    from truestep.config.training import RunArguments
    from truestep.tasks.base import Task
    from truestep.trainers.base import BaseTrainer

log = logging.getLogger(__name__)


class Checkpoints:
    """The part of `Run` that deals with checkpoints. It calls the trainer's methods, which a script may override."""

    trainer: "BaseTrainer"
    task: "Task[RunArguments]"
    args: "RunArguments"
    processes: Processes
    schedule: Schedule
    optimizer: torch.optim.Optimizer
    lr_scheduler: torch.optim.lr_scheduler.LRScheduler
    is_from_settings: bool
    identity: resuming.Identity
    trained: TrainedWeights
    id: str

    def _snapshot(self, checkpoint: Checkpoint) -> Snapshot:
        """Refuse a checkpoint that does not fit, before any weight is changed; or else take over its progress."""
        snapshot, state = Snapshot(checkpoint.path), self.trainer.state
        if not overridden(self.trainer, "_load_optimizer_and_scheduler"):  # which may start with another optimizer
            snapshot.check(self.trainer.model, self.optimizer, self.lr_scheduler)
        now = self.identity.as_for(checkpoint)
        snapshot.position = position = resuming.position_in(checkpoint, snapshot.position, now, self.args)
        snapshot.restore_state(state)
        if position.has_changed:  # and so the epochs no longer add up to the steps
            left = state.max_steps - state.global_step + position.steps_in_epoch
            state.num_train_epochs = position.epoch + math.ceil(left / (self.schedule.sampler.steps_per_epoch or 1))
        return snapshot

    def _restore_weights(self, snapshot: Snapshot) -> None:
        self._take_over_the_best()
        self.trainer._note_frozen_weights()
        snapshot.restore_trained(self.trainer.model, self.optimizer, self.trained)
        self.trainer._resume_weights(snapshot)

    def _take_over_the_best(self) -> None:
        """Copy the best checkpoint into `output_dir`, if the run is resumed from another folder."""
        state, output = self.trainer.state, self.trainer._output
        if state.best_model_checkpoint:
            best = output.resumed_from / Path(state.best_model_checkpoint).name
            if is_here := output.saves and run_of(best) == self.id:
                output.saver.copy_in(best)
            is_kept = any(self.processes.gather("the best checkpoint", is_here))
            state.best_model_checkpoint = str(output.folder / best.name if is_kept else best)

    def _attach(self, loop: Loop) -> None:
        """Take the loop whose state goes into checkpoints."""
        facts = partial(_facts, self.trainer, self.id, self.identity)
        self.trainer._begin_checkpoints(Training(self.trainer, self.task, loop, facts, self.is_from_settings))

    def _restore_loop(self, snapshot: Snapshot, loop: Loop, **_: object) -> None:
        self.trainer._load_optimizer_and_scheduler(str(snapshot.folder))
        self.trainer._load_scaler(str(snapshot.folder))
        snapshot.restore_loop(loop)

    def _restore_random_state(self, snapshot: Snapshot) -> None:
        self.trainer._load_rng_state(str(snapshot.folder))
        self.trainer._resumed_snapshot = None

    def _write_checkpoint(self, loop: Loop) -> None:
        self.trainer._write_checkpoint()

    def _load_the_best(self) -> None:
        trainer, state, processes = self.trainer, self.trainer.state, self.processes
        best = state.best_model_checkpoint
        found = processes.gather("a check of the best model", _checked(best, self.id) if processes.saves else None)
        if usable := [(rank, it) for rank, it in enumerate(found) if isinstance(it, Checkpoint)]:
            (source, checkpoint), own = usable[0], Path(str(best))
            with on_every_host(checkpoint, source, own, self.args._folder, processes, only_model=True) as path:
                state.best_model_checkpoint = best if path == own else str(path)
                try:
                    trainer._load_best_model()
                finally:
                    state.best_model_checkpoint = best
        elif (
            best
            and overridden(trainer, "_load_best_model")
            and processes.from_main("the best", lambda: not run_of(Path(best)))
        ):
            trainer._load_best_model()  # from a place and in a form that are the script's own
        else:
            log.warning(f"load_best_model_at_end: {found[0]}, so the last weights are kept.")
            return
        trainer._answered_at, trainer._restored_step = None, state.best_global_step
        trainer._output.files.add_to_record({"kept_step": state.best_global_step})
        log.info(f"Loaded the best model, {best} ({self.args.metric_for_best_model} {state.best_metric:.4g}).")

    def _send_the_model(self) -> None:
        self.trainer._send_model_to_trackers()
        self.trainer._publisher.finish()


def _facts(trainer: "BaseTrainer", run_id: str, identity: resuming.Identity) -> dict[str, Any]:
    own = {"step": trainer.state.global_step, "run_id": run_id, "trackers": trainer._session.run_ids}
    return own | identity.facts()


def _checked(best: str | None, run_id: str) -> Checkpoint | str:
    """Return the best checkpoint, or else why it cannot be used."""
    if best is None:
        return "no evaluation gave a best model"
    try:
        manifest = verified(Path(best))
    except Damaged as fault:
        return f"{best} cannot be used ({fault})"
    return Checkpoint(Path(best), manifest) if manifest["run_id"] == run_id else f"{best} is another run's"
