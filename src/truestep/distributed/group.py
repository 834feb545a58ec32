"""Several processes as one job. They meet to exchange Python objects, and a failure on one is raised on all.

A meeting opens with one all-gather of a small note from each process: why it has come, and its object if that fits.
Since every exchange opens alike, processes that are out of step find out and say so, instead of waiting for ever.
"""

import atexit
import os
import pickle
import re
import sys
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import distributed

from truestep.distributed.base import Processes
from truestep.distributed.launch import Launch, rendezvous_variables
from truestep.distributed.watchdog import Watchdog
from truestep.errors import InputError, NonFiniteError, TruestepError, one_line

_NOTE_BYTES, _INLINE_BYTES = 4096, 3584
_SECONDS_TO_MEET_IN_FAILURE = 5  # after which the others are taken to be stuck
_SECONDS_TO_STOP = 10  # for a process that has had bad news, before it is ended by force
_RELAYED_AS_THEY_ARE = {kind.__name__: kind for kind in (InputError, NonFiniteError, TruestepError)}


class _Note(NamedTuple):
    topic: str = ""
    size: int = 0
    payload: bytes | None = None
    """None if it is too large for the note."""
    errand: int | None = None
    request: Hashable = None
    failure: str | None = None
    """The name of the error, with its message as the payload."""


class Group(Processes):
    def __init__(self, launch: Launch, seconds: float) -> None:
        super().__init__(launch)
        self._timeout = timedelta(seconds=seconds)
        self._made_torchs_group = not distributed.is_initialized()
        if self._made_torchs_group:
            os.environ.update(rendezvous_variables(launch))
            has_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
            try:
                distributed.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=self._timeout)
            except distributed.DistError as error:
                raise TruestepError(f"The {self.size} processes did not meet: {one_line(error)}") from error
        # A group of their own keeps meetings off the GPU, and out of the order of DDP's and FSDP's collectives.
        self._meetings: Any = distributed.new_group(backend="gloo", timeout=self._timeout)
        atexit.register(self._leave)
        self._is_in_a_call = False
        self._relayed: TruestepError | None = None
        self._watchdog: Watchdog | None = None
        self._watchdog = Watchdog(self.rank, lambda value: self.gather("start-up", value), self._stop_if_stuck)
        atexit.register(self._say_goodbye)

    def set_timeout(self, seconds: float) -> None:
        self._timeout = timedelta(seconds=seconds)
        for group in (self._meetings, distributed.group.WORLD):
            distributed.distributed_c10d._set_pg_timeout(self._timeout, group)

    def gather(self, topic: str, value: Any = None) -> list[Any]:
        payload = self.pickled(topic, value)
        note = _Note(topic[:200], len(payload), payload if len(payload) <= _INLINE_BYTES else None)
        while self._run_errands(notes := self._exchange(note)):
            pass
        if (other := next((rank for rank, it in enumerate(notes) if it.topic != notes[0].topic), None)) is not None:
            raise TruestepError(
                f"The processes are out of step: rank 0 has come to {notes[0].topic}, but rank {other} to "
                f"{notes[other].topic}. Every process must make the same calls to the trainer, and under fsdp train "
                "through the same layers."
            )
        payloads = (it.payload or self._broadcast(payload, it.size, rank) for rank, it in enumerate(notes))
        return [value if rank == self.rank else pickle.loads(data) for rank, data in enumerate(payloads)]

    def ask(self, errand: int, request: Hashable) -> None:
        self._run_errands(self._exchange(_Note(errand=errand, request=request)))

    def pickled(self, subject: str, value: Any) -> bytes:
        try:
            return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        except Exception as error:  # objects fail to pickle in many ways
            raise TruestepError(
                f"Rank {self.rank} cannot pickle {subject} to send to the others: {one_line(error)}"
            ) from error

    def check(self) -> None:
        if self._relayed:  # again, in case it was caught on its way out
            raise self._relayed
        if self._watchdog and self._watchdog.news:
            raise _error_of(self._watchdog.news)

    @property
    def is_whole(self) -> bool:
        return not (self._watchdog and self._watchdog.news)

    @contextmanager
    def calling(self, name: str) -> Iterator[None]:
        was_in_a_call, self._is_in_a_call = self._is_in_a_call, True
        try:
            self.gather(f"the start of {name}")
            yield
            self.gather(f"the end of {name}")
        except BaseException as error:
            self.has_failed_together = error is self._relayed
            if not self.has_failed_together:
                self._spread(error)
            raise
        finally:
            self._is_in_a_call, self._relayed = was_in_a_call, None

    def _exchange(self, note: _Note) -> list[_Note]:
        self.check()
        for errand in list(self.errands.values()):
            errand.before_exchange()
        notes = self._all_gather(note)
        for rank, it in enumerate(notes):
            if it.failure:
                self._relayed = _error_of(_account(rank, it.failure, (it.payload or b"").decode(errors="replace")))
                raise self._relayed
        return notes

    def _all_gather(self, note: _Note) -> list[_Note]:
        own = torch.frombuffer(bytearray(pickle.dumps(tuple(note)).ljust(_NOTE_BYTES)), dtype=torch.uint8)
        notes = [torch.empty_like(own) for _ in range(self.size)]
        distributed.all_gather(notes, own, group=self._meetings)
        return [_Note(*pickle.loads(it.numpy().data)) for it in notes]

    def _broadcast(self, payload: bytes, size: int, sender: int) -> bytearray:
        data = bytearray(payload if sender == self.rank else size)
        distributed.broadcast(torch.frombuffer(data, dtype=torch.uint8), sender, group=self._meetings)
        return data

    def _run_errands(self, notes: list[_Note]) -> bool:
        errands = sorted({note.errand for note in notes if note.errand is not None})
        for errand in errands:
            requests = list(dict.fromkeys(note.request for note in notes if note.errand == errand))
            own = notes[self.rank].request if notes[self.rank].errand == errand else None
            self.errands[errand].run(requests, own, is_alone=len(errands) == 1)
        return bool(errands)

    def _spread(self, error: BaseException) -> None:
        """Tell the others at their next meeting, which leaves the group usable; or else over the watchdog."""
        assert self._watchdog
        is_a_lost_connection = isinstance(error, distributed.DistError) or "gloo/transport" in str(error)
        if is_a_lost_connection and (news := self._watchdog.wait(2)):
            raise _error_of(news) from None
        if is_a_lost_connection and "Timed out" in str(error):
            seconds = self._timeout.total_seconds()
            self._watchdog.tell(news := f"Rank {self.rank} waited for the others for ddp_timeout={seconds:g} s.")
            raise TruestepError(news) from error
        note = f"This is rank {self.rank} of {self.size}."
        if not isinstance(error, TruestepError) and note not in getattr(error, "__notes__", ()):
            error.add_note(note)
        kind, message = type(error).__name__, str(error).encode(errors="replace")[:_INLINE_BYTES]
        self.has_failed_together = self.is_whole and self._meets(_Note(payload=message, failure=kind))
        if not self.has_failed_together:
            self._watchdog.tell(_account(self.rank, kind, message.decode(errors="replace")))

    def _meets(self, note: _Note) -> bool:
        self._meetings.set_timeout(timedelta(seconds=_SECONDS_TO_MEET_IN_FAILURE))
        try:
            return bool(self._all_gather(note))
        except RuntimeError:
            return False
        finally:
            self._meetings.set_timeout(self._timeout)

    def _stop_if_stuck(self, news: str) -> None:
        """Nothing interrupts a collective on a GPU, or the user's own long computation."""
        time.sleep(_SECONDS_TO_STOP)
        if self._is_in_a_call:
            print(
                f"truestep: error: rank {self.rank} stops. {ascii(str(_error_of(news)))[1:-1]}",
                file=sys.stderr,
                flush=True,
            )
            os._exit(1)

    def _say_goodbye(self) -> None:
        assert self._watchdog
        if error := getattr(sys, "last_value", None):
            self._watchdog.tell(_account(self.rank, type(error).__name__, str(error)[:_INLINE_BYTES]))
        self._watchdog.tell(f"Rank {self.rank} has ended, but every process must make this call to the trainer.")

    def _leave(self) -> None:
        """gloo's threads end only when the last reference to their group goes. One that is still letting go of the
        last meeting's tensors when Python shuts down aborts the process, and torchrun then waits for it."""
        meetings, self._meetings = self._meetings, None
        if distributed.is_initialized():
            with suppress(ValueError):  # the script may have made its groups anew
                distributed.destroy_process_group(None if self._made_torchs_group else meetings)


def _account(rank: int, kind: str, message: str) -> str:
    """The kind of an error, a NUL, and what to say of it."""
    if not re.match(r"Process \d", message):  # or else it is being passed on
        cause = message if kind in _RELAYED_AS_THEY_ARE else f"{kind}: {message}".removesuffix(": ")
        message = f"Rank {rank} failed: {cause}"
    return f"{kind}\0{message}"


def _error_of(news: str) -> TruestepError:
    kind, _, message = news.partition("\0")
    return _RELAYED_AS_THEY_ARE.get(kind, TruestepError)(message or news)
