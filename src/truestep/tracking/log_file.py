"""`train.log`: what truestep and transformers say, and the traceback of a crash."""

import logging
import time
import traceback
from collections import deque
from contextlib import suppress
from pathlib import Path

from truestep.tracking.console import printable


class LogFile(logging.Handler):
    """Writes `train.log`. It holds lines back until it has a folder, so that building a trainer writes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._path: Path | None = None
        self._waiting: deque[str] = deque(maxlen=10_000)
        self._last_error: BaseException | None = None

    def open_in(self, folder: Path) -> None:
        self._path = folder.absolute() / "train.log"
        self._flush()

    def emit(self, record: logging.LogRecord) -> None:
        self.write(f"{'warning: ' * (record.levelno >= logging.WARNING)}{record.getMessage()}")

    def write_error(self, error: BaseException) -> None:
        if error is not self._last_error:
            self._last_error = error
            self.write("".join(traceback.format_exception(error)).rstrip())

    def write(self, text: str) -> None:
        self._waiting.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {printable(text)}\n")
        self._flush()

    def _flush(self) -> None:
        if self._path:
            with suppress(OSError):  # a log is not worth a run
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                    file.writelines(self._waiting)
                self._waiting.clear()
