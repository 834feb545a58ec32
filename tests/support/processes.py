"""Running a function on several real processes, which meet on loopback as if torchrun had started them."""

import atexit
import contextlib
import gc
import logging
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch

_SECONDS_UNTIL_HUNG = 30  # the time within which a fault must end all processes


@dataclass
class Outcome:
    value: object = None
    error: BaseException | None = None
    stderr: str = ""
    exit_code: int | None = None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun_variables(rank, size, port):
    return {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


def outcomes(size, function, variables=torchrun_variables):
    """`function` is given its rank. The processes are forked, which spares each ten seconds of imports."""
    port, context = free_port(), multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, str(rank)) for rank in range(size)]
        processes = [
            context.Process(target=_run, args=(function, rank, variables(rank, size, port), path))
            for rank, path in enumerate(paths)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + _SECONDS_UNTIL_HUNG
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        hung = [rank for rank, process in enumerate(processes) if process.is_alive()]
        for process in processes:
            process.kill()
        results = [
            Outcome(*_read(path), path.with_suffix(".err").read_text(), process.exitcode)
            for path, process in zip(paths, processes, strict=True)
        ]
    assert not hung, f"processes {hung} hang:\n" + "\n".join(result.stderr for result in results)
    return results


def values(size, function, **options):
    results = outcomes(size, function, **options)
    failures = [result.stderr for result in results if result.error or result.exit_code]
    assert not failures, "\n".join(failures)
    return [result.value for result in results]


def _run(function, rank, variables, path):
    gc.freeze()  # a collection would touch all of the parent's objects, and so copy its memory
    os.environ.update({name: str(value) for name, value in variables.items()})
    with path.with_suffix(".err").open("w", buffering=1) as errors:
        try:  # keeping the object where possible, since wandb has hooked into it
            os.dup2(errors.fileno(), sys.stderr.fileno())
        except OSError:
            sys.stderr = errors
        _forget_the_parents_logging()
        atexit._clear()
        torch.set_num_threads(1)  # renews torch's thread pool after the fork, for which gloo's threads would race
        try:
            result = function(rank), None
        except BaseException as error:
            traceback.print_exc()
            result, sys.last_value = (None, error), error
        path.write_bytes(pickle.dumps(result))
        atexit._run_exitfuncs()
        os._exit(0)


def _forget_the_parents_logging():
    logger = logging.getLogger("truestep")
    logger.handlers.clear()
    logger.setLevel(logging.NOTSET)


def _read(path):
    with contextlib.suppress(FileNotFoundError):
        return pickle.loads(path.read_bytes())
    return None, None
