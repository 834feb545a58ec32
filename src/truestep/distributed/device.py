"""Chooses the device that this rank trains on."""

from typing import TYPE_CHECKING

from truestep.distributed.launch import current_launch, is_asked_by_accelerate

if TYPE_CHECKING:
    import torch


def choose_device(*, use_cpu: bool) -> "torch.device":
    import torch  # late, so that settings can be imported without it

    launch, use_cpu = current_launch(), use_cpu or is_asked_by_accelerate("ACCELERATE_USE_CPU")
    if not use_cpu and torch.cuda.is_available():
        if launch.size > 1:  # a scheduler may show each process only its own GPU
            torch.cuda.set_device(launch.local_rank % torch.cuda.device_count())
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if not use_cpu and launch.size == 1 and torch.backends.mps.is_available() else "cpu")
