"""Reading a user's stream, and going back to a place in it through its `state_dict` and `load_state_dict`."""

import copy
import logging
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, Self, TypedDict

from truestep.data.stream_state import remembers_more
from truestep.distributed.agreement import digest
from truestep.randomness import random_state, set_random_state

log = logging.getLogger(__name__)

_ROWS_BETWEEN_MARKS, _ROWS_COMPARED = 64, 16


class Mark(TypedDict):
    """A place between two rows. The keys are part of the checkpoint format."""

    row: int
    """How many rows come before it."""
    state: Any
    random: dict[str, Any]
    following: list[str]
    """Digests of the next rows. A state is trusted only if it gives these again, as many streams' do not."""


class Cursor:
    """Iterates over one pass of a stream at a time, and marks its place as it goes."""

    def __init__(self, stream: Any, name: str) -> None:
        self._stream, self._name = stream, name
        self._is_of_datasets = hasattr(stream, "_starting_state_dict")
        self._can_mark = False
        if hasattr(stream, "load_state_dict") and not remembers_more(getattr(stream, "_ex_iterable", None)):
            with suppress(Exception):  # a stream need not have a working `state_dict` to be trained on
                self._start = stream._starting_state_dict if self._is_of_datasets else self._state()
                self._can_mark = True
        self._rows: Iterator[Any] | None = None
        self._loaded: Mark | None = None
        self._newest: Mark | None = None
        self._first_random: str | None = None
        self.mark: Mark | None = None
        """The latest mark whose following rows are known."""
        self.count = 0
        """How many rows of the pass come before the next one."""

    def restart(self, epoch: int) -> None:
        if hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(epoch)
        self._rows, self._newest, self.mark, self.count = None, None, None, 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._rows is None:
            self._first_random = digest(random_state())
            self._rows = self._from_the_start()
        if self._can_mark and self.count and self.count % _ROWS_BETWEEN_MARKS == 0 and not self._is_at_loaded_mark:
            with suppress(Exception):
                self._newest = Mark(row=self.count, state=self._state(), random=random_state(), following=[])
        row = next(self._rows)
        self.count += 1
        if mark := self._newest:
            mark["following"].append(digest(row))
            if len(mark["following"]) == _ROWS_COMPARED:
                self._newest = None
                if self._is_of_datasets and digest(random_state()) != self._first_random:
                    # It would run its shard or batch again up to the mark, and so draw other numbers after it.
                    self._can_mark, self.mark = False, None
                elif len(set(mark["following"])) > 1:  # rows that all look alike would confirm any place
                    self.mark = mark
        return row

    def jump(self, mark: Mark) -> bool:
        """Go on from a mark. If that fails, the pass is lost and must be restarted."""
        if not self._can_mark:
            return False
        self._rows, following = None, []  # which ends the reading so far, whose threads would change the state
        with suppress(Exception):  # an error that is not the state's fault comes again when the rows are skipped
            self._stream.load_state_dict(copy.deepcopy(mark["state"]))
            set_random_state(mark["random"])
            rows = iter(self._stream)
            following = list(islice(rows, len(mark["following"])))
        is_same = list(map(digest, following)) == mark["following"]
        if self._is_of_datasets or not is_same:  # `datasets` would begin there whenever it is read again
            self._stream.load_state_dict(copy.deepcopy(self._start))
        if not is_same:
            log.warning(f"{self._name}: its saved state does not give the rows that came next, so it is not used.")
            return False
        log.info(f"{self._name}: going on from its saved place, after {mark['row']:,} rows.")
        self._rows, self._newest, self.count = chain(following, rows), None, mark["row"]
        self.mark = self._loaded = mark
        self._first_random = digest(random_state())
        return True

    @property
    def _is_at_loaded_mark(self) -> bool:
        """Whether the next rows have been read already, so that the stream's state is ahead of them."""
        return self.mark is not None and self.mark["row"] == self.count

    def _from_the_start(self) -> Iterator[Any]:
        """Begin a pass, also of a stream that begins every pass at the state that it was last given."""
        rows, loaded, self._loaded = iter(self._stream), self._loaded, None
        if loaded is None:
            return rows
        first = list(islice(rows, 1))
        if list(map(digest, first)) != loaded["following"][:1]:
            return chain(first, rows)
        self._stream.load_state_dict(copy.deepcopy(self._start))
        return iter(self._stream)

    def _state(self) -> Any:
        return copy.deepcopy(self._stream.state_dict())
