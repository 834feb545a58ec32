"""What scripts ask of `TrainingArguments` besides its fields, often before any trainer exists."""

import dataclasses
import enum
import json
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from truestep.config.base import Settings, without_token
from truestep.config.values import in_steps
from truestep.distributed.joining import join
from truestep.distributed.launch import choose_device, current_launch

if TYPE_CHECKING:
    import torch
    from transformers.training_args import ParallelMode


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


class DerivedProperties(Settings):
    if TYPE_CHECKING:
        log_level: str
        log_level_replica: str
        per_device_train_batch_size: int
        per_device_eval_batch_size: int
        warmup_steps: float
        use_cpu: bool
        ddp_timeout: float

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
        return self.process_index == 0

    should_save = should_log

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
        return {name: it.value if isinstance(it, enum.Enum) else it for name, it in values.items()}

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2, default=str)

    def to_sanitized_dict(self) -> dict[str, int | float | str]:
        """Return `to_dict()` with only numbers and text, as trackers want it."""
        return {name: it if isinstance(it, int | float | str) else str(it) for name, it in self.to_dict().items()}
