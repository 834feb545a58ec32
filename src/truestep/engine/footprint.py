"""What training takes of a device's memory, and how much of it is free."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil  # type: ignore[import-untyped]
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.distributed.base import Processes
from truestep.engine.step import accumulate
from truestep.models.modes import in_mode, keeping_buffers
from truestep.models.parts import weights_of
from truestep.objective import MicroBatch, Objective
from truestep.parallel.placing import for_trials
from truestep.parallel.tensors import local
from truestep.randomness import isolated


class Growth(NamedTuple):
    """The bytes that a sequence keeps for its backward pass, as a polynomial in its length."""

    constant: float
    linear: float
    quadratic: float

    @staticmethod
    def through(points: dict[int, int]) -> "Growth":
        """Fit three lengths and their bytes. No coefficient is negative, so that it can be extrapolated."""
        (short, few), (middle, more), (long, most) = sorted(points.items())
        slopes = (more - few) / (middle - short), (most - more) / (long - middle)
        quadratic = max(0.0, (slopes[1] - slopes[0]) / (long - short))
        linear = max(0.0, slopes[0] - quadratic * (short + middle))
        return Growth(max(0.0, most - linear * long - quadratic * long**2), linear, quadratic)


def free_bytes(device: torch.device) -> int:
    """Measure the memory that this process could still take on the device."""
    if device.type == "cuda":  # with what PyTorch's allocator holds but does not use
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return psutil.virtual_memory().available


def least_free_bytes(device: torch.device, processes: Processes) -> int:
    """Find the least memory that any rank has. Ranks on one device, as on a host's CPU, share what is free there."""
    identity = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else device.type
    reports = processes.gather("the free memory", ((socket.gethostname(), identity), free_bytes(device)))
    places = [place for place, _ in reports]
    return min(free // places.count(place) for place, free in reports)


def gradient_bytes(model: nn.Module) -> int:
    """Measure this rank's gradients."""
    return sum(local(weight).nbytes for weight in model.parameters() if weight.requires_grad)


def optimizer_bytes(optimizer: Optimizer) -> int:
    """Estimate the state that the optimizer has yet to make. One that is not known counts as Adam."""
    name, total = type(optimizer).__name__.lower(), 0.0
    moments = 3 if "ademamix" in name or "grok" in name or optimizer.defaults.get("amsgrad") else 2
    for weight in (it for it in weights_of(optimizer) if it.requires_grad and it not in optimizer.state):
        size = local(weight).nbytes
        if isinstance(optimizer, torch.optim.SGD):
            total += size * any(group["momentum"] for group in optimizer.param_groups)
        elif "adafactor" in name:  # a matrix has only a mean for each row and column
            total += size * (weight.ndim < 2)
        elif "8bit" in name and weight not in getattr(optimizer, "_embeddings", ()):
            total += 1.05 * moments * local(weight).numel()
        else:
            total += size * moments
    return round(total)


def saved_bytes(model: nn.Module, objective: Objective, batches: list[MicroBatch], *, training: bool) -> int:
    """Measure what the forward passes keep for a backward pass, besides the weights.

    No backward pass is run, and the buffers and the random state are put back.
    """
    device = next(model.parameters()).device
    with (
        in_mode(model, training=training),
        keeping_buffers(model),
        isolated(device),
        torch.enable_grad(),
        saved_storages(model) as sizes,
    ):
        accumulate(objective, batches, for_trials(model), lambda _: None)
    return sum(sizes.values())


@contextmanager
def saved_storages(model: nn.Module) -> Iterator[dict[object, int]]:
    """Yield the size of each storage that autograd saves. Holding them keeps their addresses apart."""
    weights = {local(it).untyped_storage() for it in (*model.parameters(), *model.buffers())}
    sizes: dict[object, int] = {}

    def note(tensor: Tensor) -> None:
        is_a_weight = isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)  # a gathered one too
        if tensor.layout == torch.strided and not is_a_weight and (storage := tensor.untyped_storage()) not in weights:
            sizes[storage] = storage.nbytes()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        yield sizes
