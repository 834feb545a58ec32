"""Running each part in a process of its own, so that a hang, a crash or a broken CUDA context ends only that part."""

import faulthandler
import json
import logging
import multiprocessing
import os
import pkgutil
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path

OUT_OF_TIME = "out of time"
_LOG_TAIL = 6000
_TO_SHOW_THE_STACK = 1.0


@dataclass
class Job:
    name: str
    function: str
    """As `module:name`. It is called with a function that takes its findings as keywords, and with the arguments."""
    arguments: dict = field(default_factory=dict)
    limit: float = 60


class Runner:
    """Jobs are forked from a process that has done the slow imports and has not touched the GPU."""

    def __init__(self, scratch, deadline, preloaded):
        self._scratch, self._deadline = Path(scratch).resolve(), deadline
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(preloaded)

    @property
    def seconds_left(self):
        return self._deadline - time.monotonic()

    def stop_forking(self):
        """For when an import has touched the GPU after all, which a forked process then cannot use."""
        self._context = multiprocessing.get_context("spawn")

    def run(self, jobs, at_once=1, within=float("inf")):
        """Yields each job with its findings as it ends. These have an `error` unless it returned."""
        waiting, running, deadline = list(jobs), [], min(self._deadline, time.monotonic() + within)
        try:
            while waiting or running:
                while waiting and len(running) < at_once:
                    job = waiting.pop(0)
                    if time.monotonic() >= deadline:
                        yield job, {"error": f"{OUT_OF_TIME}: not started"}
                        continue
                    try:
                        running.append(_Running(job, self._context, self._scratch, deadline))
                    except (OSError, EOFError) as error:
                        yield job, {"error": f"not started: {error!r}"}
                if running:
                    wait([it.process.sentinel for it in running], min(it.seconds_left for it in running))
                for ended in [it for it in running if it.seconds_left <= 0 or not it.process.is_alive()]:
                    running.remove(ended)
                    yield ended.job, ended.findings()
        finally:
            for it in running:
                it.kill()


class _Running:
    def __init__(self, job, context, scratch, deadline):
        self.job, self._folder, self._started = job, Path(tempfile.mkdtemp(dir=scratch)), time.monotonic()
        self._deadline = min(deadline, self._started + job.limit)
        for name in ("log", "findings"):
            (self._folder / name).touch()
        self.process = context.Process(target=_work, args=(job, self._folder, self._deadline))
        self.process.start()

    @property
    def seconds_left(self):
        return self._deadline + _TO_SHOW_THE_STACK - time.monotonic()

    def kill(self):
        """With whatever it has started, and waits until its memory is free."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join(5)

    def findings(self):
        self.kill()
        found = {"job_seconds": time.monotonic() - self._started}
        for line in (self._folder / "findings").read_text().split("\n")[:-1]:  # the last may be cut short
            found |= json.loads(line)
        if not found.pop("has_returned", False):
            is_late = time.monotonic() >= self._deadline
            found.setdefault("error", OUT_OF_TIME if is_late else f"ended with status {self.process.exitcode}")
            found["log"] = (self._folder / "log").read_text(errors="replace")[-_LOG_TAIL:]
        return found


class _Listener(logging.Handler):
    def __init__(self, report):
        super().__init__()
        self._report, self._said = report, []

    def emit(self, record):
        if record.levelno < logging.WARNING and record.name.startswith("truestep.tracking"):  # progress and metrics
            return
        self._said.append(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())
        self._report(said=self._said)


def _work(job, folder, deadline):
    os.setpgid(0, 0)
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)  # under the others, a lock outlives a killed process
    os.environ["XDG_CACHE_HOME"] = str(folder)  # no job may find another's tokens or reference scores
    log = os.open("log", os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(deadline - time.monotonic(), 0.01), exit=True)

    def report(**findings):
        with (folder / "findings").open("a") as file:
            print(json.dumps(findings), file=file)

    logging.getLogger("truestep").addHandler(_Listener(report))
    try:
        pkgutil.resolve_name(job.function)(report, **job.arguments)
        report(has_returned=True)
    except BaseException as error:
        traceback.print_exc()
        report(error=f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # without waiting for the libraries' threads
