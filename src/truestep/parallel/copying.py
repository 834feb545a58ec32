"""Giving every process the tensors that rank 0 has."""

from collections.abc import Iterable

import torch
from torch import Tensor, distributed, nn

from truestep.distributed.agreement import digest, require_same
from truestep.distributed.base import Processes
from truestep.models.deferred import is_deferred, opening

_ELEMENTS_AT_ONCE = 2**24


def start_alike(model: nn.Module, processes: Processes, device: torch.device) -> None:
    """Processes that made new weights without a seed have different ones.

    Each reads a deferred weight from its own files, so those are compared by how each weight starts.
    """
    if processes.size > 1:
        tensors = dict([*model.named_parameters(), *model.named_buffers()])
        forms = {name: f"{it.dtype} {list(it.shape)}{' trained' * it.requires_grad}" for name, it in tensors.items()}
        starts = {f"the start of {name}": digest(opening(it)) for name, it in tensors.items() if is_deferred(it)}
        require_same(processes, "models", forms | starts)
        copy_from_main([it for it in tensors.values() if not is_deferred(it)], device)


def stored_buffers(model: nn.Module) -> list[Tensor]:
    """Those that are saved, such as BatchNorm's statistics. The others are caches, which may differ."""
    return [
        buffer
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    ]


@torch.no_grad()
def copy_from_main(tensors: Iterable[Tensor], device: torch.device) -> None:
    """Small tensors travel together, by way of `device`."""
    bundles: dict[torch.dtype, list[list[Tensor]]] = {}
    for tensor in tensors:
        of_its_type = bundles.setdefault(tensor.dtype, [[]])
        if sum(map(torch.numel, of_its_type[-1])) > _ELEMENTS_AT_ONCE:
            of_its_type.append([])
        of_its_type[-1].append(tensor.data)
    for bundle in (bundle for of_a_type in bundles.values() for bundle in of_a_type):
        flat = torch.cat([tensor.flatten().to(device) for tensor in bundle])
        distributed.broadcast(flat.view(torch.uint8), 0)  # as bytes, since gloo lacks some types
        for tensor, values in zip(bundle, flat.split([tensor.numel() for tensor in bundle]), strict=True):
            tensor.copy_(values.view_as(tensor))
