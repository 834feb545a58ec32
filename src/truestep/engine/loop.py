"""The one loop: steps in order, with logging, evaluation and saving between them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.optimization import GreedyLR

from truestep.engine.callbacks import Callbacks
from truestep.engine.step import Stepper, StepResult
from truestep.engine.tally import Means
from truestep.engine.timetable import Timetable
from truestep.tracking.progress import TrainingProgress


@dataclass
class Loop:
    examples: Sequence[Any]
    timetable: Timetable
    stepper: Stepper
    schedule: Any
    callbacks: Callbacks
    progress: TrainingProgress
    log: Callable[[dict[str, float]], None]
    evaluate: Callable[[], dict[str, float]]
    save: Callable[[], None]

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
            if not callbacks.control.should_training_stop:
                self._run_epoch(epoch)

        seconds = time.perf_counter() - started
        summary = {
            "train_runtime": seconds,
            "train_samples_per_second": self._examples_seen / seconds,
            "train_steps_per_second": state.global_step / seconds,
            "train_tokens_per_second": state.num_input_tokens_seen / seconds,
            "train_loss": self._whole_run.values().get("loss", 0.0),
        }
        self.log(summary)
        callbacks.emit("on_train_end")
        return summary

    def _run_epoch(self, epoch: int) -> None:
        callbacks, state, order = self.callbacks, self.callbacks.state, self.timetable.order
        callbacks.control.should_epoch_stop = False
        callbacks.emit("on_epoch_begin")
        for position in range(order.steps_per_epoch):
            callbacks.emit("on_step_begin")
            self._take_step([self.examples[index] for index in order.indices(epoch, position)])
            state.epoch = epoch + (position + 1) / order.steps_per_epoch
            self.timetable.after_step(state, callbacks.control)
            callbacks.emit("on_step_end")
            self._do_what_is_due()
            if callbacks.control.should_epoch_stop or callbacks.control.should_training_stop:
                break
        self.timetable.after_epoch(state, callbacks.control)
        callbacks.emit("on_epoch_end")
        self._do_what_is_due()

    def _take_step(self, examples: list[Any]) -> None:
        state = self.callbacks.state
        self._latest = result = self.stepper.take(examples, state.global_step + 1)
        if not self._schedule_follows_eval:
            self.schedule.step()
        state.global_step += 1
        state.num_input_tokens_seen += result.tally.tokens
        self._examples_seen += len(examples)
        for means in (self._since_log, self._whole_run):
            means.add("loss", result.tally.loss, 1)
        self._since_log.merge(result.tally.metrics)
        self.progress.step(result.tally.loss, result.tally.tokens)

    def _do_what_is_due(self) -> None:
        if self._take_flag("should_log") and self._latest and (means := self._since_log.values()):
            self._since_log = Means()
            latest = {"grad_norm": self._latest.grad_norm, "learning_rate": self._latest.learning_rate}
            self.log(means | latest | {"num_tokens": self.callbacks.state.num_input_tokens_seen})
        if self._take_flag("should_evaluate"):
            metrics = self.evaluate()
            if self._schedule_follows_eval:
                self.schedule.step(next(value for name, value in metrics.items() if name.endswith("_loss")))
        if self._take_flag("should_save"):
            self.save()
            self.callbacks.emit("on_save")

    def _take_flag(self, name: str) -> bool:
        is_set = getattr(self.callbacks.control, name)
        setattr(self.callbacks.control, name, False)
        return is_set

    @property
    def _schedule_follows_eval(self) -> bool:
        return isinstance(self.schedule, ReduceLROnPlateau | GreedyLR)
