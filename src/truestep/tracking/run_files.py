"""A run's record: `metrics.jsonl`, each row on disk as soon as it is logged, and `run.json`."""

import json
import logging
import math
import os
import platform
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

_FORMAT_VERSION = 1


class RunFiles:
    def __init__(self, folder: Path, *, writes: bool) -> None:
        self._folder, self._writes = folder, writes
        # Merely evaluating a model must not add to the record of the run that trained it.
        self._is_ours = not os.path.exists(folder / "metrics.jsonl")
        self._has_failed = False

    def begin(self, settings: Mapping[str, Any], findings: Mapping[str, Any]) -> None:
        self._is_ours = True
        versions = {"python": platform.python_version()} | {
            n: version(n) for n in ("truestep", "torch", "transformers")
        }
        record = {"format_version": _FORMAT_VERSION, "versions": versions, "settings": settings, **findings}
        self._write("run.json", "w", json.dumps(as_json(record), indent=2) + "\n")
        self._write("metrics.jsonl", "w", "")

    def append(self, row: Mapping[str, Any]) -> None:
        if self._is_ours:
            self._write("metrics.jsonl", "a", json.dumps(as_json(row)) + "\n")

    def _write(self, name: str, mode: str, text: str) -> None:
        if not self._writes:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with open(self._folder / name, mode, encoding="utf-8") as file:
                file.write(text)
        except OSError as error:  # a log is not worth a run
            if not self._has_failed:
                log.warning(
                    f"{self._folder / name} cannot be written ({error.strerror}); state.log_history has every row."
                )
            self._has_failed = True


def plain(value: Any) -> Any:
    """Tensors and NumPy's values as Python's own."""
    if isinstance(value, Mapping):
        return {name: plain(part) for name, part in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def as_json(value: Any) -> Any:
    """JSON has no NaN, and users' metrics and options can be any object."""
    if isinstance(value := plain(value), Mapping):
        return {str(name): as_json(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(part) for part in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if callable(value):  # its `str` has an address in it
        return getattr(value, "__qualname__", type(value).__name__)
    return value if isinstance(value, str | int | float | None) else str(value)
