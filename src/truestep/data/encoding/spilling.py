"""A file that is written in order, and that moves into memory if its disk fills."""

import io
import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any


class SpillingFile(io.RawIOBase):
    """Closing it removes the file, unless `keep_as` has given that another name."""

    def __init__(self, path: Path) -> None:
        self._path, self._size, self.checksum = path, 0, 0
        self.error: OSError | None = None
        """Why it is in memory."""
        self._target: io.FileIO | io.BytesIO = io.BytesIO()
        try:
            self._target = io.FileIO(path, "x")
        except OSError as error:
            self.error = error

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.checksum = zlib.crc32(data, self.checksum)
        left = whole = memoryview(data).cast("B")
        while left:
            try:
                written = self._target.write(left)
                left, self._size = left[written:], self._size + written
            except OSError as error:
                self._move_to_memory(error)
        return len(whole)

    def keep_as(self, path: Path) -> bytes | None:
        """Rename the finished file. Returns its content instead, if that is in memory."""
        if not self.error:
            try:
                self._target.close()
                os.replace(self._path, path)
            except OSError as error:
                self._move_to_memory(error)
        return self._target.getvalue() if isinstance(self._target, io.BytesIO) else None

    def close(self) -> None:
        self._remove()
        super().close()

    def _move_to_memory(self, error: OSError) -> None:
        held = self._path.read_bytes()
        if len(held) < self._size:  # a network's file system may report a full disk after losing earlier writes
            raise error
        self._remove()
        self._target, self.error = io.BytesIO(held[: self._size]), error
        self._target.seek(self._size)

    def _remove(self) -> None:
        with suppress(OSError):
            self._target.close()
        with suppress(OSError):
            self._path.unlink()
