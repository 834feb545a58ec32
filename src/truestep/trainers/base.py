"""What every trainer does once it has a model, examples and an objective."""

import logging
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerControl, TrainerState, set_seed
from transformers.trainer_utils import TrainOutput

from truestep.checkpoint.saving import Saver
from truestep.config.base import notes_on_unused
from truestep.config.training import TrainingArguments
from truestep.engine import evaluation
from truestep.engine.callbacks import Callbacks
from truestep.engine.loop import Loop
from truestep.engine.optimizers import build_optimizer, build_schedule, check_schedule
from truestep.engine.step import Stepper
from truestep.engine.timetable import Timetable
from truestep.errors import InputError
from truestep.models.modes import checkpointing_activations, in_mode
from truestep.models.precision import choose_precision
from truestep.objectives.base import Objective
from truestep.tracking.console import show_messages
from truestep.tracking.metrics_file import MetricsFile
from truestep.tracking.progress import Display, TrainingProgress, show_row

log = logging.getLogger(__name__)


class BaseTrainer(ABC):
    """A subclass calls `__init__`, `_take_data` and `_take_model` in turn, so mistakes show before weights load."""

    processing_class: Any

    def __init__(
        self,
        args: TrainingArguments,
        train_dataset: Any,
        optimizers: tuple[Any, Any],
        optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None,
    ) -> None:
        show_messages()
        args.validate()
        _refuse_several_processes()
        for note in notes_on_unused(args):
            log.info(note)
        if optimizers[0] is not None and optimizer_cls_and_kwargs is not None:
            raise InputError("Pass either optimizers or optimizer_cls_and_kwargs, not both.")
        if optimizers[0] is None and optimizers[1] is not None:
            raise InputError("optimizers holds a schedule, but not the optimizer that it belongs to.")
        self.args = args
        self.optimizer, self.lr_scheduler = self._given_optimizers = optimizers
        self._optimizer_class = optimizer_cls_and_kwargs
        self._precision = choose_precision(args)
        self._display = Display(plain=bool(args.disable_tqdm))
        self._open_folder()
        if train_dataset is not None:
            self._saver.check_folder()
        set_seed(args.seed)

    @abstractmethod
    def _examples(self, dataset: Any, name: str, *, training: bool) -> Sequence[Any]:
        """The dataset, checked and made into what the objective takes."""

    def _take_data(self, train_dataset: Any, eval_dataset: Any) -> None:
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        if train_dataset is not None:
            self._timetable()

    def _take_model(self, model: Any, objective: Objective, callbacks: Iterable[Any] | None) -> None:
        if self.optimizer is not None:
            own = set(model.parameters())
            if not all(weight in own for group in self.optimizer.param_groups for weight in group["params"]):
                raise InputError("optimizers: the optimizer holds weights that are not the model's.")
        self.model = model
        self._objective = objective
        self._callbacks = Callbacks(callbacks or (), self.args, model, self.processing_class)
        self._callbacks.emit("on_init_end")

    @property
    def state(self) -> TrainerState:
        return self._callbacks.state

    @property
    def train_dataset(self) -> Any:
        return self._train_dataset

    @train_dataset.setter
    def train_dataset(self, dataset: Any) -> None:
        self._train_examples = () if dataset is None else self._examples(dataset, "train_dataset", training=True)
        self._train_dataset = dataset

    @property
    def eval_dataset(self) -> Any:
        return self._eval_dataset

    @eval_dataset.setter
    def eval_dataset(self, dataset: Any) -> None:
        self._eval_examples = {} if dataset is None else self._eval_sets(dataset)
        self._eval_dataset = dataset

    def train(self, resume_from_checkpoint: Any = None) -> TrainOutput:
        """Train from the model's present weights. The model is left in the mode in which it came."""
        args = self.args
        if resume_from_checkpoint:
            raise InputError("resume_from_checkpoint is not supported: checkpoints hold the model alone.")
        if not self._train_examples:
            raise InputError("There is nothing to train on: the trainer was given no train_dataset.")
        args.validate()
        timetable = self._timetable()
        self._begin_run(timetable)

        with ExitStack() as stack:
            stack.enter_context(in_mode(self.model, training=True))
            if args.gradient_checkpointing or args.activation_checkpointing:
                options = args.gradient_checkpointing_kwargs or args.activation_checkpointing_kwargs
                stack.enter_context(checkpointing_activations(self.model, options))
            advance_bar = stack.enter_context(self._display.bar("training", timetable.total_steps))
            summary = Loop(
                self._train_examples,
                timetable,
                self._stepper(),
                self.lr_scheduler,
                self._callbacks,
                TrainingProgress(advance_bar, timetable.total_steps, in_lines=not self._display.has_bars),
                log=self._log,
                evaluate=self.evaluate,
                save=self._save_checkpoint,
            ).run()
        return TrainOutput(self.state.global_step, summary["train_loss"], summary | {"epoch": self.state.epoch})

    def evaluate(self, eval_dataset: Any = None, *, metric_key_prefix: str = "eval") -> dict[str, float]:
        """The loss and metrics of a dataset, of each in a dict of datasets, or by default of `eval_dataset`."""
        if eval_dataset is None and not self._eval_examples:
            raise InputError("There is nothing to evaluate: pass an eval_dataset, here or to the trainer.")
        if isinstance(eval_dataset, str) and eval_dataset in self._eval_examples:
            eval_sets = {"": self._eval_examples[eval_dataset]}
        else:
            eval_sets = self._eval_examples if eval_dataset is None else self._eval_sets(eval_dataset)
        metrics: dict[str, float] = {}
        for name, examples in eval_sets.items():
            metrics |= self._evaluate(examples, f"{metric_key_prefix}_{name}" if name else metric_key_prefix)
        return metrics

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Write the model and its tokenizer for `from_pretrained`, by default to `args.output_dir`."""
        folder = Path(output_dir).expanduser() if output_dir else self._folder
        self._saver.may_overwrite = self.args.overwrite_output_dir
        self._saver.save_model(folder, self._write_model)
        log.info(f"Saved the model to {folder}.")

    @property
    def _folder(self) -> Path:
        return Path(self.args.output_dir or "trainer_output").expanduser()

    def _open_folder(self) -> None:
        self._saver = Saver(self._folder, may_overwrite=self.args.overwrite_output_dir)
        self._metrics_file = MetricsFile(self._folder)

    def _eval_sets(self, dataset: Any) -> dict[str, Sequence[Any]]:
        if not isinstance(dataset, Mapping):
            return {"": self._examples(dataset, "eval_dataset", training=False)}
        return {name: self._examples(part, f"eval_dataset[{name!r}]", training=False) for name, part in dataset.items()}

    def _timetable(self) -> Timetable:
        args = self.args
        if not self._eval_examples and (args.eval_strategy != "no" or args.eval_on_start):
            setting = "eval_on_start" if args.eval_strategy == "no" else f"eval_strategy={args.eval_strategy!r}"
            raise InputError(f"{setting} needs an eval_dataset (on the command line, --eval_data or --eval_fraction).")
        timetable = Timetable.of(args, len(self._train_examples))
        check_schedule(args, timetable.total_steps)
        return timetable

    def _begin_run(self, timetable: Timetable) -> None:
        args, callbacks = self.args, self._callbacks
        if self.state.global_step or self._saver.folder != self._folder:
            self._open_folder()  # a new run, to which the last one's files are another's
        self._saver.may_overwrite = args.overwrite_output_dir
        self._saver.check_folder()
        self._metrics_file.restart()

        optimizer, schedule = self._given_optimizers
        self.optimizer = optimizer or build_optimizer(self.model, args, self._optimizer_class)
        self.lr_scheduler = schedule or build_schedule(self.optimizer, args, timetable.total_steps)
        callbacks.context |= {"optimizer": self.optimizer, "lr_scheduler": self.lr_scheduler}
        callbacks.state, callbacks.control = timetable.first_state(), TrainerControl()
        set_seed(args.seed)
        if args.eval_steps and args.eval_strategy != "steps":
            log.warning(f"eval_steps has no effect with eval_strategy={args.eval_strategy!r}.")
        log.info(f"Steps: {timetable.total_steps:,}; examples in a step: {timetable.order.step_size:,}.")

    def _stepper(self) -> Stepper:
        scales_loss = self._precision.autocast_dtype == torch.float16
        return Stepper(
            self.model,
            self._objective,
            self.optimizer,
            torch.amp.GradScaler(self._precision.device.type, enabled=scales_loss),
            self._callbacks,
            self.args.per_device_train_batch_size,
            self.args.max_grad_norm,
        )

    def _evaluate(self, examples: Sequence[Any], prefix: str) -> dict[str, float]:
        batch_size, started = self.args.per_device_eval_batch_size, time.perf_counter()
        with self._display.bar("evaluating", len(examples)) as advance_bar:

            def on_progress(amount: int) -> None:
                advance_bar(amount)
                self._callbacks.emit("on_prediction_step")

            tally = evaluation.evaluate(self.model, self._objective, examples, batch_size, on_progress)
        seconds = time.perf_counter() - started
        figures = {
            "loss": tally.loss,
            **tally.metrics.values(),
            "num_tokens": self.state.num_input_tokens_seen,
            "runtime": seconds,
            "samples_per_second": len(examples) / seconds,
            "steps_per_second": math.ceil(len(examples) / batch_size) / seconds,
        }
        metrics = {f"{prefix}_{name}": value for name, value in figures.items()} | {"epoch": self.state.epoch}
        self._log(metrics)
        self._callbacks.emit("on_evaluate", metrics=metrics)
        return metrics

    def _log(self, figures: dict[str, float]) -> None:
        figures = figures | {"epoch": self.state.epoch}
        row = figures | {"step": self.state.global_step}
        self.state.log_history.append(row)
        self._metrics_file.append(row)
        show_row(row)
        self._callbacks.emit("on_log", logs=figures)

    def _write_model(self, folder: Path) -> None:
        with self._display.tidy():
            self.model.save_pretrained(folder)
        if self.processing_class is not None:
            self.processing_class.save_pretrained(folder)

    def _save_checkpoint(self) -> None:
        def write(folder: Path) -> None:
            self._write_model(folder)
            self.state.save_to_json(str(folder / "trainer_state.json"))

        self._saver.save_checkpoint(self.state.global_step, write, self.args.save_total_limit)


def _refuse_several_processes() -> None:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError(
            f"truestep trains in one process, but WORLD_SIZE is {os.environ['WORLD_SIZE']}. "
            "Start it without torchrun or accelerate."
        )
