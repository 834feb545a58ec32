"""The contract between a trainer and what it trains."""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from torch import nn

from truestep.checkpoint.finding import Checkpoint
from truestep.config.training import RunArguments
from truestep.data.sampling import Sampler, StepOrder
from truestep.data.sets import ExampleSet, Use, fingerprint
from truestep.distributed.base import Processes
from truestep.distributed.exchange import Exchange
from truestep.engine import evaluation
from truestep.engine.callbacks import Callbacks
from truestep.engine.comparison import Variant
from truestep.engine.loader import Loader, Work
from truestep.engine.memory import MemoryPlan
from truestep.engine.schedule import Schedule
from truestep.engine.totals import figures
from truestep.errors import InputError
from truestep.models.adapters import check_adapted_once
from truestep.models.changes import being_placed
from truestep.models.precision import Precision
from truestep.objective import Objective
from truestep.parallel.placing import between_steps, place
from truestep.parallel.tensors import local
from truestep.randomness import isolated
from truestep.rollout.records import Groups
from truestep.tasks.router_loss import RouterLoss, router_loss_of
from truestep.tracking.progress import Display

if TYPE_CHECKING:
    from truestep.tasks.collated.task import CollatedTask

log = logging.getLogger(__name__)

Args = TypeVar("Args", bound=RunArguments)
Options = dict[str, Any]
Checkpointing = Callable[[], AbstractContextManager[None]]
"""Turns activation checkpointing on for a while."""


class Host(Protocol):
    """The trainer's public attributes. A script may assign them at any time, so a task keeps no copies."""

    args: Any
    model: Any
    processing_class: Any
    optimizer: Any


@dataclass
class Context:
    """What a trainer hands to its task."""

    trainer: Host
    processes: Processes
    precision: Precision
    display: Display
    callbacks: Callbacks
    train_set: ExampleSet | None = None
    eval_sets: dict[str, ExampleSet] = field(default_factory=dict)
    record: Callable[[dict[str, Any]], None] = lambda _: None
    """Adds to `run.json` what is found out during a run."""
    show_groups: Callable[[Groups], None] = lambda _: None
    """Takes sampled completions with their rewards, on every rank, for the report and the trackers."""
    exchange: Exchange = field(init=False)

    def __post_init__(self) -> None:
        self.exchange = Exchange(self.processes)


class Task(ABC, Generic[Args]):
    """Says what is trained. The trainer calls these methods, on every rank, in about the order of this class."""

    name = ""
    """The method's tag in the model card."""
    balances_experts = False
    """Whether a mixture of experts gets its router loss even if neither its config nor a setting asks for it."""

    def __init__(self, context: Context) -> None:
        """Check the settings. Weights load only in `set_up`, so that a mistake in the data shows at once."""
        self.context, self.processes, self.precision = context, context.processes, context.precision
        self.attached: nn.Module | None = None
        self.router_loss: RouterLoss | None = None

    @abstractmethod
    def examples(self, dataset: object, name: str, use: Use) -> ExampleSet:
        """Check a user's dataset, and make the examples of it. `name` is for messages."""

    def sampler(self, examples: ExampleSet) -> Sampler:
        """Choose the examples of each step."""
        args, count = self.args, examples.count
        shuffled = args.train_sampling_strategy == "random"
        order = StepOrder(count, args._step_size, args._order_seed, shuffled, args.dataloader_drop_last)
        if order.steps_per_epoch == 0:
            raise InputError(
                f"dataloader_drop_last leaves no step: there are {count} examples, and a step takes {order.step_size}."
            )
        return order

    def metric_names(self) -> Sequence[str] | None:
        """List an evaluation's metrics if they are known beforehand, to catch a misspelt `metric_for_best_model`."""
        return None

    @abstractmethod
    def set_up(self) -> None:
        """Load the model and whatever else is needed, such as a reference, and call `attach_model`."""

    def attach_model(self, model: nn.Module) -> None:
        """Put the model on its device and make it `trainer.model`, also after a script has assigned that."""
        check_adapted_once(model)
        with being_placed(model, local):
            self.place(model)
        coefficient, device = self.args.router_aux_loss_coef, self.precision.device
        with between_steps(model):
            self.router_loss = router_loss_of(model, coefficient, device, by_default=self.balances_experts)
        self.context.trainer.model = self.attached = model

    def load_as(self, class_name: str | None) -> None:
        """Load the model again if the run to resume had it as another class. Older checkpoints name none."""

    def read_as(self, data: Mapping[str, Any]) -> None:
        """Read the data as the run to resume did, if that was in an older way. `data` is its part of the identity."""

    def lay_out_as(self, checkpoint: Checkpoint) -> None:
        """Keep to the layout of the run to resume, where a faster one has been added since."""

    def prepare_run(self) -> None:
        """Make the model ready for a run, whichever objective that has."""

    @abstractmethod
    def begin_run(self) -> tuple[Objective, dict[str, Any]]:
        """Return the objective of a run, and what was found out in choosing it, for `run.json`."""

    def identity(self, checkpoint: Checkpoint | None) -> dict[str, dict[str, Any]]:
        """Describe what must be unchanged for a run to resume, by the names that `allow_changed` takes."""
        return {"data": fingerprint(self.train_set)}

    def before_steps(self, schedule: Schedule, checkpoint: Checkpoint | None) -> None:
        """Do the work that needs the model's first weights, before a checkpoint's replace them."""

    def plan_memory(self, stored: MemoryPlan | None, checkpointing: Checkpointing) -> MemoryPlan | None:
        """Fit the micro-batches to the free memory, or keep to the plan that a checkpoint has `stored`."""
        return None

    def collect(self, examples: list[Any], *, training: bool) -> list[Any]:
        """Turn the examples that a step has drawn into those that it trains on, as by sampling from the model.

        It runs once a step, after `on_step_begin` and outside any retry, and in evaluation and `verify` without
        `training`. Every rank is given the whole step, under the same random seed, and must return the same.
        """
        return examples

    def check_step(self, objective: Objective, work: Work, number: int) -> Objective:
        """Return the objective for step `number` and later ones: another, if what was measured no longer holds.

        It runs after `on_step_begin`, must leave the model and the random state as they were, and all ranks must agree.
        """
        return objective

    def after_step(self, step: int) -> None:
        """React to an update of the weights."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs, as tensors and plain values. A checkpoint keeps rank 0's."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""

    def add_to_checkpoint(self, folder: Path) -> None:
        """Write files that are too large for `state_dict`."""

    @abstractmethod
    def evaluate(self, examples: ExampleSet, ignore_keys: Sequence[str] | None, generation: Options) -> dict[str, Any]:
        """Compute the metrics of one evaluation, as a rule with `evaluate_objective`."""

    def on_batches(self, reason: str, *, training: bool) -> "CollatedTask":
        """Return the task that computes this one's loss on collated batches, which `reason` needs, or refuse."""
        raise InputError(f"{reason} needs collated batches, which {self.name or 'this task'} does not make.")

    def trial_step(self) -> list[Any]:
        """Give the examples of the step that `verify` computes."""
        return self.collect(self.train_set.sample(self.args._step_size), training=False)

    @abstractmethod
    def variants(self, examples: list[Any]) -> Iterator[Variant]:
        """Yield the variants of one step for `verify` to compare, the plainest first."""

    # The rest is for tasks to use.

    @property
    def args(self) -> Args:
        return self.context.trainer.args

    @property
    def model(self) -> nn.Module:
        return self.context.trainer.model

    @property
    def train_set(self) -> ExampleSet:
        if self.context.train_set is None:
            raise InputError("There is nothing to train on: the trainer was given no train_dataset.")
        return self.context.train_set

    @property
    def collects(self) -> bool:
        return type(self).collect is not Task.collect

    def place(self, model: nn.Module) -> None:
        """Put a model on this rank's device, whole or sharded as the settings say."""
        device, found = self.precision.device, {weight.device for weight in model.parameters()}
        place(model, self.processes, device, in_shards=self.args._is_sharded)
        here = device.type, device.index or 0
        if left := sorted(str(it) for it in found if it.type != "cpu" and (it.type, it.index or 0) != here):
            log.warning(f"The model was moved from {' and '.join(left)} to {device}, where this process trains.")

    def loader(self, examples: ExampleSet, sampler: Sampler, objective: Objective, *, training: bool) -> Loader:
        """Build the loader of a run or of an evaluation."""

        def collect(drawn: list[Any]) -> list[Any]:
            with between_steps(self.model):
                return self.collect(drawn, training=training)

        args, split = self.args, objective.splitter
        batch_size = args.per_device_train_batch_size if training else args.per_device_eval_batch_size
        has_work = split.runs_users_code or getattr(split, "images", None)
        names = ("num_workers", "prefetch_factor", "multiprocessing_context") if has_work else ()
        return Loader(
            *(examples, sampler, args._order_seed if training else args.seed, split, batch_size, self.processes),
            collect=collect if self.collects else None,
            worker_options={name: getattr(args, f"dataloader_{name}") for name in names},
        )

    def evaluate_objective(
        self,
        examples: ExampleSet,
        objective: Objective,
        group_size: int | None = None,
        on_part: Callable[[Work, list[Any]], None] = lambda *_: None,
    ) -> dict[str, Any]:
        """Average the objective's loss and metrics over a dataset. The random state of training is left as it was.

        `group_size` examples are split at a time: by default several batches, so that more prefixes are shared.
        """
        batch_size = self.args.per_device_eval_batch_size
        order = StepOrder(examples.count, group_size or 8 * batch_size * self.processes.size, self.args.seed, False)
        loader = replace(self.loader(examples, order, objective, training=False), rotates=True)
        return self.evaluate_parts(loader.epoch(0), examples.count, objective, on_part)

    def evaluate_parts(
        self, works: Iterable[Work], count: int | None, objective: Objective, on_part: Callable[[Work, list[Any]], None]
    ) -> dict[str, Any]:
        """Do the same for work that is cut already, and that holds `count` examples if that is known."""
        context, batch_size = self.context, self.args.per_device_eval_batch_size
        on_batch, started, seen = partial(context.callbacks.emit, "on_prediction_step"), time.perf_counter(), 0

        def parts(advance_bar: Callable[[int], None]) -> Iterator[Work]:
            nonlocal seen
            for work in works:
                yield work
                seen += work.example_count
                advance_bar(work.example_count)

        bar = context.display.bar("evaluating", count)
        with bar as advance, isolated(self.precision.device), between_steps(self.model):
            totals = evaluation.evaluate(self.model, objective, parts(advance), self.processes, on_batch, on_part)
        seconds = time.perf_counter() - started
        return ({} if totals.loss is None else {"loss": totals.loss}) | {
            **figures(totals.metrics, totals.extremes),
            "num_tokens": context.callbacks.state.num_input_tokens_seen,
            "runtime": seconds,
            "samples_per_second": seen / seconds,
            "steps_per_second": math.ceil(seen / batch_size) / seconds,
        }
