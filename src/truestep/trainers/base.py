"""What every trainer does once it has a model, examples and an objective."""

import logging
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import TrainerControl, TrainerState, set_seed
from transformers.trainer_utils import TrainOutput

from truestep.checkpoint.weights import read_weights
from truestep.config.base import notes_on_unused, own_values
from truestep.config.training import RunArguments
from truestep.data.order import StepOrder
from truestep.data.sets import ExampleSet
from truestep.engine import evaluation
from truestep.engine.best import settle_metric
from truestep.engine.callbacks import Callbacks
from truestep.engine.comparison import Way, compare
from truestep.engine.feed import Feed, Work
from truestep.engine.loop import Loop
from truestep.engine.optimizers import build_optimizer, build_schedule, check_schedule
from truestep.engine.step import Stepper
from truestep.engine.timetable import Timetable
from truestep.errors import InputError, first_few
from truestep.models.modes import checkpointing_activations, in_mode
from truestep.models.precision import choose_precision, split_tolerance
from truestep.models.randomness import draw_apart, isolated, seeded
from truestep.objectives.base import Objective
from truestep.parallel.placing import parallel_for, place
from truestep.parallel.sharded import point_at_shards
from truestep.parallel.shards import rest
from truestep.processes.agreement import require_shared_folder
from truestep.processes.joining import join, on_all_processes
from truestep.tracking.console import show_messages
from truestep.tracking.progress import Display, TrainingProgress, show_row
from truestep.tracking.run_files import plain
from truestep.tracking.tables import show_comparison
from truestep.trainers import checks
from truestep.trainers.output import Output

log = logging.getLogger(__name__)

Use = Literal["train", "eval", "predict"]


class BaseTrainer(ABC):
    """A subclass calls `__init__`, `_take_data` and `_take_model` in turn, so mistakes show before weights load."""

    processing_class: Any

    def __init__(
        self,
        args: RunArguments,
        train_dataset: Any,
        optimizers: tuple[Any, Any],
        optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None,
    ) -> None:
        show_messages()
        args.validate()
        checks.launch_is_honoured(args)
        checks.overrides_are_called(self)
        checks.optimizers_are_whole(optimizers, optimizer_cls_and_kwargs)
        for note in notes_on_unused(args):
            log.info(note)
        self.args = args
        self._processes = join()
        self._processes.set_timeout(args.ddp_timeout)
        checks.settings_are_shared(args, self._processes)
        self.optimizer, self.lr_scheduler = optimizers
        self._built_here: list[Any] = []
        self._first_settings = own_values(args)
        self._optimizer_class = optimizer_cls_and_kwargs
        self._precision = choose_precision(args)
        self._display = Display(plain=bool(args.disable_tqdm) or not self._processes.is_main)
        self._open_folder()
        if train_dataset is not None:
            self._output.check()
        set_seed(args.seed)

    @abstractmethod
    def _examples(self, dataset: Any, name: str, use: Use) -> ExampleSet:
        """The dataset, checked and made into what the objective takes."""

    @abstractmethod
    def _training_objective(self) -> tuple[Objective, dict[str, Any]]:
        """The objective, and what was found out in choosing it, for `run.json`."""

    @abstractmethod
    def _assess(self, examples: ExampleSet, ignore_keys: Any, generation: dict[str, Any]) -> dict[str, Any]:
        """The figures of one evaluation."""

    @abstractmethod
    def _ways(self, examples: list[Any]) -> Iterator[Way]:
        """Ways to compute one step, the plainest first."""

    def _metric_names(self) -> Sequence[str] | None:
        """Those of an evaluation, where they are known beforehand."""
        return None

    def _before_steps(self, timetable: Timetable) -> None:  # noqa: B027
        """Work that a run needs done first."""

    def _after_step(self) -> None:  # noqa: B027
        """Called once the weights and `state.global_step` have moved on."""

    def _loader_options(self, objective: Objective) -> dict[str, Any]:
        return {}

    def _eval_group_size(self, objective: Objective) -> int:
        """How many examples are split at a time: several batches, so that more prefixes are shared."""
        return 8 * self.args.per_device_eval_batch_size * self._processes.size

    def _take_data(self, train_dataset: Any, eval_dataset: Any) -> None:
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        if train_dataset is not None:
            self._timetable()

    def _take_model(self, model: Any, callbacks: Iterable[Any] | None) -> None:
        self.model = model
        self._callbacks = Callbacks(callbacks or (), self.args, self._what_callbacks_see)
        self._begin_state(self.state)
        rest(model)
        self._callbacks.emit("on_init_end")

    @property
    def state(self) -> TrainerState:
        return self._callbacks.state

    @property
    def train_dataset(self) -> Any:
        return self._train_dataset

    @train_dataset.setter
    @on_all_processes
    def train_dataset(self, dataset: Any) -> None:
        self._train_set = None if dataset is None else self._examples(dataset, "train_dataset", "train")
        self._train_dataset = dataset

    @property
    def eval_dataset(self) -> Any:
        return self._eval_dataset

    @eval_dataset.setter
    @on_all_processes
    def eval_dataset(self, dataset: Any) -> None:
        self._eval_sets = {} if dataset is None else self._named_sets(dataset)
        self._eval_dataset = dataset

    @on_all_processes
    def train(self, resume_from_checkpoint: Any = None) -> TrainOutput:
        """Train from the model's present weights. The model is left in the mode in which it came."""
        if resume_from_checkpoint:
            raise InputError("resume_from_checkpoint is not supported: checkpoints hold the model alone.")
        args, timetable = self.args, self._timetable()
        objective = self._begin_run(timetable)
        with ExitStack() as stack:
            stack.enter_context(in_mode(self.model, training=True))
            options = args.gradient_checkpointing_kwargs or args.activation_checkpointing_kwargs or {}
            if args._checkpoints_activations:
                stack.enter_context(checkpointing_activations(self.model, options))
            parallel = parallel_for(self.model, self.optimizer, self._processes, self._precision.device)
            advance_bar = stack.enter_context(self._display.bar("training", timetable.total_steps))
            scales_loss = self._precision.autocast_dtype == torch.float16
            scaler = torch.amp.GradScaler(self._precision.device.type, enabled=scales_loss)
            summary = Loop(
                self._feed(self._training_examples, timetable.order, objective, args.per_device_train_batch_size),
                timetable,
                Stepper(self.model, objective, parallel, self.optimizer, scaler, self._callbacks, args.max_grad_norm),
                self.lr_scheduler,
                self._callbacks,
                TrainingProgress(advance_bar, timetable.total_steps, in_lines=not self._display.has_bars),
                log=self.log,
                evaluate=self.evaluate,
                save=self._write_checkpoint,
                after_step=self._after_step,
            ).run()
        if args.load_best_model_at_end and (best := self.state.best_model_checkpoint):
            read_weights(self.model, Path(best))
            log.info(f"Loaded the best model, {best} ({args.metric_for_best_model} {self.state.best_metric:.4g}).")
        elif args.load_best_model_at_end:
            log.warning("load_best_model_at_end: no evaluation gave a best model, so the last weights are kept.")
        self.log(summary)
        self._callbacks.emit("on_train_end")
        return TrainOutput(self.state.global_step, summary["train_loss"], summary | {"epoch": self.state.epoch})

    @on_all_processes
    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval", **generation: Any
    ) -> dict[str, Any]:
        """The loss and metrics of a dataset, of each in a dict of datasets, or by default of `eval_dataset`."""
        if eval_dataset is None and not self._eval_sets:
            raise InputError("There is nothing to evaluate: pass an eval_dataset, here or to the trainer.")
        if isinstance(eval_dataset, str) and eval_dataset in self._eval_sets:
            eval_sets = {"": self._eval_sets[eval_dataset]}
        else:
            eval_sets = self._eval_sets if eval_dataset is None else self._named_sets(eval_dataset)
        everything: dict[str, Any] = {}
        for name, examples in eval_sets.items():
            prefix = f"{metric_key_prefix}_{name}" if name else metric_key_prefix
            metrics = self._published(self._assess(examples, ignore_keys, generation), prefix)
            metrics["epoch"] = self.state.epoch
            self.log(metrics)
            self._callbacks.emit("on_evaluate", metrics=metrics)
            everything |= metrics
        return everything

    @on_all_processes
    def verify(self) -> list[dict[str, Any]]:
        """Compute a step whole and split, fast and plain; print the differences, and return the table's rows.

        Dropout and autocast are off, and nothing in the model changes.
        """
        rest(self.model)
        with seeded(0):
            examples = self._training_examples.sample(self.args._step_size)
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        tolerance = split_tolerance(self.model)
        outcomes, is_random = compare(self.model, list(self._ways(examples)), weights)
        if is_random:
            log.warning("The loss is random even in eval mode, so the gaps are mostly its noise.")
        rows = [asdict(it) | {"same": max(it.loss_gap, it.gradient_gap) <= tolerance} for it in outcomes]
        if self._processes.is_main:
            show_comparison(rows)
        return rows

    def log(self, logs: Mapping[str, Any], start_time: float | None = None) -> None:
        """Add a row to `state.log_history` and `metrics.jsonl`."""
        figures = plain(logs) | {"epoch": self.state.epoch}
        row = figures | {"step": self.state.global_step}
        self.state.log_history.append(row)
        self._output.files.append(row)
        show_row(row)
        self._callbacks.emit("on_log", logs=figures)

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Write the model and its tokenizer for `from_pretrained`, by default to `args.output_dir`."""
        folder = Path(output_dir).expanduser() if output_dir else self._folder
        self._output.saver.may_overwrite = self.args.overwrite_output_dir
        with self._display.tidy():
            self._output.save_model(folder, self.model, self._tokenizer_to_save)
        log.info(f"Saved the model to {folder}.")

    @property
    def _folder(self) -> Path:
        return Path(self.args.output_dir or "trainer_output").expanduser()

    @property
    def _training_examples(self) -> ExampleSet:
        if self._train_set is None:
            raise InputError("There is nothing to train on: the trainer was given no train_dataset.")
        return self._train_set

    def _open_folder(self) -> None:
        self._output = Output(self._folder, self._processes, may_overwrite=self.args.overwrite_output_dir)

    def _place(self, model: Any) -> None:
        in_shards = self.args._shards and self._processes.size > 1
        place(model, self._processes, self._precision.device, in_shards=in_shards)

    def _begin_state(self, state: TrainerState) -> None:
        state.is_world_process_zero = self._processes.is_main
        state.is_local_process_zero = self._processes.local_rank == 0
        self._callbacks.state, self._callbacks.control = state, TrainerControl()

    def _published(self, figures: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        """Process 0's, so that all decide alike on the best model, the schedule and stopping."""
        named = {name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": it for name, it in figures.items()}
        return self._processes.from_main("the metrics", lambda: plain(named))

    def _what_callbacks_see(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("model", "processing_class", "optimizer", "lr_scheduler")}

    def _named_sets(self, dataset: Any) -> dict[str, ExampleSet]:
        if not isinstance(dataset, Mapping):
            return {"": self._examples(dataset, "eval_dataset", "eval")}
        return {name: self._examples(part, f"eval_dataset[{name!r}]", "eval") for name, part in dataset.items()}

    def _timetable(self) -> Timetable:
        self.args.validate()
        settle_metric(self.args)
        checks.settled_settings_are_unchanged(self._first_settings, own_values(self.args))
        checks.evaluation_has_data(self.args, list(self._eval_sets))
        checks.metric_exists(self.args, list(self._eval_sets), self._metric_names())
        timetable = Timetable.of(self.args, self._training_examples.count)
        check_schedule(self.args, timetable.total_steps)
        return timetable

    def _begin_run(self, timetable: Timetable) -> Objective:
        args = self.args
        checks.settings_are_shared(args, self._processes)
        if self.state.global_step or self._output.folder != self._folder:
            self._open_folder()  # a new run, to which the last one's files are another's
        self._output.saver.may_overwrite = args.overwrite_output_dir
        self._output.check()
        require_shared_folder(self._processes, self._folder)
        if earlier := self._output.saver.earlier_checkpoints():
            log.warning(f"An earlier run's {first_few(earlier, ', ')} stay until this run saves at the same step.")
        self._begin_state(timetable.first_state())
        rest(self.model)
        objective, findings = self._training_objective()
        self.state.log_history.clear()  # of what a user's loss logged while it was measured
        rest(self.model)

        # What the last run built is spent; what the user passed or assigned is theirs to manage.
        optimizer, schedule = (None if it in self._built_here else it for it in (self.optimizer, self.lr_scheduler))
        if optimizer:
            point_at_shards(optimizer, self.model)
        checks.something_is_trained(self.model, optimizer)
        self.optimizer = optimizer or build_optimizer(self.model, args, self._optimizer_class)
        self.lr_scheduler = schedule or build_schedule(self.optimizer, args, timetable.total_steps)
        self._built_here = [it for it in (self.optimizer, self.lr_scheduler) if it not in (optimizer, schedule)]
        self._output.files.begin(own_values(args), findings | {"processes": self._processes.size})
        self._before_steps(timetable)
        rest(self.model)
        set_seed(args.seed)
        draw_apart(self._precision.device, args.seed, self._processes.rank)
        if args.eval_steps and args.eval_strategy != "steps":
            log.warning(f"eval_steps has no effect with eval_strategy={args.eval_strategy!r}.")
        size = self._processes.size
        spread = f", over {size} processes ({'FSDP2' if args._shards else 'DDP'})" if size > 1 else ""
        log.info(f"Steps: {timetable.total_steps:,}; examples in a step: {timetable.order.step_size:,}{spread}.")
        return objective

    def _feed(self, examples: ExampleSet, order: StepOrder, objective: Objective, batch_size: int) -> Feed:
        return Feed(examples, order, objective.split, batch_size, self._processes, self._loader_options(objective))

    def _pass_over(
        self, examples: ExampleSet, objective: Objective, collect: Callable[[Work, list[Any]], None] = lambda *_: None
    ) -> dict[str, float]:
        """The objective's figures over a dataset. It leaves the random numbers of training as they were."""
        batch_size, started, seen = self.args.per_device_eval_batch_size, time.perf_counter(), 0
        order = StepOrder(examples.count, self._eval_group_size(objective), self.args.seed, shuffled=False)

        def parts(advance_bar: Callable[[int], None]) -> Iterator[Work]:
            nonlocal seen
            for work in replace(self._feed(examples, order, objective, batch_size), rotates=True).epoch(0):
                yield work
                seen += work.example_count
                advance_bar(work.example_count)

        on_batch = partial(self._callbacks.emit, "on_prediction_step")
        with self._display.bar("evaluating", examples.count) as advance_bar, isolated(self._precision.device):
            tally = evaluation.evaluate(self.model, objective, parts(advance_bar), self._processes, on_batch, collect)
        rest(self.model)
        seconds = time.perf_counter() - started
        return ({} if tally.loss is None else {"loss": tally.loss}) | {
            **tally.metrics.values(),
            "num_tokens": self.state.num_input_tokens_seen,
            "runtime": seconds,
            "samples_per_second": seen / seconds,
            "steps_per_second": math.ceil(seen / batch_size) / seconds,
        }

    @property
    def _tokenizer_to_save(self) -> Any:
        collators_own = getattr(getattr(self, "data_collator", None), "tokenizer", None)
        return collators_own if self.processing_class is None else self.processing_class

    def _write_checkpoint(self) -> None:
        with self._display.tidy():
            self._output.save_checkpoint(self.state, self.args.save_total_limit, self.model, self._tokenizer_to_save)
