"""The one loop: steps in order, with logging, evaluation and saving between them."""

import logging
import time
import warnings
from collections.abc import Callable, Generator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from transformers.optimization import GreedyLR

from truestep.data.streams import Bookmark
from truestep.engine.callbacks import Callbacks
from truestep.engine.loader import Ahead, Loader, Work
from truestep.engine.schedule import Schedule, note_if_best, watched_value
from truestep.engine.step import Stepper, StepResult
from truestep.engine.stopping import StopRequest
from truestep.engine.totals import Extremes, Means, add_to, averages, figures, widen
from truestep.errors import CollectError
from truestep.tracking.progress import TrainingProgress

log = logging.getLogger(__name__)


@dataclass
class Position:
    """A run's place in its data, and its running totals. The fields' names are part of the checkpoint format."""

    epoch: int = 0
    steps_in_epoch: int = 0
    is_in_epoch: bool = False
    """Whether the end of the epoch, with what is due then, is still to come."""
    owed: list[str] = field(default_factory=list)
    """Control flags that were set but not yet acted on."""
    has_changed: bool = False
    """Whether the run was ever resumed with other data or another batch."""
    examples_seen: int = 0
    skipped_steps: int = 0
    seconds: float = 0.0
    latest: dict[str, float] = field(default_factory=dict)
    since_log: Means = field(default_factory=dict)
    extremes_since_log: Extremes = field(default_factory=dict)
    whole_run: Means = field(default_factory=dict)

    def count(self, result: StepResult, examples: int) -> None:
        self.steps_in_epoch += 1
        self.examples_seen += examples
        self.skipped_steps += result.is_skipped
        self.latest = {"grad_norm": result.grad_norm, "learning_rate": result.learning_rate}
        if (loss := result.totals.loss) is not None:
            add_to(self.since_log, {"loss": [loss, 1]})
            add_to(self.whole_run, {"loss": [loss, 1]})
        add_to(self.since_log, result.totals.metrics)
        widen(self.extremes_since_log, result.totals.extremes)

    @property
    def unlogged(self) -> dict[str, float]:
        return figures(self.since_log, self.extremes_since_log)


@dataclass
class Loop:
    loader: Loader
    schedule: Schedule
    stepper: Stepper
    lr_scheduler: LRScheduler
    callbacks: Callbacks
    progress: TrainingProgress
    position: Position
    log: Callable[[dict[str, float]], None]
    evaluate: Callable[[], dict[str, float]]
    save: Callable[[], None]
    before_step: Callable[[Work], Work]
    """Returns the work to do, which may have been cut anew."""
    after_step: Callable[[], None]

    bookmark: Bookmark | None = None
    """The place in a stream that goes with `position`."""
    is_told_to_stop: bool = False
    _request: StopRequest = field(default_factory=StopRequest)
    _is_saved: bool = False
    _started: float = 0.0

    def run(self) -> dict[str, float]:
        """Train from `position`, and return the whole run's summary, with the metrics that no row has had."""
        state, position = self.callbacks.state, self.position
        self._started = time.perf_counter() - position.seconds
        begin_step = partial(self.callbacks.emit, "on_step_begin")
        if collects := getattr(self.loader, "collect", None):  # sampling is part of the step
            self.loader.before_collecting = begin_step
        with self._request.listening(), closing(self._steps()) as steps:
            for work, ahead in steps:
                if not collects:
                    begin_step()
                result = self.stepper.take(self.before_step(work), state.global_step + 1, meanwhile=ahead.prepare)
                self._advance(result, work)
                self.callbacks.emit("on_step_end")
                self._log_evaluate_save()

        seconds = time.perf_counter() - self._started
        if unlabelled := state.global_step - int(position.whole_run.get("loss", [0, 0])[1]) - position.skipped_steps:
            log.warning(f"{unlabelled:,} of {state.global_step:,} steps had no labels, and changed nothing.")
        unlogged = {name: it for name, it in position.unlogged.items() if name != "loss"}
        return (
            (unlogged and unlogged | {"num_tokens": state.num_input_tokens_seen})
            | {
                "train_runtime": seconds,
                "train_samples_per_second": position.examples_seen / seconds,
                "train_steps_per_second": state.global_step / seconds,
                "train_tokens_per_second": state.num_input_tokens_seen / seconds,
                "train_loss": averages(position.whole_run).get("loss", 0.0),
            }
            | self._skips
        )

    def _steps(self) -> Generator[tuple[Work, Ahead]]:
        """Yield the work of every step that is left, and do what is due around each epoch."""
        callbacks, state, position = self.callbacks, self.callbacks.state, self.position
        if self.schedule.args.eval_on_start and not state.global_step:
            self._evaluate_on_start()
        callbacks.control.should_training_stop |= state.global_step >= state.max_steps
        self._sync_control()
        if position.is_in_epoch:  # a resumed run finishes what it was at, even if it has no step left
            yield from self._epoch()
        else:
            self._run_pending()
        while position.epoch < state.num_train_epochs and not callbacks.control.should_training_stop:
            yield from self._epoch()

    def _epoch(self) -> Generator[tuple[Work, Ahead]]:
        callbacks, state, position = self.callbacks, self.callbacks.state, self.position
        callbacks.control.should_epoch_stop = False
        callbacks.emit("on_epoch_begin")
        position.is_in_epoch = True
        self._run_pending()
        with closing(self.loader.epoch(position.epoch, position.steps_in_epoch, self.bookmark)) as steps:
            ahead = Ahead(steps, self.loader.looks_ahead)
            while not (callbacks.control.should_epoch_stop or callbacks.control.should_training_stop):
                if (work := self._next_work(ahead)) is None:
                    break
                yield work, ahead
        is_at_its_end = position.steps_in_epoch == self.loader.sampler.steps_per_epoch
        if is_at_its_end or not callbacks.control.should_training_stop:  # or else a longer run goes on from here
            position.epoch, position.steps_in_epoch = position.epoch + 1, 0
        position.is_in_epoch = False
        self.schedule.after_epoch(state, callbacks.control)
        callbacks.emit("on_epoch_end")
        self._log_evaluate_save()

    def _next_work(self, ahead: Ahead) -> Work | None:
        try:
            return ahead.take()
        except CollectError:
            self._save_after_a_failed_function()
            raise

    def _save_after_a_failed_function(self) -> None:
        """Save as after a signal, also under `save_only_model`: a broken reward function must not cost the run."""
        args, step = self.schedule.args, self.callbacks.state.global_step
        if step and args.save_strategy != "no":
            self.is_told_to_stop = True
            if args.save_only_model or not self._is_saved:
                self._save()
            log.info(f"Step {step} is saved. resume_from_checkpoint goes on from there.")

    def _advance(self, result: StepResult, work: Work) -> None:
        """Move the learning rate, the state and the progress past a step, and note what is due."""
        state, position = self.callbacks.state, self.position
        self._is_saved, self.bookmark = False, work.bookmark
        if not self._schedule_follows_a_metric:
            with warnings.catch_warnings(action="ignore") if result.totals.loss is None else nullcontext():
                self.lr_scheduler.step()  # which complains if the optimizer has not stepped yet
        state.global_step += 1
        state.num_input_tokens_seen += result.totals.tokens
        position.count(result, work.example_count)
        state.epoch = position.epoch + position.steps_in_epoch / self.schedule.steps_per_epoch
        self.after_step()
        reward = averages(result.totals.metrics).get("reward")
        self.progress.step(result.totals.loss, result.totals.tokens, work.example_count, reward)
        self.schedule.after_step(state, self.callbacks.control)

    def _run_pending(self) -> None:
        """Do what was still due when the checkpoint was written."""
        if owed := self.position.owed:
            self.position.owed = []
            for name in owed:
                setattr(self.callbacks.control, name, True)
            self._log_evaluate_save()

    def _log_evaluate_save(self) -> None:
        args, state, position = self.schedule.args, self.callbacks.state, self.position
        self._sync_control()
        if self._take_flag("should_log") and (means := position.unlogged):
            position.since_log, position.extremes_since_log = {}, {}
            self.log(means | position.latest | {"num_tokens": state.num_input_tokens_seen} | self._skips)
            self._sync_control()
        if self.callbacks.control.should_evaluate:
            try:
                self._evaluate_and_judge()
            except CollectError:
                self._is_saved = False  # the checkpoint must owe this evaluation
                self._save_after_a_failed_function()
                raise
            except Exception:
                if args.save_strategy != "no":  # a broken metric must not cost the run
                    self._save()
                raise
            self.callbacks.control.should_evaluate = self._is_saved = False
            self._sync_control()
        if self._take_flag("should_save"):
            self._save()
            self._sync_control()

    def _save(self) -> None:
        control = self.callbacks.control
        self.position.owed = [it for it in ("should_log", "should_evaluate", "should_save") if getattr(control, it)]
        self.position.seconds = time.perf_counter() - self._started
        self.save()
        self.position.owed, self._is_saved = [], True
        self.callbacks.emit("on_save")

    def _sync_control(self) -> None:
        """Share the callbacks' requests among the ranks. If any rank has been told to stop, all save and stop."""
        if number := self.callbacks.agree(self.loader.processes, self._request.number):
            self._request.number, self.is_told_to_stop = number, True
            if step := self.callbacks.state.global_step:
                if self.schedule.args.save_only_model or not self._is_saved:
                    self._save()
                log.info(f"Stopped after step {step}, which is saved. resume_from_checkpoint goes on from there.")
            self._request.stop()

    def _evaluate_on_start(self) -> None:
        self.evaluate()

    def _evaluate_and_judge(self) -> None:
        args = self.schedule.args
        if self._is_the_best(self._evaluate()):
            self.callbacks.control.should_save |= args.load_best_model_at_end or args.save_strategy == "best"

    def _evaluate(self) -> dict[str, float]:
        metrics = self.evaluate()
        if self._schedule_follows_a_metric:
            cast(ReduceLROnPlateau, self.lr_scheduler).step(watched_value(self.schedule.args, metrics))
        return metrics

    def _is_the_best(self, metrics: dict[str, float]) -> bool:
        args = self.schedule.args
        return bool(args.metric_for_best_model) and note_if_best(args, self.callbacks.state, metrics)

    def _take_flag(self, name: str) -> bool:
        is_set = getattr(self.callbacks.control, name)
        setattr(self.callbacks.control, name, False)
        return is_set

    @property
    def _skips(self) -> dict[str, float]:
        return {"skipped_steps": self.position.skipped_steps} if self.stepper.skips_non_finite else {}

    @property
    def _schedule_follows_a_metric(self) -> bool:
        return isinstance(self.lr_scheduler, ReduceLROnPlateau | GreedyLR)
