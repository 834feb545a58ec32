"""A job of several ranks, which exchange Python objects, and on all of which a failure of one is raised.

Every exchange opens with one all-gather of a small header from each rank: its topic, and its object if that fits.
Since all open alike, ranks that are out of step find out and say so, instead of waiting for ever.
"""

import atexit
import os
import pickle
import re
import sys
import threading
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

_HEADER_BYTES, _INLINE_BYTES = 4096, 3584
_SECONDS_TO_REPORT = 5  # after which the others are taken to be stuck
_SECONDS_TO_STOP = 10  # for a rank that has heard of a failure, before it is ended by force
_SECONDS_BETWEEN_NOTICES = 60  # at most
_NEVER = timedelta(days=365)
_RELAYED_AS_THEY_ARE = {kind.__name__: kind for kind in (InputError, NonFiniteError, TruestepError)}


class _Header(NamedTuple):
    topic: str = ""
    size: int = 0
    payload: bytes | None = None
    """None if it is too large for the header."""
    on_demand: int | None = None
    request: Hashable = None
    failure: str | None = None
    """The name of the error, with its message as the payload."""
    is_busy: bool = False
    """Whether this is only a notice that the rank will come later, after which all exchange their headers again."""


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
                raise TruestepError(f"The rendezvous of {self.size} ranks failed: {one_line(error)}") from error
        # A group of their own keeps exchanges off the GPU, and out of the order of DDP's and FSDP's collectives.
        self._control_group: Any = distributed.new_group(backend="gloo", timeout=self._timeout)
        atexit.register(self._leave)
        self._is_in_a_call = self._is_busy = False
        self._notice: Any = None
        self._relayed: TruestepError | None = None
        self._watchdog = Watchdog()
        self._watchdog.start(self.rank, lambda value: self.gather("start-up", value), self._stop_if_stuck)
        atexit.register(self._report_exit)

    def set_timeout(self, seconds: float) -> None:
        self._timeout = timedelta(seconds=seconds)
        for group in (self._control_group, distributed.group.WORLD):
            distributed.distributed_c10d._set_pg_timeout(self._timeout, group)

    def gather(self, topic: str, value: object = None) -> list[Any]:
        payload = self.pickled(topic, value)
        header = _Header(topic[:200], len(payload), payload if len(payload) <= _INLINE_BYTES else None)
        while self._run_on_demand(headers := self._exchange(header)):
            pass
        if (other := next((rank for rank, it in enumerate(headers) if it.topic != headers[0].topic), None)) is not None:
            raise TruestepError(
                f"The processes are out of step: rank 0 has come to {headers[0].topic}, but rank {other} to "
                f"{headers[other].topic}. Every process must make the same calls to the trainer, and under fsdp train "
                "through the same layers."
            )
        payloads = (it.payload or self._broadcast(payload, it.size, rank) for rank, it in enumerate(headers))
        return [value if rank == self.rank else pickle.loads(data) for rank, data in enumerate(payloads)]

    def ask(self, number: int, request: Hashable) -> None:
        self._run_on_demand(self._exchange(_Header(on_demand=number, request=request)))

    def pickled(self, subject: str, value: object) -> bytes:
        try:
            return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        except Exception as error:  # objects fail to pickle in many ways
            raise TruestepError(
                f"Rank {self.rank} cannot pickle {subject} to send to the others: {one_line(error)}"
            ) from error

    def check(self) -> None:
        if self._relayed:  # again, in case it was caught on its way out
            raise self._relayed
        if self._watchdog.failure:
            raise _error_of(self._watchdog.failure)

    @contextmanager
    def busy(self) -> Iterator[None]:
        if self._is_busy:
            yield
            return
        self._is_busy, is_done = True, threading.Event()
        thread = threading.Thread(target=self._send_notices, args=(is_done,), name="truestep busy", daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()
            self._is_busy = False

    @property
    def is_whole(self) -> bool:
        return not self._watchdog.failure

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

    def _exchange(self, header: _Header) -> list[_Header]:
        self.check()
        for collective in list(self.on_demand.values()):
            collective.before_exchange()
        headers = self._all_gather(header)
        for rank, it in enumerate(headers):
            if it.failure:
                self._relayed = _error_of(_report_of(rank, it.failure, (it.payload or b"").decode(errors="replace")))
                raise self._relayed
        return headers

    def _all_gather(self, header: _Header) -> list[_Header]:
        own, slots = self._tensors(header)
        while True:
            distributed.all_gather(slots, own, group=self._control_group)
            headers = [_Header(*pickle.loads(it.numpy().data)) for it in slots]
            if not any(it.is_busy for it in headers):
                return headers

    def _tensors(self, header: _Header) -> tuple[torch.Tensor, list[torch.Tensor]]:
        own = torch.frombuffer(bytearray(pickle.dumps(tuple(header)).ljust(_HEADER_BYTES)), dtype=torch.uint8)
        return own, [torch.empty_like(own) for _ in range(self.size)]

    def _send_notices(self, is_done: threading.Event) -> None:
        """Start the others' timeout anew, again and again. A notice is not waited for, as they may be elsewhere."""
        options = distributed.distributed_c10d.AllgatherOptions()
        options.timeout = _NEVER
        while not is_done.wait(min(_SECONDS_BETWEEN_NOTICES, self._timeout.total_seconds() / 4)) and self.is_whole:
            if self._notice is None or self._notice.is_completed():
                own, slots = self._tensors(_Header(is_busy=True))
                self._notice = self._control_group.allgather([slots], [own], options)

    def _broadcast(self, payload: bytes, size: int, sender: int) -> bytearray:
        data = bytearray(payload if sender == self.rank else size)
        distributed.broadcast(torch.frombuffer(data, dtype=torch.uint8), sender, group=self._control_group)
        return data

    def _run_on_demand(self, headers: list[_Header]) -> bool:
        numbers = sorted({it.on_demand for it in headers if it.on_demand is not None})
        for number in numbers:
            requests = {rank: it.request for rank, it in enumerate(headers) if it.on_demand == number}
            distinct = list(dict.fromkeys(requests.values()))
            self.on_demand[number].run(distinct, requests.get(self.rank), is_alone=len(numbers) == 1)
        return bool(numbers)

    def _spread(self, error: BaseException) -> None:
        """Report an error in the next exchange, which leaves the group usable, or else through the watchdog."""
        is_a_lost_connection = isinstance(error, distributed.DistError) or "gloo/transport" in str(error)
        if is_a_lost_connection and (failure := self._watchdog.wait(2)):
            raise _error_of(failure) from None
        if is_a_lost_connection and "Timed out" in str(error):
            seconds = self._timeout.total_seconds()
            self._watchdog.report(failure := f"Rank {self.rank} waited for the others for ddp_timeout={seconds:g} s.")
            raise TruestepError(failure) from error
        remark = f"This is rank {self.rank} of {self.size}."
        if not isinstance(error, TruestepError) and remark not in getattr(error, "__notes__", ()):
            error.add_note(remark)
        kind, message = type(error).__name__, str(error).encode(errors="replace")[:_INLINE_BYTES]
        self.has_failed_together = self.is_whole and self._reaches_all(_Header(payload=message, failure=kind))
        if not self.has_failed_together:
            self._watchdog.report(_report_of(self.rank, kind, message.decode(errors="replace")))

    def _reaches_all(self, header: _Header) -> bool:
        self._control_group.set_timeout(timedelta(seconds=_SECONDS_TO_REPORT))
        try:
            return bool(self._all_gather(header))
        except RuntimeError:
            return False
        finally:
            self._control_group.set_timeout(self._timeout)

    def _stop_if_stuck(self, failure: str) -> None:
        """End the process if it is still in a call. Nothing else interrupts a GPU's collective, or the user's code."""
        time.sleep(_SECONDS_TO_STOP)
        if self._is_in_a_call:
            cause = ascii(str(_error_of(failure)))[1:-1]
            print(f"truestep: error: rank {self.rank} stops. {cause}", file=sys.stderr, flush=True)
            os._exit(1)

    def _report_exit(self) -> None:
        if error := getattr(sys, "last_value", None):
            self._watchdog.report(_report_of(self.rank, type(error).__name__, str(error)[:_INLINE_BYTES]))
        self._watchdog.report(f"Rank {self.rank} has ended, but every process must make this call to the trainer.")

    def _leave(self) -> None:
        """Destroy the groups, since gloo's threads end only with the last reference to theirs. A thread that is still
        freeing the last exchange's tensors when Python shuts down aborts the process, and torchrun waits for it."""
        group, self._control_group = self._control_group, None
        if distributed.is_initialized():
            with suppress(ValueError):  # the script may have made its groups anew
                distributed.destroy_process_group(None if self._made_torchs_group else group)


def _report_of(rank: int, kind: str, message: str) -> str:
    """Describe a failure for the other ranks: the error's class, a NUL, and the message."""
    if not re.match(r"Rank \d", message):  # or else it is being passed on
        cause = message if kind in _RELAYED_AS_THEY_ARE else f"{kind}: {message}".removesuffix(": ")
        message = f"Rank {rank} failed: {cause}"
    return f"{kind}\0{message}"


def _error_of(failure: str) -> TruestepError:
    kind, _, message = failure.partition("\0")
    return _RELAYED_AS_THEY_ARE.get(kind, TruestepError)(message or failure)
