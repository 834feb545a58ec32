"""What the rest of truestep asks of a job's processes, as a job of one process answers it."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

from truestep.distributed.launch import Launch

T = TypeVar("T")


class Errand(Protocol):
    """Something that all processes must do at once when any asks for it."""

    def run(self, requests: list[Any], own: Any, *, is_alone: bool) -> None:
        """Serve the distinct `requests`. `own` is this process's, or None. `is_alone`: no other errand is run."""

    def before_exchange(self) -> None:
        """Finish any collectives that the other processes are waiting in, since this one is about to wait for them."""


class Processes:
    def __init__(self, launch: Launch) -> None:
        self.rank, self.size, self.local_rank = launch.rank, launch.size, launch.local_rank
        self.is_main = self.rank == 0
        self.has_failed_together = False
        """Whether the last error reached all processes, so that any one of them can report it."""
        self.errands: WeakValueDictionary[int, Errand] = WeakValueDictionary()
        self._errand_numbers = count()

    def gather(self, topic: str, value: Any = None) -> list[Any]:
        """Every process's value. `topic` is a phrase for error messages, and must be the same on all."""
        return [value]

    def from_main(self, topic: str, make: Callable[[], T]) -> T:
        """What rank 0 makes, while the others wait."""
        return self.gather(topic, make() if self.is_main else None)[0]

    def offer(self, errand: Errand) -> int:
        """The errand's number. All processes must offer errands in the same order."""
        self.errands[number := next(self._errand_numbers)] = errand
        return number

    def ask(self, errand: int, request: Hashable) -> None:
        """Have all processes run an errand: those that wait at a meeting, and those that ask for another."""
        self.errands[errand].run([request], request, is_alone=True)

    def pickled(self, subject: str, value: Any) -> bytes:
        """Raises if the value could not be gathered."""
        return b""

    def check(self) -> None:
        """Raises if another process is known to have failed."""

    def set_timeout(self, seconds: float) -> None:
        """How long to wait for a process that is alive but does not come."""

    @property
    def is_whole(self) -> bool:
        """Whether the processes can still meet."""
        return True

    @contextmanager
    def calling(self, name: str) -> Iterator[None]:
        """Around a call that all processes make. They leave it together, or it raises on all."""
        yield


ALONE = Processes(Launch())
