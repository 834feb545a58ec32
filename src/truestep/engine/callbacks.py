"""Calling transformers' `TrainerCallback` objects."""

from collections.abc import Iterable
from typing import Any

from transformers import TrainerControl, TrainerState

from truestep.config.training import TrainingArguments


class Callbacks:
    """Holds the state that callbacks see and the control flags that they may set."""

    def __init__(self, callbacks: Iterable[Any], args: TrainingArguments, model: Any, processing_class: Any) -> None:
        self._callbacks = [callback() if isinstance(callback, type) else callback for callback in callbacks]
        self._args = args
        self.state = TrainerState()
        self.control = TrainerControl()
        self.context = {"model": model, "processing_class": processing_class} | dict.fromkeys(
            ("optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader")
        )

    def emit(self, event: str, **details: Any) -> None:
        for callback in self._callbacks:
            handler = getattr(callback, event)
            self.control = handler(self._args, self.state, self.control, **self.context, **details) or self.control
