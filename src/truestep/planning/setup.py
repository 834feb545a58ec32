"""A run as it is asked for, and its trainer up to the point at which weights would be loaded."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from truestep.config.language_model import LanguageModelArguments
from truestep.distributed.launch import planning_for
from truestep.errors import InputError
from truestep.models.precision import Precision
from truestep.trainers.base import BaseTrainer


@dataclass(frozen=True)
class Setup:
    trainer_class: type[BaseTrainer]
    model: str
    args: LanguageModelArguments
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The trainer's other arguments: its datasets, and any `peft_config`, `ref_model` and the like."""
    processes: int = 1

    @property
    def shards(self) -> int:
        """Into how many parts the models are cut."""
        return self.processes if self.args._shards else 1

    @cached_property
    def step_size(self) -> int:
        with planning_for(self.processes):
            return self.args._step_size

    def changed(self, processes: int | None = None, **changes: Any) -> "Setup":
        """Make a copy with other settings, or other arguments of the trainer."""
        args, arguments = copy.copy(self.args), dict(self.arguments)
        for name, value in changes.items():
            if hasattr(args, name):
                setattr(args, name, value)
            else:
                arguments[name] = value
        return replace(self, args=args, arguments=arguments, processes=processes or self.processes)

    def unloaded_trainer(self, precision: Precision) -> Any:
        """Build the trainer, which checks the settings and tokenises the data. Its `load` does the rest."""

        class Unloaded(self.trainer_class):  # type: ignore[name-defined]
            def _choose_precision(self) -> Precision:
                return precision

            def _set_up(self) -> None:
                pass

            def load(self) -> None:
                super()._set_up()
                _refuse_padded_batches(self._task)  # as for a model that has a loss of its own

        if self.shards > 1 and self.arguments.get("quantization_config"):
            raise InputError("fsdp cannot shard quantised weights. Train without it, under DDP.")
        trainer = Unloaded(self.model, args=self.args, **self.arguments)
        _refuse_padded_batches(trainer._task)
        return trainer


def _refuse_padded_batches(task: object) -> None:
    if reasons := getattr(task, "_reasons_to_pad", None):
        raise InputError(f"With {reasons}, a run takes padded batches with whole logits, for which no plan is made.")
