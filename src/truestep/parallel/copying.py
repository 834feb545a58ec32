"""Broadcasts rank 0's tensors to the other ranks."""

from collections.abc import Iterable

import torch
from torch import Tensor, distributed, nn

from truestep.distributed.agreement import digest, require_same
from truestep.distributed.base import Processes
from truestep.models.deferred import is_deferred, leading_values

_ELEMENTS_AT_ONCE = 2**24


def sync_from_main(model: nn.Module, processes: Processes, device: torch.device) -> None:
    """Give every rank the weights of rank 0, since ranks that made new weights without a seed have different ones.

    Each rank reads deferred weights from its own files, so those are only compared, by their first values.
    """
    if processes.size > 1:
        tensors = dict([*model.named_parameters(), *model.named_buffers()])
        forms = {name: f"{it.dtype} {list(it.shape)}{' trained' * it.requires_grad}" for name, it in tensors.items()}
        starts = {f"the start of {name}": digest(leading_values(it)) for name, it in tensors.items() if is_deferred(it)}
        require_same(processes, "models", forms | starts)
        broadcast_from_main([it for it in tensors.values() if not is_deferred(it)], device)


@torch.no_grad()
def broadcast_from_main(tensors: Iterable[Tensor], device: torch.device) -> None:
    """Overwrite the tensors with rank 0's. Small ones travel together, by way of `device`."""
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
