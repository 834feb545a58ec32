"""A dataset without an index: its passes, and the bookmarks from which a resumed run goes on."""

from collections import deque
from collections.abc import Iterable, Iterator, Sized
from itertools import count, islice
from typing import Any, NotRequired, TypedDict

from truestep.data.cursor import Cursor, Mark
from truestep.data.encoding.statistics import DataStatistics
from truestep.data.rows import Row, place_in_list
from truestep.data.sampling import StepOrder
from truestep.errors import InputError
from truestep.randomness import Draws


class Bookmark(TypedDict):
    """A point from which a pass can go on, whatever the number of ranks. The keys are part of the checkpoint format."""

    epoch: int
    examples: int
    """How many examples the pass had given."""
    rows: int
    """How many rows can be passed over without being looked at."""
    mark: Mark | None
    """A place in the stream that is not after those."""
    dropped: NotRequired[int]
    """How many examples of the next rows, as they are before packing, are among those given."""
    statistics: NotRequired[dict[str, Any]]


class Pass:
    """One pass over a stream, with random numbers of its own, so that a stream shuffles itself alike on all ranks."""

    def __init__(self, cursor: Cursor, name: str, seed: int, epoch: int) -> None:
        cursor.restart(epoch)
        self._cursor, self._name, self._epoch, self._draws = cursor, name, epoch, Draws(seed, epoch)
        self._examples: Iterator[Any] = (Row(it, f"{name}, {place_in_list(cursor.count - 1)}") for it in cursor)
        self.given = 0
        self.held: list[Any] = []
        """The last of the examples given, which were only looked at and are yet to be trained on."""

    @property
    def rows(self) -> int:
        """How many rows the pass has taken."""
        return self._cursor.count

    @property
    def bookmark(self) -> Bookmark | None:
        mark = self._cursor.mark
        return mark and Bookmark(epoch=self._epoch, examples=mark["row"], rows=mark["row"], mark=mark)

    def peek(self, size: int) -> list[Any]:
        with self._draws.resumed():
            found = list(islice(self._examples, max(0, size - len(self.held))))
        self.held += found
        self.given += len(found)
        return self.held[:size]

    def take(self, size: int) -> list[Any]:
        taken = self.peek(size)
        del self.held[:size]
        return taken

    def go_to(self, bookmark: Bookmark) -> bool:
        """Move on to a bookmark. If its mark proves wrong, the pass is lost."""
        with self._draws.resumed():
            if not self._pass_over(bookmark):
                return False
        self.given, self.held = bookmark["examples"], []
        return True

    def _pass_over(self, bookmark: Bookmark) -> bool:
        if mark := bookmark["mark"]:
            return self._cursor.jump(mark)
        deque(islice(self._cursor, bookmark["rows"] - self.rows), maxlen=0)
        return True


class Streamed:
    """A user's stream, read in its own order by each training process."""

    def __init__(self, dataset: Iterable[Any], name: str, seed: int) -> None:
        self._cursor, self._name, self._seed = Cursor(dataset, name), name, seed
        self.count = len(dataset) if isinstance(dataset, Sized) else None
        self.is_fixed = False
        self.summary: dict[str, Any] | None = None
        self.statistics: DataStatistics | None = None
        self._sampled: Pass | None = None

        self._opening: list[Any] = []
        """The first rows of a pass that is under way, from which reading more would take rows."""

    def selections(
        self, order: StepOrder, epoch: int, start: int = 0, bookmark: Bookmark | None = None
    ) -> Iterator[tuple[list[Any], Bookmark | None]]:
        """Yield the rows of each step of the epoch from position `start`, with a bookmark for resuming after it."""
        current = self._sampled if self._sampled and epoch == 0 else self._begin(epoch)
        self._sampled, self._opening, size = None, list(current.held), order.step_size
        try:
            current = self._skipped(current, epoch, start * size, bookmark)
            for position in count(start):
                if len(selection := current.take(size)) < (size if order.drop_last else 1):
                    if position == 0:
                        raise InputError(f"{self._name} gave no step's worth of rows in epoch {epoch + 1}.")
                    return
                if len(self._opening) < len(selection):
                    self._opening = list(selection)
                yield selection, current.bookmark
        finally:
            self._opening = []

    @staticmethod
    def fetch(selection: list[Any]) -> list[Any]:
        return selection

    def sample(self, size: int) -> list[Any]:
        """Read the first rows. They are kept for the next pass, as a stream may not give them twice."""
        if self._opening:
            return self._opening[:size]
        self._sampled = self._sampled or self._begin(0)
        head = self._sampled.peek(size)
        if not self._sampled.held:
            raise InputError(f"{self._name} is empty: it has no rows.")
        return head

    def _begin(self, epoch: int) -> Pass:
        return Pass(self._cursor, self._name, self._seed, epoch)

    def _skipped(self, current: Pass, epoch: int, examples: int, bookmark: Bookmark | None) -> Pass:
        """Return the pass, or a new one in its place, once so many of its examples are behind it."""
        fits = bookmark and bookmark["epoch"] == epoch and bookmark["examples"] <= examples
        if examples and bookmark and fits and bookmark["rows"] >= current.rows and not current.go_to(bookmark):
            current = self._begin(epoch)
            current.go_to(bookmark | {"mark": None})
        while (left := examples - current.given + len(current.held)) and current.take(min(left, 256)):
            pass
        return current
