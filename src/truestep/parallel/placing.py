"""Putting a model where it is trained, and choosing how its gradient is made there."""

import torch
from torch import nn
from torch.optim import Optimizer

from truestep.errors import InputError
from truestep.models.deferred import is_deferred, move_unread, read_in
from truestep.models.parts import uncompiled, weights_of
from truestep.parallel.base import Parallel
from truestep.parallel.copying import start_alike
from truestep.parallel.replicated import Replicated
from truestep.parallel.sharded import Sharded
from truestep.parallel.shards import Shards, shards_of
from truestep.processes.base import Processes


def place(model: nn.Module, processes: Processes, device: torch.device, *, in_shards: bool) -> None:
    """Every process ends with process 0's weights. A model in shards is never whole on the device.

    Deferred weights are read here, straight to the device; under FSDP2, only each rank's rows of them.
    """
    if shards := shards_of(model):
        if not in_shards:
            raise InputError("The model was sharded by an earlier trainer, so this one needs fsdp=True too.")
        shards.rest()
        return
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise InputError("The model is spread over several devices by device_map, but a process trains on one.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError("The model has lazy layers whose weights do not exist yet. Run one batch through it first.")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise InputError(f"The model is wrapped in {type(model).__name__}. Pass its `module`: the trainer does that.")
    if processes.size > 1 and any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
        raise InputError("SyncBatchNorm needs all processes to make the same passes, which they do not. Use BatchNorm.")
    is_quantised = getattr(model, "is_quantized", False)
    if is_quantised and in_shards:
        raise InputError("fsdp cannot shard quantised weights. Train without it, under DDP.")
    for module in model.modules() if is_quantised else ():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            # Or else bitsandbytes repacks the weights at the first evaluation, in a form that has no backward pass.
            vars(module)["support_avx512bf16_for_cpu"] = False
    move_unread(model, device)
    read_in(model, lambda tensor: not (in_shards and is_deferred(tensor) and tensor.ndim))
    if not in_shards and not (is_quantised and model.device == device):
        model.to(device)
    start_alike(model, processes, device)
    if in_shards:
        Shards(uncompiled(model), processes, device)


def parallel_for(model: nn.Module, optimizer: Optimizer, processes: Processes, device: torch.device) -> Parallel:
    if processes.size == 1:
        return Parallel()
    own = set(model.parameters())
    outside = [weight for weight in weights_of(optimizer) if weight not in own]
    if shards := shards_of(model):
        return Sharded(processes, shards, outside)
    return Replicated(processes, model, outside, device)
