"""Puts a model where it is trained, and uses it there. Callers need not know whether it is whole or sharded."""

from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from truestep.distributed.base import ALONE, Processes
from truestep.errors import InputError
from truestep.models.deferred import is_deferred, move_unread, read_in
from truestep.models.frozen import frozen_weights
from truestep.models.parts import uncompiled, weights_of
from truestep.parallel.base import Parallel
from truestep.parallel.replicated import Replicated
from truestep.parallel.sharded import Sharded
from truestep.parallel.shards import Shards, reshard, shards_of
from truestep.parallel.tensors import is_sharded, local, sync_from_main
from truestep.parallel.units import are_stacked_experts, cast_by_autocast


def place(model: nn.Module, processes: Processes, device: torch.device, *, in_shards: bool) -> None:
    """Move or shard a model, with rank 0's weights on every rank. A sharded model is never whole on the device.

    Deferred weights are read here, straight to the device; under FSDP2, only each rank's rows of them.
    """
    if shards := shards_of(model):
        if not in_shards:
            raise InputError("The model was sharded by an earlier trainer, so this one needs fsdp=True too.")
        shards.reshard()
        return
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise InputError("The model is spread over several devices by device_map, but a process trains on one.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError("The model has lazy layers whose weights do not exist yet. Run one batch through it first.")
    if not in_shards and device.type != "meta" and any(it.is_meta and not is_deferred(it) for it in model.parameters()):
        raise InputError("The model's weights are on the meta device, so they have no values. Pass its name instead.")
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
    sync_from_main(model, processes, device)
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


def for_trials(model: nn.Module) -> Parallel:
    """Return a `Parallel` for passes that every rank makes on the same data, as if it were alone."""
    shards = shards_of(model)
    return Sharded(ALONE, shards) if shards else Parallel()


def attach_optimizer(optimizer: Optimizer, model: nn.Module) -> None:
    """Point an optimizer that was built before `place` at the weights that the model has now."""
    if (shards := shards_of(model)) is None:
        return
    for group in optimizer.param_groups:
        weights = [shards.replacements.get(weight, weight) for weight in group["params"]]
        if any(old is not new and old in optimizer.state for old, new in zip(group["params"], weights, strict=True)):
            raise InputError("optimizers: an optimizer that has taken steps cannot follow its weights into shards.")
        group["params"] = weights
        if len(set(map(is_sharded, weights))) > 1:  # kernels for many tensors take only one kind
            group |= {name: False for name in ("foreach", "fused") if name in group}


@contextmanager
def between_steps(model: nn.Module) -> Iterator[None]:
    """Wrap passes outside a training step. On entry and exit, `parameters()` gives what an optimizer works on."""
    reshard(model)
    try:
        yield
    finally:
        reshard(model)


def open_for_inference(model: nn.Module) -> None:
    """Let code that runs without gradients call the model's parts directly, as a user's loss may."""
    if shards := shards_of(model):
        shards.open()


def bytes_to_hold(model: nn.Module, dtype: torch.dtype | None) -> int:
    """Measure what `held_whole` takes on each rank, besides its shards."""
    if not shards_of(model):
        return 0
    cast = cast_by_autocast(model) if dtype else set()
    return sum(it.numel() * (2 if name in cast else it.element_size()) for name, it in model.named_parameters())


def bytes_to_cast(model: nn.Module, dtype: torch.dtype | None) -> int:
    """Measure the copies of a whole model's weights that `keeping_casts` holds. Shards are gathered in `dtype`."""
    cast = cast_by_autocast(model, with_experts=False) if dtype and not shards_of(model) else set()
    return sum(2 * it.numel() for name, it in model.named_parameters() if name in cast)


def held_whole(model: nn.Module, dtype: torch.dtype | None) -> AbstractContextManager[None]:
    """Gather a sharded model once, for passes without gradients under autocast to `dtype`. It needs all ranks.

    Within it, a rank's passes are its own affair, so one that fails can be taken again.
    """
    return shards.held_whole(dtype) if (shards := shards_of(model)) else nullcontext()


def needs_all_ranks(model: nn.Module) -> bool:
    """Tell whether running or saving the model is a collective. Then a pass that fails cannot be taken again."""
    return shards_of(model) is not None


def whole_state(
    model: nn.Module, changed: Container[str] = (), *, receives: bool | None = None
) -> dict[str, Tensor] | None:
    """Gather the `state_dict` where it is saved, or on each rank that `receives`. None if the model's own is whole."""
    if (shards := shards_of(model)) is None:
        return None
    return shards.whole_state(changed, receives=shards.processes.saves if receives is None else receives)


def whole_values(model: nn.Module, state: dict[str, Tensor], *, receives: bool) -> dict[str, Tensor]:
    """Gather any shards in a script's `state_dict`. The other ranks need not call it."""
    if (shards := shards_of(model)) and any(map(is_sharded, state.values())):
        return shards.gatherer.gathered(state, receives=receives)
    return dict(state)


def buffer_bytes(model: nn.Module, processes: Processes, tables: set[nn.Parameter], layers: int) -> float:
    """Estimate the memory of making and syncing gradients. `tables` are the weights outside the model's `layers`."""
    if not shards_of(model):  # autograd makes a weight's gradient before it adds it; DDP's buckets hold all again
        trained = [local(it).nbytes for it in model.parameters() if it.requires_grad]
        return 2 * max(trained, default=0) + sum(trained) * (processes.size > 1)
    return gathered_bytes(model, tables, layers)


def gathered_bytes(model: nn.Module, tables: set[nn.Parameter], layers: int) -> float:
    """FSDP holds the root and two blocks whole: each with a buffer to gather into, and gradients to reduce."""
    sizes = {it: it.numel() * (12 if it.requires_grad else 2 * it.element_size()) for it in model.parameters()}
    root = sum(sizes[it] for it in tables)
    return root + 2 * (sum(sizes.values()) - root) / layers


def casts_experts(model: nn.Module) -> bool:
    """Tell whether passes under autocast cast stacked fp32 experts. Only FSDP2's do, which changes their rounding."""
    own = ((module, weight) for module in model.modules() for weight in module.parameters(recurse=False))
    return bool(shards_of(model)) and any(it[1].dtype == torch.float32 and are_stacked_experts(*it) for it in own)


def multiplied_weights(model: nn.Module, *, with_experts: bool) -> list[nn.Parameter]:
    """Return the matrices that a pass rounds to bf16 in any case. For `with_experts`, see `casts_experts`."""
    return frozen_weights(model, among=cast_by_autocast(model, with_experts=with_experts), wrappers=[DTensor])
