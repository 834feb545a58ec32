"""The one loop: steps in order, with logging, evaluation and saving between them."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.optimization import GreedyLR

from truestep.engine import best
from truestep.engine.callbacks import Callbacks
from truestep.engine.feed import Feed, Work
from truestep.engine.step import Stepper, StepResult
from truestep.engine.tally import Means
from truestep.engine.timetable import Timetable
from truestep.tracking.progress import TrainingProgress

log = logging.getLogger(__name__)


@dataclass
class Loop:
    feed: Feed
    timetable: Timetable
    stepper: Stepper
    schedule: Any
    callbacks: Callbacks
    progress: TrainingProgress
    log: Callable[[dict[str, float]], None]
    evaluate: Callable[[], dict[str, float]]
    save: Callable[[], None]
    after_step: Callable[[], None]

    _since_log: Means = field(default_factory=Means)
    _whole_run: Means = field(default_factory=Means)
    _latest: StepResult | None = None
    _examples_seen: int = 0

    def run(self) -> dict[str, float]:
        """Train, and return the run's summary."""
        callbacks, state, started = self.callbacks, self.callbacks.state, time.perf_counter()
        callbacks.emit("on_train_begin")
        if self.timetable.args.eval_on_start:
            self.evaluate()
        for epoch in range(state.num_train_epochs):
            self._agree()
            if callbacks.control.should_training_stop:
                break
            self._run_epoch(epoch)

        seconds = time.perf_counter() - started
        if unlabelled := state.global_step - int(self._whole_run.weights["loss"]):
            log.warning(f"{unlabelled:,} of {state.global_step:,} steps had no labels, and changed nothing.")
        return {
            "train_runtime": seconds,
            "train_samples_per_second": self._examples_seen / seconds,
            "train_steps_per_second": state.global_step / seconds,
            "train_tokens_per_second": state.num_input_tokens_seen / seconds,
            "train_loss": self._whole_run.values().get("loss", 0.0),
        }

    def _run_epoch(self, epoch: int) -> None:
        callbacks, state = self.callbacks, self.callbacks.state
        callbacks.control.should_epoch_stop = False
        callbacks.emit("on_epoch_begin")
        for steps_done, work in enumerate(self.feed.epoch(epoch), 1):
            callbacks.emit("on_step_begin")
            self._take_step(work)
            state.epoch = epoch + steps_done / self.timetable.steps_per_epoch
            self.timetable.after_step(state, callbacks.control)
            callbacks.emit("on_step_end")
            self._do_what_is_due()
            if callbacks.control.should_epoch_stop or callbacks.control.should_training_stop:
                break
        self.timetable.after_epoch(state, callbacks.control)
        callbacks.emit("on_epoch_end")
        self._do_what_is_due()

    def _take_step(self, work: Work) -> None:
        state = self.callbacks.state
        self._latest = result = self.stepper.take(work, state.global_step + 1)
        if not self._schedule_follows_a_metric:
            self.schedule.step()
        state.global_step += 1
        self.after_step()
        state.num_input_tokens_seen += result.tally.tokens
        self._examples_seen += work.example_count
        if (loss := result.tally.loss) is not None:
            self._since_log.add("loss", loss, 1)
            self._whole_run.add("loss", loss, 1)
        self._since_log.merge(result.tally.metrics)
        self.progress.step(loss, result.tally.tokens, work.example_count)

    def _do_what_is_due(self) -> None:
        args, state = self.timetable.args, self.callbacks.state
        self._agree()
        if self._take_flag("should_log") and self._latest and (means := self._since_log.values()):
            self._since_log = Means()
            latest = {"grad_norm": self._latest.grad_norm, "learning_rate": self._latest.learning_rate}
            self.log(means | latest | {"num_tokens": state.num_input_tokens_seen})
            self._agree()
        try:
            if self._take_flag("should_evaluate"):
                self._evaluate_and_judge()
                self._agree()
        except Exception:
            if args.save_strategy != "no":  # a broken metric must not cost the run
                self._save()
            raise
        if self._take_flag("should_save"):
            self._save()
            self._agree()

    def _save(self) -> None:
        self.save()
        self.callbacks.emit("on_save")

    def _agree(self) -> None:
        self.callbacks.agree(self.feed.processes)

    def _evaluate_and_judge(self) -> None:
        args, metrics = self.timetable.args, self.evaluate()
        if self._schedule_follows_a_metric:
            self.schedule.step(best.watched_value(args, metrics))
        if args.metric_for_best_model and best.note_if_best(
            args, self.callbacks.state, best.watched_value(args, metrics)
        ):
            self.callbacks.control.should_save |= args.load_best_model_at_end or args.save_strategy == "best"

    def _take_flag(self, name: str) -> bool:
        is_set = getattr(self.callbacks.control, name)
        setattr(self.callbacks.control, name, False)
        return is_set

    @property
    def _schedule_follows_a_metric(self) -> bool:
        return isinstance(self.schedule, ReduceLROnPlateau | GreedyLR)
