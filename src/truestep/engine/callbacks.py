"""Calling transformers' `TrainerCallback` objects."""

from collections.abc import Callable, Iterable
from typing import Any

from transformers import TrainerControl, TrainerState

from truestep.config.training import RunArguments
from truestep.processes.alone import Processes


class Callbacks:
    """Holds the state that callbacks see and the control flags that they may set."""

    def __init__(self, callbacks: Iterable[Any], args: RunArguments, context: Callable[[], dict[str, Any]]) -> None:
        self._callbacks = [callback() if isinstance(callback, type) else callback for callback in callbacks]
        self._args = args
        self._context = context
        self.state = TrainerState()
        self.control = TrainerControl()

    def agree(self, processes: Processes) -> None:
        """What a callback asks for on one process, as when its clock runs out, all of them do."""
        flags = [name for name in vars(self.control) if name.startswith("should_")]
        asked = processes.gather("the callbacks' requests", {name for name in flags if getattr(self.control, name)})
        for name in set.union(*asked):
            setattr(self.control, name, True)

    def emit(self, event: str, **details: Any) -> None:
        details |= self._context() | {"train_dataloader": None, "eval_dataloader": None}
        for callback in self._callbacks:
            self.control = getattr(callback, event)(self._args, self.state, self.control, **details) or self.control
