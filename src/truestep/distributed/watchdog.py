"""Reports a rank that has failed or is gone to the others, wherever they are stuck.

Each rank keeps a socket to rank 0, which relays failures. The kernel closes the socket of a killed process and
probes that of a silent host, so unlike a heartbeat this never mistakes a busy process for a dead one.
"""

import os
import secrets
import selectors
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_SECONDS_TO_CONNECT = 60
_KEEPALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5}  # a lost host shows after 14 s
_GREETING = struct.Struct("16sI")  # the job's secret, and a rank


class Watchdog:
    def __init__(self) -> None:
        self.failure: str | None = None
        self._has_failed = threading.Event()

    def start(self, rank: int, gather: Callable[[object], list[Any]], on_failure: Callable[[str], None]) -> None:
        """Connect the ranks and watch them. `on_failure` is called once, on a thread of its own."""
        self._peers = _connect(rank, gather)
        if hasattr(os, "register_at_fork"):  # or a loader worker would keep a dead process's socket open
            os.register_at_fork(after_in_child=self._close)
        threading.Thread(target=self._watch, args=(on_failure,), name="truestep watchdog", daemon=True).start()

    def report(self, failure: str) -> None:
        """Send a failure to the peers. Only the first counts: all that follows is its consequence."""
        if self.failure is None:
            self.failure = failure
            for peer in self._peers:
                with suppress(OSError):
                    peer.sendall(failure.encode(errors="replace"))
            self._has_failed.set()

    def wait(self, seconds: float) -> str | None:
        self._has_failed.wait(seconds)
        return self.failure

    def _watch(self, on_failure: Callable[[str], None]) -> None:
        with selectors.DefaultSelector() as selector:
            for peer, rank in self._peers.items():
                selector.register(peer, selectors.EVENT_READ, (peer, rank))
            peer, rank = selector.select()[0][0].data
        try:
            failure = peer.recv(65_536).decode(errors="replace") or f"Rank {rank} was killed, or crashed."
        except OSError as error:
            failure = f"Rank {rank} was killed, or its host is lost ({error.strerror})."
        self.report(failure)
        on_failure(failure)

    def _close(self) -> None:
        for peer in self._peers:
            peer.close()


def _connect(rank: int, gather: Callable[[object], list[Any]]) -> dict[socket.socket, int]:
    if rank:
        host, port, secret = gather(None)[0]
        hub = socket.create_connection((os.environ.get("MASTER_ADDR", host), port), _SECONDS_TO_CONNECT)
        hub.sendall(_GREETING.pack(secret, rank))
        return {_kept_alive(hub): 0}

    peers: dict[socket.socket, int] = {}
    with _listener() as listener:
        secret = secrets.token_bytes(16)
        size = len(gather((socket.gethostname(), listener.getsockname()[1], secret)))
        listener.settimeout(_SECONDS_TO_CONNECT)
        while len(peers) < size - 1:
            peer = listener.accept()[0]
            peer.settimeout(5)
            with suppress(OSError, struct.error):
                their_secret, their_rank = _GREETING.unpack(peer.recv(_GREETING.size))
                if secrets.compare_digest(their_secret, secret):
                    peers[_kept_alive(peer)] = their_rank
            if peer not in peers:
                peer.close()
    return peers


def _listener() -> socket.socket:
    address = os.environ.get("MASTER_ADDR", "")
    if address == "localhost" or address.startswith("127."):
        return socket.create_server((address, 0))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", 0))


def _kept_alive(peer: socket.socket) -> socket.socket:
    peer.settimeout(None)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return peer
