"""What scripts ask of `TrainingArguments` besides its fields, often before any trainer exists."""

import dataclasses
import enum
import json
import logging
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from truestep.config.base import without_token
from truestep.config.process_state import ProcessState
from truestep.config.values import in_steps

if TYPE_CHECKING:
    import torch


class DerivedProperties:
    if TYPE_CHECKING:
        log_level: str
        log_level_replica: str
        per_device_train_batch_size: int
        per_device_eval_batch_size: int
        warmup_steps: float

    @property
    def distributed_state(self) -> ProcessState:
        return ProcessState(self)

    @property
    def device(self) -> "torch.device":
        """The one that this process trains on."""
        return self.distributed_state.device

    @property
    def n_gpu(self) -> int:
        """Of this process, which never uses more than one."""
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
    def parallel_mode(self) -> Any:
        from transformers.training_args import ParallelMode

        return ParallelMode.DISTRIBUTED if self.world_size > 1 else ParallelMode.NOT_PARALLEL

    @property
    def should_log(self) -> bool:
        return self.process_index == 0

    @property
    def should_save(self) -> bool:
        return self.process_index == 0

    @property
    def train_batch_size(self) -> int:
        return self.per_device_train_batch_size

    @property
    def eval_batch_size(self) -> int:
        return self.per_device_eval_batch_size

    def get_process_log_level(self) -> int:
        """The level for this process's loggers; for `passive`, the one that transformers is at."""
        name = self.log_level if self.should_log else self.log_level_replica
        if name == "passive":
            from transformers.utils.logging import get_verbosity

            return get_verbosity()
        return logging.DEBUG if name == "detail" else logging.getLevelNamesMapping()[name.upper()]

    def get_warmup_steps(self, num_training_steps: int) -> int:
        return in_steps(self.warmup_steps, num_training_steps)

    def main_process_first(self, local: bool = True, desc: str = "work") -> AbstractContextManager[None]:
        """The other processes run the block when the first has: the first of each host, or without `local` of all."""
        return self.distributed_state._first(local, desc)

    def to_dict(self) -> dict[str, Any]:
        """The settings, with those of a subclass, but no hub token. The class takes them back as keywords."""
        settings: Any = self
        values = {
            field.name: without_token(getattr(self, field.name))
            for field in dataclasses.fields(settings)
            if field.init and field.name not in settings._upstream_settings
        }
        return {name: it.value if isinstance(it, enum.Enum) else it for name, it in values.items()} | {
            "hub_token": None
        }

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2, default=str)

    def to_sanitized_dict(self) -> dict[str, Any]:
        """With only numbers and text, as trackers want it."""
        return {name: it if isinstance(it, int | float | str) else str(it) for name, it in self.to_dict().items()}
