"""SLURM's shells, a system without POSIX's calls, and a rank that is busy for longer than `ddp_timeout`."""

import mmap
import os
import pty
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from support.processes import values
from support.runs import trainer
from support.text import rows
from truestep.distributed import launch
from truestep.distributed.joining import join

STEP = {"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "40000"}
# The file alone, which spares importing the package.
PRINT_SIZE = f"""
import runpy, sys, types
sys.modules["truestep.errors"] = types.SimpleNamespace(InputError=Exception)
open("size", "w").write(str(runpy.run_path({launch.__file__!r})["current_launch"]().size))
"""


@pytest.mark.parametrize(
    ("shell", "has_terminal", "prefix", "size"),
    [
        pytest.param("-i", True, "", 1, id="typed into srun --pty bash"),
        pytest.param("", True, "", 4, id="a script under srun --pty"),
        pytest.param("", False, "", 4, id="srun within such a shell"),
        pytest.param("", False, "timeout 60", 4, id="the same, in a process group of its own"),
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="SLURM runs on Linux")
def test_only_a_command_typed_into_sruns_shell_is_alone(shell, has_terminal, prefix, size):
    Path("size.py").write_text(PRINT_SIZE)
    script = f"export SLURM_TASK_PID=$$; {prefix} {shlex.quote(sys.executable)} size.py; exit\n"
    ours, theirs = pty.openpty()
    with open(ours, "wb", buffering=0) as keyboard, open(theirs, "rb") as terminal:
        keyboard.write(script.encode())
        stream = terminal if has_terminal else subprocess.DEVNULL
        command = [
            "setsid",
            "--wait",
            *["--ctty"] * has_terminal,
            "bash",
            "--norc",
            *([shell] if shell else ["-c", script]),
        ]
        subprocess.run(command, stdin=stream, stdout=stream, stderr=stream, env=os.environ | STEP, timeout=30)
    assert Path("size").read_text() == str(size)


@pytest.mark.parametrize("variables", [STEP, {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}], ids=["--pty", "sbatch"])
def test_one_process_of_several_allotted_trains_alone_and_says_so(variables, monkeypatch, said):
    for variable in variables.items():
        monkeypatch.setenv(*variable)
    assert trainer("sft", rows("text", 2)).train().global_step == 1
    assert "SLURM has allotted 4 tasks, but only this process was started, so it trains alone" in said()


POSIX_ONLY = {
    os: "register_at_fork fork sync sched_getaffinity getpgid getpgrp getuid sysconf statvfs uname link fchmod",
    signal: "SIGKILL SIGHUP SIGUSR1 SIGALRM sigwaitinfo pthread_sigmask",
    mmap: "MADV_DONTNEED",
}


@pytest.mark.parametrize("size", [1, 2])
def test_a_run_saves_and_resumes_without_the_calls_that_windows_lacks(size):
    def train(_):
        for module, names in POSIX_ONLY.items():
            for name in names.split():
                delattr(module, name)
        sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "termios"]))
        settings = {"save_strategy": "steps", "save_steps": 1, "global_batch_size": 2}
        trainer("sft", rows("text", 4), **settings).train()
        (resumed := trainer("sft", rows("text", 4), **settings)).train("out/checkpoint-1")
        resumed.save_model()
        return resumed.state.global_step

    assert values(size, train) == [2] * size


def test_no_module_imports_what_windows_lacks():
    sources = (path.read_text() for path in Path(launch.__file__).parents[1].rglob("*.py"))
    lines = {tuple(line.split()[:2]) for source in sources for line in source.splitlines()}
    names = ("fcntl", "resource", "pwd", "grp", "termios", "pty")
    assert not lines & {(word, name) for word in ("import", "from") for name in names}


def test_ranks_wait_for_those_that_are_busy_and_need_not():
    def work(rank):
        (processes := join()).set_timeout(1)
        with processes.busy():
            time.sleep([2, 1.5, 0][rank])
        gathered = processes.gather("the first", rank)
        for _ in range(2):  # the others are in a collective of the script's, and then gone
            with processes.busy():
                time.sleep(0.4 * (rank == 0))
            if len(gathered) == 3:
                torch.distributed.barrier()
                gathered += processes.gather("the second", rank)
        return gathered

    assert values(3, work) == [[0, 1, 2] * 2] * 3
