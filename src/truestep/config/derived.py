"""What scripts ask of `TrainingArguments` besides its fields, often before any trainer exists."""

import dataclasses
import enum
import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from truestep.config.base import without_token
from truestep.config.setters import Setters
from truestep.config.values import Choice, in_steps
from truestep.distributed.joining import join
from truestep.distributed.launch import choose_device, current_launch

if TYPE_CHECKING:
    import torch
    from transformers.training_args import ParallelMode

_ENUMS = ("eval_strategy", "logging_strategy", "save_strategy", "hub_strategy", "lr_scheduler_type", "optim")
_COUNTS = ("logging_steps", "eval_steps", "save_steps", "warmup_steps", "eval_delay", "ddp_timeout")


class ProcessState:
    """What scripts ask about their process, under the names of accelerate's `PartialState`."""

    def __init__(self, args: "DerivedProperties") -> None:
        self._args, launch = args, current_launch()
        self.num_processes, self.process_index, self.local_process_index = launch.size, launch.rank, launch.local_rank
        self.is_main_process, self.is_local_main_process = launch.rank == 0, launch.local_rank == 0

    @property
    def device(self) -> "torch.device":
        return choose_device(use_cpu=self._args.use_cpu)

    def print(self, *values: object, **options: Any) -> None:
        """Print on rank 0 only."""
        if self.is_main_process:
            print(*values, **options)

    def wait_for_everyone(self) -> None:
        join(self._args.ddp_timeout).gather("`wait_for_everyone`")

    def main_process_first(self) -> AbstractContextManager[None]:
        return self._first(False, "work")

    def local_main_process_first(self) -> AbstractContextManager[None]:
        return self._first(True, "work")

    @contextmanager
    def _first(self, on_each_host: bool, work: str) -> Iterator[None]:
        """Let the first process run the block before the others. Its failure is raised on those that wait."""
        processes, name = join(self._args.ddp_timeout), f"`main_process_first` ({work})"
        is_first = self.is_local_main_process if on_each_host else self.is_main_process
        with processes.calling(name):
            if not is_first:
                processes.gather(f"the turn in {name}")
            yield
            if is_first:
                processes.gather(f"the turn in {name}")


class DerivedProperties(Setters):
    default_optim = "adamw_torch_fused"
    deepspeed_plugin = fsdp_plugin_args = place_model_on_device = None
    _given_before: Mapping[str, object] = MappingProxyType({})
    """The settings that now follow from others, as they were given."""

    if TYPE_CHECKING:
        output_dir: str | None
        do_eval: bool
        report_to: list[Any] | None
        eval_strategy: str
        eval_steps: float | None
        logging_steps: float
        bf16: bool | None
        fp16: bool
        log_on_each_node: bool
        save_on_each_node: bool
        log_level: str
        log_level_replica: str
        per_device_train_batch_size: int
        per_device_eval_batch_size: int
        warmup_steps: float
        use_cpu: bool
        ddp_timeout: float

    else:  # or else a type checker would allow any attribute

        def __setattr__(self, name: str, value: object) -> None:
            if name in self._given_before:
                self._given_before = {key: it for key, it in self._given_before.items() if key != name}
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a copy or a pickle, in which a `Choice` has become plain text."""
        vars(self).update(state | {name: Choice(state[name]) for name in _ENUMS if type(state.get(name)) is str})

    def _read_as_in_transformers(self) -> None:
        self.output_dir = os.path.expanduser(self.output_dir or "trainer_output")
        self.do_eval |= self.eval_strategy != "no"
        self.debug: list[str] = []
        # True is what happens anyway, but a copy of transformers' `compute_loss` would then scale the loss.
        if vars(self).get("average_tokens_across_devices") is True:
            self.average_tokens_across_devices = None
        if self.report_to == ["none"]:
            self.report_to = []
        for name in _ENUMS:
            setattr(self, name, Choice(getattr(self, name)))
        for name in _COUNTS:
            if (count := getattr(self, name)) is not None and count % 1 == 0:
                setattr(self, name, int(count))
        if self.eval_strategy == "steps" and not self.eval_steps:
            self._derive("eval_steps", self.logging_steps)
        if self.use_cpu:
            self._derive("dataloader_pin_memory", False)
        if isinstance(counts := vars(self).get("include_num_input_tokens_seen"), bool):
            self.include_num_input_tokens_seen = "all" if counts else "no"

    def _derive(self, name: str, value: object) -> None:
        """Give a setting the value that follows from others, until those change or a script assigns it."""
        self._given_before = {**self._given_before, name: getattr(self, name)}
        vars(self)[name] = value

    @property
    def distributed_state(self) -> ProcessState:
        return ProcessState(self)

    @property
    def device(self) -> "torch.device":
        """The device that this process trains on."""
        return self.distributed_state.device

    @property
    def n_gpu(self) -> int:
        """The number of GPUs that this process uses, which is at most one."""
        return int(self.device.type != "cpu")

    @property
    def world_size(self) -> int:
        return self.distributed_state.num_processes

    @property
    def process_index(self) -> int:
        return self.distributed_state.process_index

    @property
    def local_process_index(self) -> int:
        return self.distributed_state.local_process_index

    @property
    def parallel_mode(self) -> "ParallelMode":
        from transformers.training_args import ParallelMode

        return ParallelMode.DISTRIBUTED if self.world_size > 1 else ParallelMode.NOT_PARALLEL

    @property
    def should_log(self) -> bool:
        return (self.local_process_index if self.log_on_each_node else self.process_index) == 0

    @property
    def should_save(self) -> bool:
        return (self.local_process_index if self.save_on_each_node else self.process_index) == 0

    @property
    def ddp_timeout_delta(self) -> timedelta:
        return timedelta(seconds=self.ddp_timeout)

    @property
    def mixed_precision(self) -> str:
        return vars(self).get("mixed_precision") or ("fp16" if self.fp16 else "bf16" if self.bf16 else "no")

    @mixed_precision.setter
    def mixed_precision(self, value: str) -> None:
        """Keep what a subclass assigns, as one with a field of this name does."""
        vars(self)["mixed_precision"] = value

    @property
    def train_batch_size(self) -> int:
        return self.per_device_train_batch_size

    @property
    def eval_batch_size(self) -> int:
        return self.per_device_eval_batch_size

    def get_process_log_level(self) -> int:
        """Return the level for this process's loggers; for `passive`, the one that transformers is at."""
        name = self.log_level if self.should_log else self.log_level_replica
        if name == "passive":
            from transformers.utils.logging import get_verbosity

            return get_verbosity()
        return logging.DEBUG if name == "detail" else logging.getLevelNamesMapping()[name.upper()]

    def get_warmup_steps(self, num_training_steps: int) -> int:
        """Return the number of warm-up steps in a run of `num_training_steps`."""
        return in_steps(self.warmup_steps, num_training_steps)

    def main_process_first(self, local: bool = True, desc: str = "work") -> AbstractContextManager[None]:
        """Run a block on the first process (with `local`, of each host), then on the rest. Errors call it `desc`."""
        return self.distributed_state._first(local, desc)

    def to_dict(self) -> dict[str, Any]:
        """Return the settings, with those of a subclass but no hub token. The class takes them back as keywords."""
        names = [it.name for it in dataclasses.fields(self) if it.init and it.name not in self._upstream_settings]
        values = {name: without_token(getattr(self, name)) for name in names} | {"hub_token": None}
        return {name: _by_name(value) for name, value in values.items()}

    def to_json_string(self) -> str:
        """Return `to_dict()` as JSON."""
        return json.dumps(self.to_dict(), indent=2, default=str)

    def to_sanitized_dict(self) -> dict[str, int | float | str]:
        """Return `to_dict()` with only numbers and text, as trackers want it."""
        values = self.to_dict() | {"train_batch_size": self.train_batch_size, "eval_batch_size": self.eval_batch_size}
        return {name: it if isinstance(it, int | float | str) else str(it) for name, it in values.items()}


def _by_name(value: object) -> object:
    """Replace each dtype and each member of an enum by its name in a recipe."""
    if isinstance(value, dict):
        return {key: _by_name(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_by_name(part) for part in value]
    if isinstance(value, enum.Enum):
        return value.value
    return str(value).removeprefix("torch.") if type(value).__name__ == "dtype" else value
