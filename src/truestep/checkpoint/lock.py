"""One job at a time in a folder. The system drops the lock of a job that is killed."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from truestep.errors import InputError

log = logging.getLogger(__name__)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock, which a process may take again. Its loader workers, which outlive a kill, get none."""
    path = folder.resolve() / ".lock"
    lock = FileLock(path, blocking=False, thread_local=False, is_singleton=True, on_acquired=_sign)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock)
        except Timeout:
            holder = "unknown"
            with suppress(OSError):  # it may have ended just now
                holder = path.read_text(errors="replace")[:200]
            raise InputError(f"output_dir {path.parent} is in use by another job ({holder}).") from None
        except OSError as error:
            if error.filename:  # the file cannot be opened, and may be another user's
                raise
            log.warning(f"{path.parent} cannot be locked ({error.strerror}), so a second job would go unnoticed.")
        try:
            yield
        finally:
            if lock.lock_counter <= 1:
                with suppress(OSError):
                    path.unlink()


def _sign(descriptor: int) -> None:
    with suppress(OSError):
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
