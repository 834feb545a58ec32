"""`metrics.jsonl`: the rows of `log_history`, each on disk as soon as it is logged."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path

log = logging.getLogger(__name__)


class MetricsFile:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "metrics.jsonl"
        # Merely evaluating a model must not add to the record of the run that trained it.
        self._is_ours = not os.path.exists(self._path)
        self._has_failed = False

    def restart(self) -> None:
        self._is_ours = True
        self._write("w", "")

    def append(self, row: Mapping[str, float]) -> None:
        if self._is_ours:
            self._write("a", json.dumps(row) + "\n")

    def _write(self, mode: str, text: str) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open(mode, encoding="utf-8") as file:
                file.write(text)
        except OSError as error:  # a log is not worth a run
            if not self._has_failed:
                log.warning(f"{self._path} cannot be written ({error.strerror}); state.log_history has every row.")
            self._has_failed = True
