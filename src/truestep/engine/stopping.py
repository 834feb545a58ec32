"""SIGTERM and a first Ctrl-C, put off until the step is done and saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

from truestep.distributed.launch import current_launch


class Terminated(SystemExit):
    """Exits with the status that a shell gives a process which SIGTERM has ended."""


@dataclass
class StopRequest:
    number: int | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        is_possible = threading.current_thread() is threading.main_thread()
        wanted = [it for it in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(it) not in (signal.SIG_IGN, None)]
        before = {number: signal.signal(number, self._receive) for number in wanted if is_possible}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        if self.number:  # it came after the last look
            signal.raise_signal(self.number)

    def stop(self) -> NoReturn:
        raise KeyboardInterrupt if self.number == signal.SIGINT else Terminated(128 + signal.SIGTERM)

    def _receive(self, number: int, _: object) -> None:
        if self.number and number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self.number and current_launch().rank == 0:
            os.write(2, b"\ntruestep: stopping after this step, with a checkpoint. Ctrl-C stops at once.\n")
        self.number = number


def outlast_signals(_: int) -> None:
    """Keep a loader worker alive when a terminal or a scheduler signals all processes, as the step needs its rows."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_end_when_the_parent_says, args=(os.getppid(),), daemon=True).start()


def _end_when_the_parent_says(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)
