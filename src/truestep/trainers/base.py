"""The one trainer: it is given a task, and owns the settings, the data, logging and saving."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeAlias

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import TrainerControl, TrainerState, enable_full_determinism, set_seed
from transformers.trainer_utils import TrainOutput

from truestep.compat.adapted import AdaptedTask
from truestep.compat.callback_handler import DefaultCallbacks
from truestep.compat.host import as_one_class
from truestep.compat.optimizers import OptimizerMethods
from truestep.compat.overrides import (
    AROUND_THE_LOSS,
    OF_ANY_LOADER,
    OF_THE_TRAIN_LOADER,
    check_overrides_are_called,
    name_idle_overrides,
    overridden,
)
from truestep.compat.search import Search
from truestep.config.base import notes_on_unused, own_values
from truestep.config.training import RunArguments
from truestep.data.sampling import Sampler
from truestep.distributed.joining import join, on_all_processes
from truestep.engine.callbacks import Callback, Callbacks
from truestep.engine.optimizers import check_optimizer_settings
from truestep.engine.schedule import Schedule, settle_metric
from truestep.errors import InputError, one_line
from truestep.models.generation import align_special_tokens, restore_cache
from truestep.models.modes import overriding
from truestep.models.noise import embeddings_of
from truestep.models.precision import Precision, choose_precision
from truestep.parallel.placing import between_steps
from truestep.publishing.card import card_text
from truestep.publishing.publisher import Publisher
from truestep.randomness import seeded
from truestep.tasks.base import Context, Task
from truestep.tracking.console import show_messages
from truestep.tracking.progress import Display
from truestep.tracking.results import OTHER_DATA
from truestep.tracking.run_files import plain
from truestep.tracking.session import Session
from truestep.trainers import checks
from truestep.trainers.datasets import Datasets
from truestep.trainers.groups import GroupLog
from truestep.trainers.output import Output
from truestep.trainers.record import about_data, about_model, record_of
from truestep.trainers.run import Run
from truestep.trainers.sample_prompts import answers, check_can_answer
from truestep.trainers.saving import Saving
from truestep.trainers.verifying import verified

log = logging.getLogger(__name__)

ModelOrName: TypeAlias = nn.Module | str | os.PathLike[str]
Optimizers: TypeAlias = tuple[Optimizer | None, LRScheduler | None]
OptimizerClass: TypeAlias = tuple[type[Optimizer], dict[str, Any]]


@as_one_class
class BaseTrainer(Datasets, Saving, OptimizerMethods, Search):
    """Trains, evaluates and saves whatever its task says. `task` builds that from the trainer's `Context`."""

    _config_class: type[RunArguments] = RunArguments

    def __init__(
        self,
        task: Callable[[Context], Task[Any]],
        args: RunArguments | None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        processing_class: object = None,
        callbacks: Iterable[Callback] | None = None,
        optimizers: Optimizers = (None, None),
        optimizer_cls_and_kwargs: OptimizerClass | None = None,
    ) -> None:
        show_messages()
        if not isinstance(args := self._config_class() if args is None else args, self._config_class):
            found = f"{type(args).__module__}.{type(args).__name__}"
            raise InputError(f"args must be a truestep.{self._config_class.__name__}, not a {found}.")
        args.validate()
        self.args, self.processing_class, self._processes = args, processing_class, join()
        self._apply_settings()
        self._session = Session.claim(args, self._processes)  # first, since a sweep changes the settings
        checks.launch_is_honoured(args)
        check_overrides_are_called(self)
        self._take_optimizers(optimizers, optimizer_cls_and_kwargs)
        self._logged_as_unused: list[str] = []
        self._log_unused_settings()
        checks.settings_are_shared(args, self._processes)
        self._first_settings = own_values(args)
        self._answered_at: int | None = None
        """The step at which `sample_prompts` were last answered."""
        self._restored_step: int | None = None
        """The best step, once the weights have been put back to it."""
        self._callbacks = Callbacks(callbacks or (), args, self)
        self._default_callbacks = DefaultCallbacks(self._callbacks, has_bars=not args.disable_tqdm)
        self._display = Display(
            lambda: bool(self.args.disable_tqdm) or not self._processes.is_main,
            lambda: not self._default_callbacks.prints,
        )
        self._begin_state(TrainerState())
        self._context = Context(self, self._processes, self._choose_precision(), self._display, self._callbacks)
        self._groups = GroupLog(self)
        self._context.show_groups = self._groups.take
        self._publisher = Publisher(
            self._processes,
            lambda details: card_text(details, self._task.name, self.model, self.args, self.state, self._restored_step),
            is_card_overridden=type(self).create_model_card is not BaseTrainer.create_model_card,
            repository_name=args.hub_model_id,
        )
        self._output = Output(args, self._processes)
        if train_dataset is not None:
            self._output.check_writable()
        (enable_full_determinism if args.full_determinism else set_seed)(args.seed)

        # The data comes before the weights, so that a mistake in it or in the settings shows at once.
        self._task = task(self._context)
        self.train_dataset = self._through_prepare_dataset(train_dataset, "train")
        self.eval_dataset = self._through_prepare_dataset(eval_dataset, "eval")
        if train_dataset is not None:  # no override is called yet, since a subclass's constructor has not ended
            is_usual = not overridden(self, "_get_train_sampler", *OF_THE_TRAIN_LOADER, *OF_ANY_LOADER)
            self._check_evaluation()
            if is_usual:
                self._schedule(self._task.sampler(self._task.train_set))
        self._set_up()

    def _choose_precision(self) -> Precision:
        return choose_precision(self.args)

    def _set_up(self) -> None:
        """Load the weights. A plan for a run stops before this."""
        self._task.set_up()
        if self.args.sample_prompts:
            check_can_answer(self.model, self.processing_class)
        if self.args.neftune_noise_alpha:
            embeddings_of(self.model)
        self._callbacks.emit("on_init_end")

    @on_all_processes
    def train(
        self,
        resume_from_checkpoint: bool | str | os.PathLike[str] | None = None,
        trial: object = None,
        ignore_keys_for_eval: Sequence[str] | None = None,
    ) -> TrainOutput:
        """Train from the model's present weights, or from a checkpoint. The model is left in the mode in which it came.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the newest whole one in `output_dir`. True
                starts afresh if there is none at all. By default it is the setting of this name.
            trial: The trial of a `hyperparameter_search`, or a dict of settings to train with.
            ignore_keys_for_eval: As `ignore_keys` of `evaluate`, for the evaluations during this run.

        Returns:
            A `TrainOutput`, with `global_step`, `training_loss` and `metrics`. Call `save_model` to keep the model.

        Example:
            result = trainer.train(resume_from_checkpoint=True)
            print(result.global_step, result.training_loss)
        """
        during = (
            (self, "is_in_train", True),
            (self, "_ignored_in_evaluation", ignore_keys_for_eval),
            (self, "_hooked_loop", None),
        )
        with self._in_trial(trial), overriding(during):
            return self._train_in_its_folder(resume_from_checkpoint)

    def _train_in_its_folder(self, resume_from_checkpoint: bool | str | os.PathLike[str] | None) -> TrainOutput:
        self._take_assignments()
        check_overrides_are_called(self)
        name_idle_overrides(self)
        task = AdaptedTask(self)
        args, schedule, steps_before = self.args, self._schedule(task.sampler()), self.state.global_step
        wanted = args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        wanted = os.fspath(wanted) if isinstance(wanted, os.PathLike) else wanted or False
        checks.settings_are_shared(args, self._processes)
        with self._folder_taken(wanted) as checkpoint:
            if checkpoint and not steps_before:
                self._task.load_as(checkpoint.manifest.get("model", {}).get("class"))
                self._task.read_as(checkpoint.manifest["identity"].get("data", {}))
                self._task.lay_out_as(checkpoint)
            restore_cache(self.model)
            align_special_tokens(self.model, self.processing_class)
            self._session.open(checkpoint.manifest["trackers"] if checkpoint else None)
            with self._session.failing_on_error():
                run = Run(self, task, schedule, checkpoint)
                with ExitStack() as stack:
                    summary = run.build_loop(stack).run()
                run.finish(summary)
        return TrainOutput(self.state.global_step, summary["train_loss"], summary | {"epoch": self.state.epoch})

    @on_all_processes
    def evaluate(
        self,
        eval_dataset: object = None,
        ignore_keys: Sequence[str] | None = None,
        metric_key_prefix: str = "eval",
        **generation: Any,
    ) -> dict[str, Any]:
        """Compute, log and return the loss and the metrics of a dataset.

        Args:
            eval_dataset: A dataset, a dict of them, or the name of one of the trainer's. By default, all of those.
            ignore_keys: Outputs of the model that `compute_metrics` is not given.
            metric_key_prefix: What each metric's name starts with.
            generation: Options of `generate`, under `predict_with_generate`.

        Example:
            print(trainer.evaluate()["eval_loss"])
            print(trainer.evaluate("test.jsonl", metric_key_prefix="test")["test_loss"])
        """
        self._take_assignments()
        chosen = self._chosen_for_evaluation(eval_dataset)
        self._open_trackers()
        self._answer_sample_prompts()
        everything: dict[str, Any] = {}
        # An override may draw other rows for each of the run's own evaluations.
        is_the_runs = eval_dataset is None or bool(overridden(self, "evaluate"))
        with self._display.as_one_output():
            for name, (given, examples) in chosen.items():
                prefix = f"{metric_key_prefix}_{name}" if name else metric_key_prefix
                if examples is None:
                    loader = self.get_eval_dataloader(given)
                    metrics = self._through_the_loop(loader, "Evaluation", ignore_keys, prefix, generation).metrics
                else:
                    self._show_callbacks("eval_dataloader", partial(self.get_eval_dataloader, given))
                    figures = self._task.evaluate(examples, ignore_keys, self._generation_options(generation))
                    metrics = self._published(figures, prefix)
                metrics["epoch"] = self.state.epoch
                with overriding([(self, "_other_data", self._number_of(given, examples, prefix, is_the_runs))]):
                    self.log(metrics)
                self._callbacks.emit("on_evaluate", metrics=metrics)
                everything |= metrics
        return everything

    @on_all_processes
    def verify(self) -> list[dict[str, Any]]:
        """Check on this model and data that splitting a step, and the fast path, leave its gradient unchanged.

        Dropout is off, as is autocast unless frozen weights are held in bf16. Nothing in the model changes.

        Returns:
            The rows of the table that it prints, one for each way to compute the step: dicts of `name`,
            `micro_batches`, `loss`, `loss_gap`, `gradient_gap` and `same`.

        Example:
            for row in trainer.verify():
                print(row["name"], row["gradient_gap"])
        """
        self._take_assignments()
        if left_out := overridden(self, "training_step", "get_train_dataloader", *AROUND_THE_LOSS):
            log.warning(f"verify compares the loss on rows of train_dataset, without your {' and '.join(left_out)}.")
        if self._context.train_set is None and self._train_dataset is not None:
            self._context.train_set = self._task.examples(self._train_dataset, "train_dataset", "train")
        with seeded(0), between_steps(self.model):
            examples = self._task.trial_step()
        return verified(self.model, list(self._task.variants(examples)), prints=self._processes.is_main)

    def log(self, logs: Mapping[str, Any], start_time: float | None = None) -> None:
        """Add a row to `state.log_history`, `metrics.jsonl` and the trackers.

        Args:
            logs: The figures, by name. The step and the epoch are added.
            start_time: Not used; overrides that were written for transformers pass it on.

        Example:
            trainer.log({"bleu": 31.2})
        """
        figures = plain(logs := self._with_own_metrics(logs)) | {"epoch": self.state.epoch}
        if isinstance(logs, dict):  # as in transformers, where an override's metrics come back with it
            logs["epoch"] = self.state.epoch
        row = figures | {"step": self.state.global_step}
        marked = row | {OTHER_DATA: self._other_data} if self._other_data else row
        self.state.log_history.append(marked)
        self._output.files.append(marked)
        if self._default_callbacks.prints:
            self._display.show_row(marked)
        self._open_trackers()
        self._session.send(lambda tracker: tracker.log(row))
        self._groups.log(row)
        self._callbacks.emit("on_log", logs=figures)

    def close(self) -> None:
        """Wait for uploads, and finish the trackers' runs. Exit, or the start of another trainer, does that too."""
        self._publisher.finish()
        self._session.close()

    @property
    def state(self) -> TrainerState:
        return self._callbacks.state

    @state.setter
    def state(self, state: TrainerState) -> None:
        self._callbacks.state = state

    def _take_assignments(self) -> None:
        """Take in what a script has assigned since the trainer was built."""
        self._take_assigned_attributes()
        self.args.validate()
        checks.settled_settings_are_unchanged(self._first_settings, own_values(self.args))
        self._apply_settings()
        self._log_unused_settings()
        if self.model is not self._task.attached:
            self._task.attach_model(self.model)

    def _log_unused_settings(self) -> None:
        for note in (it for it in notes_on_unused(self.args) if it not in self._logged_as_unused):
            log.info(note)
            self._logged_as_unused.append(note)

    def _apply_settings(self) -> None:
        self._processes.set_timeout(self.args.ddp_timeout)
        if self.args.log_level != "passive" and self._processes.is_main:
            logging.getLogger("truestep").setLevel(self.args.get_process_log_level())

    def _schedule(self, sampler: Sampler) -> Schedule:
        self._check_evaluation()
        schedule = self._default_callbacks.schedule_class(self.args, sampler)
        check_optimizer_settings(self.args, schedule.total_steps)
        return schedule

    def _check_evaluation(self) -> None:
        settle_metric(self.args)
        names, is_own = self._eval_set_names, overridden(self, "evaluate")
        # An override may evaluate anything, under any names.
        metrics = None if is_own or self._evaluates_by_loader("get_eval_dataloader") else self._task.metric_names()
        checks.evaluation_fits(self.args, [""] if is_own else names, metrics)

    def _begin_state(self, state: TrainerState) -> None:
        self._describe_trial(state)
        self._answered_at = self._restored_step = None
        self._evaluated = {}
        state.is_world_process_zero = self.is_world_process_zero()
        state.is_local_process_zero = self.is_local_process_zero()
        self._callbacks.state, self._callbacks.control = state, TrainerControl()

    def _with_own_metrics(self, logs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Add to a row what a subclass has collected for it."""
        return logs

    def _generation_options(self, generation: dict[str, Any]) -> dict[str, Any]:
        """Select the options of generation that go to the task, which refuses any that it cannot use."""
        return generation

    def _published(self, figures: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        """Name the figures and share rank 0's, so that all decide alike on the best model and on stopping."""
        named = {name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": it for name, it in figures.items()}
        return self._processes.from_main("the metrics", lambda: plain(named))

    def _record(self, **facts: object) -> dict[str, Any]:
        eval_sets = {f"eval {name}".strip(): it for name, it in self._context.eval_sets.items()}
        data = about_data({"train": self._context.train_set} | eval_sets)
        own = {"trainer": type(self).__name__, "processes": self._processes.size, "data": data}
        return record_of(self.args, **own, **about_model(self.model), **facts)

    def _open_trackers(self) -> None:
        if not self._session.is_open:
            self._session.open()
            record = self._record()
            self._session.send(lambda tracker: tracker.start(record))

    def _answer_sample_prompts(self) -> None:
        """Answer `sample_prompts`, unless that was done at this step."""
        args, step = self.args, self.state.global_step
        if not args.sample_prompts or self._answered_at == step:
            return
        self._answered_at = step
        with between_steps(self.model):
            if self._processes.is_main:
                try:
                    found = answers(self.model, self.processing_class, args, self._context.precision)
                except Exception as error:  # the model's own generation; samples are not worth a run
                    log.warning(f"sample_prompts could not be answered: {one_line(error)}")
                else:
                    self._output.files.note({"step": self._restored_step or step, "samples": found})
                    self._session.send(lambda tracker: tracker.samples(found, step))
            self._processes.gather("the end of the samples")
