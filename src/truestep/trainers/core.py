"""What every trainer is apart from training: its settings, data and model, evaluation, logging and saving."""

import logging
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from transformers import TrainerControl, TrainerState, set_seed

from truestep.checkpoint.weights import trained_beside_the_adapter
from truestep.compat.overrides import check_overrides_are_called
from truestep.compat.trainer import AsInTransformers
from truestep.config.base import notes_on_unused, own_values
from truestep.config.training import RunArguments
from truestep.data.sampling import StepOrder
from truestep.data.sets import ExampleSet
from truestep.distributed.joining import join, on_all_processes
from truestep.engine import evaluation
from truestep.engine.best import settle_metric
from truestep.engine.callbacks import Callbacks
from truestep.engine.comparison import Way
from truestep.engine.loader import Loader, Work
from truestep.engine.memory import MemoryPlan
from truestep.engine.optimizers import check_optimizer_is_there, check_schedule
from truestep.engine.schedule import Schedule
from truestep.errors import InputError, first_few, one_line
from truestep.models.generation import restore_cache
from truestep.models.noise import embeddings_of
from truestep.models.precision import choose_precision
from truestep.objective import Objective
from truestep.parallel.placing import place
from truestep.parallel.shards import reshard
from truestep.publishing.card import card_text
from truestep.publishing.hub import tokenizer_files
from truestep.publishing.publisher import Publisher, Saved
from truestep.randomness import isolated, seeded
from truestep.tasks.sequences.splitter import SequenceSplitter
from truestep.tracking.console import show_messages
from truestep.tracking.progress import Display, show_row
from truestep.tracking.run_files import plain
from truestep.tracking.session import Session
from truestep.trainers import checks
from truestep.trainers.output import Output
from truestep.trainers.record import about_data, about_model, record_of
from truestep.trainers.sample_prompts import answers, check_can_answer
from truestep.trainers.verifying import verified

log = logging.getLogger(__name__)

Use = Literal["train", "eval", "predict"]


class TrainerCore(AsInTransformers, ABC):
    """A subclass calls `__init__`, `_take_data` and `_take_model` in turn, so mistakes show before weights load."""

    processing_class: Any
    _answered_at: int | None
    _back_at: int | None
    """The best step, once the weights have been put back to it."""
    _memory_plan: MemoryPlan | None = None
    """What the latest run chose, which its evaluations keep to as well."""
    _method = ""
    """For the card."""

    def __init__(
        self,
        args: RunArguments,
        train_dataset: Any,
        optimizers: tuple[Any, Any],
        optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None,
    ) -> None:
        show_messages()
        args.validate()
        self._processes = join()
        self.args = args
        self._apply_settings()
        self._session = Session.claim(args, self._processes)  # first, since a sweep changes the settings
        checks.launch_is_honoured(args)
        check_overrides_are_called(self)
        checks.optimizers_are_whole(optimizers, optimizer_cls_and_kwargs)
        self._named_as_idle: list[str] = []
        self._name_idle_settings()
        checks.settings_are_shared(args, self._processes)
        self.optimizer, self.lr_scheduler = optimizers
        self._built_here: list[Any] = []
        self._first_settings = own_values(args)
        self._optimizer_class = optimizer_cls_and_kwargs
        self._precision = choose_precision(args)
        self._display = Display(lambda: bool(self.args.disable_tqdm) or not self._processes.is_main)
        self._publisher = Publisher(
            self._processes,
            lambda details: card_text(details, self._method, self.model, self.args, self.state, self._back_at),
            is_card_overridden=type(self).create_model_card is not TrainerCore.create_model_card,
            repository_name=args.hub_model_id,
        )
        self._open_folder()
        if train_dataset is not None:
            self._output.check_writable()
        set_seed(args.seed)

    @abstractmethod
    def _examples(self, dataset: Any, name: str, use: Use) -> ExampleSet:
        """The dataset, checked and made into what the objective takes."""

    @abstractmethod
    def _assess(self, examples: ExampleSet, ignore_keys: Any, generation: dict[str, Any]) -> dict[str, Any]:
        """The figures of one evaluation."""

    @abstractmethod
    def _ways(self, examples: list[Any]) -> Iterator[Way]:
        """Ways to compute one step, the plainest first."""

    def _metric_names(self) -> Sequence[str] | None:
        """Those of an evaluation, where they are known beforehand."""
        return None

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
        if self.args.sample_prompts:
            check_can_answer(model, self.processing_class)
        if self.args.neftune_noise_alpha:
            embeddings_of(model)
        self._callbacks = Callbacks(callbacks or (), self.args, self._what_callbacks_see)
        self._begin_state(self.state)
        reshard(model)
        self._callbacks.emit("on_init_end")

    def _adopt(self, model: Any) -> None:
        """Readies a model that was given to the trainer or assigned to it."""
        self._place(model)
        self._adopted = model

    def _catch_up(self) -> None:
        """With what a script has assigned since the trainer was built."""
        self.args.validate()
        checks.settled_settings_are_unchanged(self._first_settings, own_values(self.args))
        self._apply_settings()
        self._name_idle_settings()
        if self.model is not self._adopted:
            self._adopt(self.model)

    def _name_idle_settings(self) -> None:
        for note in (it for it in notes_on_unused(self.args) if it not in self._named_as_idle):
            log.info(note)
            self._named_as_idle.append(note)

    def _apply_settings(self) -> None:
        self._processes.set_timeout(self.args.ddp_timeout)
        if self.args.log_level != "passive" and self._processes.is_main:
            logging.getLogger("truestep").setLevel(self.args.get_process_log_level())

    def _place(self, model: Any) -> None:
        device, found = self._precision.device, {weight.device for weight in model.parameters()}
        place(model, self._processes, device, in_shards=self.args._is_sharded)
        if left := [
            str(it) for it in found if it.type != "cpu" and (it.type, it.index or 0) != (device.type, device.index or 0)
        ]:
            log.warning(
                f"The model was moved from {' and '.join(sorted(left))} to {device}, where this process trains."
            )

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
    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval", **generation: Any
    ) -> dict[str, Any]:
        """The loss and metrics of a dataset, of each in a dict of datasets, or by default of `eval_dataset`."""
        self._catch_up()
        if eval_dataset is None and not self._eval_sets:
            raise InputError("There is nothing to evaluate: pass an eval_dataset, here or to the trainer.")
        if isinstance(eval_dataset, str) and eval_dataset in self._eval_sets:
            eval_sets = {"": self._eval_sets[eval_dataset]}
        else:
            eval_sets = self._eval_sets if eval_dataset is None else self._named_sets(eval_dataset)
        self._open_trackers()
        self._answer_sample_prompts()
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

        Dropout is off, as is autocast unless frozen weights are held in bf16. Nothing in the model changes.
        """
        self._catch_up()
        reshard(self.model)
        with seeded(0):
            examples = self._training_examples.sample(self.args._step_size)
        return verified(self.model, list(self._ways(examples)), prints=self._processes.is_main)

    def log(self, logs: Mapping[str, Any], start_time: float | None = None) -> None:
        """Add a row to `state.log_history`, `metrics.jsonl` and the trackers."""
        figures = plain(logs) | {"epoch": self.state.epoch}
        row = figures | {"step": self.state.global_step}
        self.state.log_history.append(row)
        self._output.files.append(row)
        show_row(row)
        self._open_trackers()
        self._session.send(lambda tracker: tracker.log(row))
        self._callbacks.emit("on_log", logs=figures)

    def save_model(self, output_dir: str | os.PathLike[str] | None = None, _internal_call: bool = False) -> None:
        """Write the model, its tokenizer and its card for `from_pretrained`, by default to `args.output_dir`.

        With `args.push_to_hub` they are uploaded too, unless transformers' `_internal_call` is set.
        """
        self._save_to(folder := Path(output_dir).expanduser() if output_dir else self.args._folder)
        if self.args.push_to_hub and not _internal_call:
            self._upload(folder, "Save the model")

    def close(self) -> None:
        """Wait for uploads, and finish this trainer's tracker runs, which exit and the next trainer's start do too."""
        self._publisher.finish()
        self._session.close()

    def _save_to(self, folder: Path) -> None:
        restore_cache(self.model)
        self._output.saver.may_overwrite = self.args.overwrite_output_dir
        with self._display.tidy():
            self._output.save_model(folder, self.model, self._tokenizer_to_save)
        self._publisher.write_card(folder)
        if beside := trained_beside_the_adapter(self.model):
            log.warning(
                f"{first_few(beside, ', ', shown=2)} were trained outside the adapter, so PEFT will not load them. "
                "They are in beside_adapter.safetensors; modules_to_save would make them part of the adapter."
            )
        log.info(f"Saved the model to {folder}.")

    def _upload(self, folder: Path, message: str, **options: Any) -> Any:
        self._callbacks.emit("on_push_begin")
        return self._publisher.upload(self.args, self._saved_in(folder), message, **options)

    def _saved_in(self, folder: Path) -> Saved:
        """Where the trainer has no tokenizer, the script may have saved one itself."""
        scripts = tokenizer_files(folder) if self._tokenizer_to_save is None and self._processes.is_main else ()
        return Saved(folder, sorted({*self._output.model_files, *scripts}))

    @property
    def _training_examples(self) -> ExampleSet:
        if self._train_set is None:
            raise InputError("There is nothing to train on: the trainer was given no train_dataset.")
        return self._train_set

    def _open_folder(self) -> None:
        self._output = Output(self.args._folder, self._processes, may_overwrite=self.args.overwrite_output_dir)

    def _begin_state(self, state: TrainerState) -> None:
        self._answered_at = self._back_at = None
        state.is_world_process_zero = self._processes.is_main
        state.is_local_process_zero = self._processes.local_rank == 0
        self._callbacks.state, self._callbacks.control = state, TrainerControl()

    def _published(self, figures: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        """Rank 0's, so that all decide alike on the best model, the schedule and stopping."""
        named = {name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": it for name, it in figures.items()}
        return self._processes.from_main("the metrics", lambda: plain(named))

    def _what_callbacks_see(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("model", "processing_class", "optimizer", "lr_scheduler")}

    def _named_sets(self, dataset: Any) -> dict[str, ExampleSet]:
        if not isinstance(dataset, Mapping):
            return {"": self._examples(dataset, "eval_dataset", "eval")}
        return {name: self._examples(part, f"eval_dataset[{name!r}]", "eval") for name, part in dataset.items()}

    def _timetable(self) -> Schedule:
        settle_metric(self.args)
        checks.evaluation_has_data(self.args, list(self._eval_sets))
        checks.metric_exists(self.args, list(self._eval_sets), self._metric_names())
        timetable = Schedule.of(self.args, self._training_examples.count)
        check_schedule(self.args, timetable.total_steps)
        check_optimizer_is_there(self.args)
        return timetable

    def _record(self, **facts: Any) -> dict[str, Any]:
        sets = {"train": self._train_set} | {f"eval {name}".strip(): it for name, it in self._eval_sets.items()}
        own = {"trainer": type(self).__name__, "processes": self._processes.size, "data": about_data(sets)}
        return record_of(self.args, **own, **about_model(self.model), **facts)

    def _describe_to_trackers(self, record: dict[str, Any]) -> None:
        self._session.send(lambda tracker: tracker.start(record))

    def _open_trackers(self) -> None:
        if not self._session.is_open:
            self._session.open()
            self._describe_to_trackers(self._record())

    def _answer_sample_prompts(self) -> None:
        """Once for any one step."""
        args, step = self.args, self.state.global_step
        if not args.sample_prompts or self._answered_at == step:
            return
        self._answered_at = step
        if self._processes.is_main:
            try:
                found = answers(
                    self.model, self.processing_class, args.sample_prompts, args.sample_max_new_tokens, self._precision
                )
            except Exception as error:  # the model's own generation; samples are not worth a run
                log.warning(f"sample_prompts could not be answered: {one_line(error)}")
            else:
                self._output.files.note({"step": step, "samples": found})
                self._session.send(lambda tracker: tracker.samples(found, step))
        self._processes.gather("the end of the samples")
        reshard(self.model)

    def _feed(self, examples: ExampleSet, order: StepOrder, objective: Objective, batch_size: int) -> Loader:
        split = objective.split
        if self._memory_plan and isinstance(split, SequenceSplitter):
            split = replace(split, room=self._memory_plan.room)
        return Loader(examples, order, split, batch_size, self._processes, self._loader_options(objective))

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
        reshard(self.model)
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
