"""Starts a command's ranks on this host with torch's elastic launcher, and stands for them as one process.

torchrun's agent is left out. It kills the ranks 30 s after a signal, and as soon as one has ended, which would cut
a step or a checkpoint short. It also turns every exit status into 1 and a traceback.
"""

import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from subprocess import Popen
from typing import Any

from truestep.distributed.launch import current_launch
from truestep.errors import InputError

_FOLDER, _PARENT = "TRUESTEP_LAUNCHER_FOLDER", "TRUESTEP_LAUNCHER_PID"
_LOOPBACK = "127.0.0.1"
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
_STOPPED = (128 + signal.SIGINT, 128 + signal.SIGTERM)
_SECONDS_AFTER_A_FAILURE = 30  # the watchdog ends the others sooner, unless they have not met yet


def is_a_started_rank() -> bool:
    return _FOLDER in os.environ


def gpu_count(*, use_cpu: bool) -> int:
    import torch  # late, so that a command in one process does not wait for it to report a mistake

    return 0 if use_cpu else torch.cuda.device_count()


def check_is_not_launched() -> None:
    if not is_a_started_rank() and ("WORLD_SIZE" in os.environ or current_launch().size > 1):
        raise InputError(
            "nproc_per_node starts the processes, but a launcher has started this one. Use one of the two."
        )


def is_first_to_speak() -> bool:
    """Tell whether this process is to say why the command ends. Of the ranks that `start` makes, only one is."""
    if is_a_started_rank():
        try:
            Path(os.environ[_FOLDER], "spoken").touch(exist_ok=False)
        except FileExistsError:
            return False
        except OSError:  # the launcher is gone, with its folder
            pass
    return True


def follow_the_launcher() -> None:
    """Have a rank stop as after SIGTERM if its launcher is killed, which cannot pass that on."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    if is_a_started_rank() and os.name == "posix":
        threading.Thread(target=watch, args=(int(os.environ[_PARENT]),), name="truestep launcher", daemon=True).start()


def start(arguments: Sequence[str], count: int, *, use_cpu: bool) -> int:
    """Run `truestep` with these arguments in `count` processes, and return the status that one would have."""
    from torch.distributed import TCPStore
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

    if 0 < (gpus := gpu_count(use_cpu=use_cpu)) < count:
        raise InputError(f"nproc_per_node is {count}, but each process needs a GPU, and this one sees {gpus}.")
    safe_path = [] if {"", os.getcwd()}.intersection(sys.path) else ["-P"]  # so that they import what this process does
    command = (*safe_path, "-m", "truestep", *arguments)
    handlers = {it: signal.getsignal(it) for name in _PASSED_ON if (it := getattr(signal, name, None))}
    with tempfile.TemporaryDirectory(prefix="truestep-") as folder:
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((_LOOPBACK, 0))
        store = TCPStore(_LOOPBACK, listener.getsockname()[1], is_master=True, master_listen_fd=listener.detach())
        shared = _variables(count, store.port) | {_FOLDER: folder, _PARENT: str(os.getpid())}
        variables = {rank: shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)}
        context: Any = start_processes(
            "truestep", sys.executable, dict.fromkeys(variables, command), variables, DefaultLogsSpecs(os.devnull)
        )
        ranks = [it.proc for it in context.subprocess_handlers.values()]
        with closing(context), _passing_on(handlers, ranks):
            return _status_of(ranks)


def _variables(count: int, port: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // count))}
    for name in {"lo", "lo0"}.intersection(name for _, name in socket.if_nameindex()):
        defaults |= {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}
    return {name: os.environ.get(name, it) for name, it in defaults.items()} | {
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
    }


@contextmanager
def _passing_on(handlers: dict[signal.Signals, Any], ranks: list[Popen[bytes]]) -> Iterator[None]:
    """Send each signal on to the ranks. They have sessions of their own, so a terminal's reach them only this way."""

    def send(number: int, _: object = None) -> None:
        for rank in ranks:
            rank.send_signal(number)

    def suspend(*_: object) -> None:
        send(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        send(signal.SIGCONT)

    with ExitStack() as restore:
        for number, handler in handlers.items():  # torch has put its own in their place
            signal.signal(number, signal.SIG_IGN if handler == signal.SIG_IGN else send)
            restore.callback(signal.signal, number, handler)
        if hasattr(signal, "SIGTSTP"):
            restore.callback(signal.signal, signal.SIGTSTP, signal.signal(signal.SIGTSTP, suspend))
        try:
            yield
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()


def _status_of(ranks: list[Popen[bytes]]) -> int:
    """Wait for the ranks: however long they take, unless one has failed."""
    deadline = None
    while True:
        statuses = [128 - it if it < 0 else it for rank in ranks if (it := rank.poll()) is not None]
        if deadline is None and any(rank.returncode not in (None, 0, *_STOPPED) for rank in ranks):
            deadline = time.monotonic() + _SECONDS_AFTER_A_FAILURE
        if len(statuses) == len(ranks) or (deadline and time.monotonic() > deadline):
            return max(statuses)  # a signal's or a mistake's, before the 1 of a rank that has only heard of it
        time.sleep(0.05)
