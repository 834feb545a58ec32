"""Calling a tracker so that its failing or stalling costs one warning, never the training."""

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue

from truestep.errors import one_line
from truestep.tracking.trackers.base import Tracker

log = logging.getLogger(__name__)

PATIENCE = 5.0  # seconds


class Guard:
    """Runs a tracker's calls in order on a thread. It waits for each, to land before the user's, unless one stalls."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self._calls: SimpleQueue[tuple[Callable[[Tracker], object], threading.Event] | None] = SimpleQueue()
        self._latest = threading.Event()
        self._latest.set()
        self._has_warned = False
        threading.Thread(target=self._work, name=f"truestep {tracker.name}", daemon=True).start()

    def call(self, act: Callable[[Tracker], object], patience: float | None = None) -> None:
        """Queue a call and wait for it. `patience` is the seconds to wait for one that may rightly take long."""
        if not self._latest.is_set():  # it is stalled
            patience = 0
        self._latest = threading.Event()
        self._calls.put((act, self._latest))
        if not self._latest.wait(PATIENCE if patience is None else patience):
            self._warn("does not answer")

    def finish(self, failed: bool, patience: float) -> None:
        """Wait for the calls that are left, as long as they keep ending, and then finish the tracker."""
        left = None
        while left != (left := self._calls.qsize()) and not self._latest.wait(6 * PATIENCE):
            pass
        if self._latest.is_set():
            self.call(lambda tracker: tracker.finish(failed), patience)
        else:
            log.warning(f"{self.tracker.name} has still not answered, so it misses about {left:,} rows.")
        self._calls.put(None)

    def _work(self) -> None:
        while call := self._calls.get():
            try:
                call[0](self.tracker)
            except Exception as error:
                self._warn(f"failed ({one_line(error)})")
            call[1].set()

    def _warn(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(f"{self.tracker.name} {what}. Training goes on, and metrics.jsonl has every row.")
