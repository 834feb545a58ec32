import errno
import fcntl
import os
import signal
from pathlib import Path

import pytest

from support.processes import outcomes, values
from truestep.checkpoint.lock import locked


def take(_rank=0):
    with locked(Path("out")):
        return True


def test_a_process_takes_its_lock_again_and_keeps_it_until_the_outer_block_ends():
    with locked(Path("out")):
        assert take()
        [other] = outcomes(1, take)
        assert f"in use by another job (process {os.getpid()} on" in str(other.error)
    assert list(Path("out").iterdir()) == []
    assert values(1, take) == [True]


def test_a_worker_that_outlives_a_killed_job_does_not_hold_the_lock():
    release, hold = os.pipe()
    if not (job := os.fork()):
        try:
            with locked(Path("out")):
                if os.fork():
                    signal.pause()
                os.close(hold)
                os.kill(os.getppid(), signal.SIGKILL)
                os.read(release, 1)  # the worker lives until the test ends
                os._exit(0)
        finally:
            os._exit(1)
    try:
        assert os.waitstatus_to_exitcode(os.waitpid(job, 0)[1]) == -signal.SIGKILL
        assert take()
    finally:
        os.close(hold)
        os.close(release)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_costs_a_warning(code, monkeypatch, said):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert take()
    assert f"cannot be locked ({os.strerror(code)}), so a second job would go unnoticed" in said()
