"""What a tracker does, and the names that it gives to metrics."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from truestep.errors import InputError


class Tracker:
    name = "the tracker"

    def open(self, run_id: str | None) -> str | None:
        """Begin a run, or go on with the one that has this id, and return the id."""
        return None

    def start(self, config: Mapping[str, Any]) -> None:
        """Record what describes the run. It is called again when training begins, with what is known by then."""

    def log(self, row: Mapping[str, Any]) -> None:
        """Record a row of `log_history`."""

    def watch(self, model: nn.Module, logging_steps: int) -> None: ...

    def samples(self, answers: Sequence[tuple[str, str]], step: int) -> None: ...

    def table(self, name: str, columns: Mapping[str, Sequence[Any]], step: int) -> None: ...

    def saved(self, folder: Path, *, is_checkpoint: bool) -> None: ...

    def finish(self, failed: bool) -> None: ...


class UsersTracker(Tracker):
    """Wraps a user's object with `log(row)`, and with `start(config)` and `finish(failed)` if it wants them."""

    def __init__(self, given: Any) -> None:
        if not callable(getattr(given, "log", None)):
            raise InputError(f"report_to takes names, a W&B run, and objects with a `log` method, not {given!r:.80}.")
        self._given, self.name = given, type(given).__name__

    def start(self, config: Mapping[str, Any]) -> None:
        getattr(self._given, "start", lambda _: None)(config)

    def log(self, row: Mapping[str, Any]) -> None:
        self._given.log(dict(row))

    def finish(self, failed: bool) -> None:
        getattr(self._given, "finish", lambda _: None)(failed)


def by_section(row: Mapping[str, Any]) -> dict[str, Any]:
    """Rename metrics as transformers does: `eval_loss` is `eval/loss`, and `loss` is `train/loss`."""
    names = {it: it.replace("_", "/", 1) if it.startswith(("eval_", "test_")) else f"train/{it}" for it in row}
    return {names[name]: value for name, value in row.items() if name != "step"}


def numbers_in(row: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in row.items() if isinstance(value, int | float)}
