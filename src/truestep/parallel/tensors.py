"""Operations on tensors across ranks, which work in the same way on whole and on sharded ones."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeGuard, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.distributed.tensor import DTensor

from truestep.distributed.agreement import digest, require_same
from truestep.distributed.base import Processes
from truestep.models.deferred import LEADING_BYTES, is_deferred, leading_values, read

T = TypeVar("T")
_ELEMENTS_AT_ONCE = 2**24


def is_sharded(tensor: Tensor) -> TypeGuard[DTensor]:
    return isinstance(tensor, DTensor)


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a tensor, for reading or for changing in place."""
    with torch.no_grad():
        return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """Return the full tensor. For a sharded one this is a collective."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def placed_like(tensor: Tensor, like: Tensor) -> Tensor:
    """Give a whole tensor the dtype, device and sharding of `like`, reading only the rows that this rank keeps."""
    if not is_sharded(like):
        return read(tensor.to(like))
    mesh, strides = like.device_mesh, torch.empty(tensor.shape, device="meta").stride()
    own = [*tensor.detach().chunk(mesh.size()), *[tensor.detach()[:0]] * mesh.size()][mesh.get_local_rank()]
    own = read(own.to(like.device, like.dtype, copy=True)).contiguous()
    return DTensor.from_local(own, mesh, like.placements, shape=tensor.shape, stride=strides)


def swap_values(weight: Tensor, other: Tensor) -> Tensor:
    """Give `weight` the values of `other`, and return its old ones. Its dtype stays, which DDP relies on."""
    if is_sharded(weight):  # FSDP keeps a view of the shard
        kept = weight.detach().clone()
        local(weight).data.copy_(local(other).data)
    else:
        kept, weight.data = weight.data, other.data.to(weight.dtype)
    return kept


def bytes_of(tensor: Tensor) -> Tensor:
    return tensor.contiguous().flatten().view(torch.uint8) if tensor.numel() else torch.zeros(0, dtype=torch.uint8)


def map_once(function: Callable[[str, Tensor], T], tensors: Mapping[str, Tensor], processes: Processes) -> dict[str, T]:
    """Call a function on each name and full tensor, which may come flat, on one rank. Return this rank's results."""
    names = sorted(tensors, key=lambda name: -tensors[name].numel())  # so that round-robin balances the ranks
    own = [name for name in names if not is_sharded(tensors[name])][processes.rank :: processes.size]
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        results = dict(zip(own, threads.map(lambda name: function(name, tensors[name].data), own), strict=True))

    sharded = [name for name in names if is_sharded(tensors[name])]
    for start in range(0, len(sharded), processes.size):  # each rank receives one tensor, and then all work at once
        group = sharded[start : start + processes.size]
        received = {name: _gathered(tensors[name], rank, processes) for rank, name in enumerate(group)}
        results |= {name: function(name, received.pop(name)) for name in group[processes.rank : processes.rank + 1]}
    return results


def leading_bytes(tensors: Sequence[Tensor], processes: Processes) -> list[bytes]:
    """Return the first `LEADING_BYTES` of each tensor. For a sharded one, the ranks exchange only those bytes."""

    def own_part(tensor: Tensor) -> bytes:
        earlier = processes.rank * _bytes_in_a_shard(tensor, processes) if is_sharded(tensor) else 0
        return bytes_of(leading_values(local(tensor))).numpy().tobytes()[: max(0, LEADING_BYTES - earlier)]

    own = list(map(own_part, tensors))
    if not any(map(is_sharded, tensors)):
        return own
    parts = zip(*processes.gather("the start of each weight", own), strict=True)
    return [b"".join(its) if is_sharded(tensor) else its[0] for tensor, its in zip(tensors, parts, strict=True)]


def _bytes_in_a_shard(tensor: Tensor, processes: Processes) -> int:
    """Return the size of a full shard. FSDP2 cuts by rows, and leaves the last ranks short."""
    return math.ceil(len(tensor) / processes.size) * math.prod(tensor.shape[1:]) * tensor.element_size()


def _gathered(tensor: Tensor, receiver: int, processes: Processes) -> Tensor:
    """Gather a sharded tensor, flat, on the receiver. The other ranks get an empty one."""
    shard, size = local(tensor).data, _bytes_in_a_shard(tensor, processes)
    sent = torch.zeros(size, dtype=torch.uint8, device=shard.device)  # as bytes, since gloo lacks some types
    sent[: shard.nbytes] = bytes_of(shard)
    received = sent.new_empty(processes.size if processes.rank == receiver else 0, size)
    distributed.gather(sent, list(received) or None, receiver)
    return received.flatten()[: tensor.numel() * tensor.element_size()].view(tensor.dtype)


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


def quick_digests(tensors: Mapping[str, Tensor], processes: Processes) -> dict[str, bytes]:
    """Sum each tensor's bits as bf16 on its device, each row times its number.

    Neither sharding nor rounding to bf16 changes the result.
    """

    def summed(tensor: Tensor) -> Tensor:
        own = torch.atleast_1d(local(tensor).data)
        rows = own.reshape(len(own), width := math.prod(own.shape[1:]))
        blocks = rows.split(math.ceil((2**18 if rows.is_cpu else _ELEMENTS_AT_ONCE) / max(width, 1)))  # to fit a cache
        sums = torch.cat([it.bfloat16().view(torch.int16).sum(dim=1, dtype=torch.int32) for it in blocks])
        first = 1 + (processes.rank * math.ceil(len(tensor) / processes.size) if is_sharded(tensor) else 0)
        numbers = torch.arange(first, first + len(rows), device=rows.device)
        return (sums * numbers).sum() * (is_sharded(tensor) or processes.is_main)

    by_rank = processes.gather("the weights' sums", torch.stack(list(map(summed, tensors.values()))).tolist())
    return {name: (sum(sums) % 2**64).to_bytes(8) for name, *sums in zip(tensors, *by_rank, strict=True)}
