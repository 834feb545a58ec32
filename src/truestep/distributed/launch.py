"""Reads the launcher's variables, and chooses this rank's device. Settings use it, so it imports torch late."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from truestep.errors import InputError

if TYPE_CHECKING:
    import torch

_USE_FSDP = "Launch without it, and set fsdp=True to shard the model"
_planned_counts: list[int] = []


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    size: int = 1
    local_rank: int = 0


def current_launch() -> Launch:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        rank = distributed.get_rank()
        return Launch(rank, distributed.get_world_size(), _number("LOCAL_RANK", _number("SLURM_LOCALID", rank)))
    if "WORLD_SIZE" in os.environ:
        rank = _number("RANK", _number("SLURM_PROCID"))
        return Launch(rank, _number("WORLD_SIZE"), _number("LOCAL_RANK", _number("SLURM_LOCALID", rank)))
    # Not SLURM_NTASKS, which a batch script has too, although only `srun` starts that many.
    if "SLURM_STEP_NUM_TASKS" in os.environ and not _is_in_sruns_shell():
        return Launch(_number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS"), _number("SLURM_LOCALID"))
    if _number("OMPI_COMM_WORLD_SIZE", 1) > 1:
        raise InputError("mpirun gives no address for the rendezvous. Use torchrun or srun, or set their variables.")
    return Launch()


def process_count() -> int:
    """Count the processes that share a step."""
    return _planned_counts[-1] if _planned_counts else current_launch().size


@contextmanager
def planning_for(count: int) -> Iterator[None]:
    """Have the settings read as in a job of `count` processes that has not been started."""
    _planned_counts.append(count)
    try:
        yield
    finally:
        _planned_counts.pop()


def unused_slurm_tasks() -> int:
    """Count the tasks that SLURM has allotted besides this process, if it runs alone in spite of them."""
    if current_launch().size > 1 or "WORLD_SIZE" in os.environ:
        return 0
    is_a_step = "SLURM_STEP_NUM_TASKS" in os.environ and not _is_in_sruns_shell()
    return 0 if is_a_step else max(_number("SLURM_NTASKS", 1), _number("SLURM_STEP_NUM_TASKS", 1)) - 1


def _is_in_sruns_shell() -> bool:
    """Tell whether this command was typed into the shell of `srun --pty`, which only the first task has.

    The variables cannot tell, as an `srun` in that shell hands them on. But a shell gives each typed command a process
    group of its own, and the tasks of a plain `srun` have no terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ or _number("SLURM_PROCID"):
        return False
    try:
        task = int(os.environ["SLURM_TASK_PID"])
        return os.getpgid(task) != os.getpgrp() and os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
    except (KeyError, ValueError, OSError):  # so the task is not this process, nor one that waits for it
        return True


def rendezvous_variables(launch: Launch) -> dict[str, str]:
    """Return the variables that torchrun would have set."""
    variables = {"RANK": str(launch.rank), "WORLD_SIZE": str(launch.size), "LOCAL_RANK": str(launch.local_rank)}
    if hosts := os.environ.get("SLURM_STEP_NODELIST"):
        port = 15_000 + (_number("SLURM_JOB_ID") * 16 + _number("SLURM_STEP_ID")) % 15_000
        variables |= {"MASTER_ADDR": _first_host(hosts), "MASTER_PORT": str(port)}
    elif missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise InputError(f"WORLD_SIZE is {launch.size}, but {', '.join(missing)} must be set too, as torchrun does.")
    return {name: os.environ.get(name, value) for name, value in variables.items()}


def is_asked_by_accelerate(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


def launch_refusals() -> Iterator[str]:
    """Yield a message for each option of `accelerate launch` that would otherwise run as something else."""
    for name, variable in {
        "DeepSpeed": "ACCELERATE_USE_DEEPSPEED",
        "Megatron-LM": "ACCELERATE_USE_MEGATRON_LM",
        "tensor or context parallelism": "ACCELERATE_USE_PARALLELISM_CONFIG",
    }.items():
        if is_asked_by_accelerate(variable):
            yield f"The launcher asks for {name} ({variable}), which truestep does not run. {_USE_FSDP}."
    if is_asked_by_accelerate("ACCELERATE_USE_FSDP") and is_asked_by_accelerate("FSDP_OFFLOAD_PARAMS"):
        yield "The launcher asks to offload weights to the CPU (FSDP_OFFLOAD_PARAMS), which truestep does not do."


def _first_host(hosts: str) -> str:
    """Return the first host of a SLURM list such as `gpu[07-09,12],login1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).split(",")[0]


def _number(variable: str, default: int = 0) -> int:
    try:
        return int(os.environ.get(variable, default))
    except ValueError:
        raise InputError(f"The variable {variable} must be a whole number, not {os.environ[variable]!r}.") from None


def choose_device(*, use_cpu: bool) -> "torch.device":
    import torch  # late, so that settings can be imported without it

    launch, use_cpu = current_launch(), use_cpu or is_asked_by_accelerate("ACCELERATE_USE_CPU")
    if not use_cpu and torch.cuda.is_available():
        if launch.size > 1:  # a scheduler may show each process only its own GPU
            torch.cuda.set_device(launch.local_rank % torch.cuda.device_count())
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if not use_cpu and launch.size == 1 and torch.backends.mps.is_available() else "cpu")
