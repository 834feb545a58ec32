"""Hashing a model's tensors, each on one rank, whether they are whole, in shards or still in their files."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, distributed

from truestep.distributed.base import Processes
from truestep.models.deferred import OPENING_BYTES, blocks_of, opening
from truestep.parallel.tensors import is_sharded, local


def hash_tensors(
    tensors: Mapping[str, Tensor], processes: Processes, dtypes: Mapping[str, torch.dtype] | None = None
) -> dict[str, bytes]:
    """The SHA-256 of each tensor's bytes, after a cast if `dtypes` has one. All ranks call it, and get all digests."""

    def digest(name: str, parts: Iterable[Tensor]) -> bytes:
        hasher, dtype = hashlib.sha256(), (dtypes or {}).get(name, tensors[name].dtype)
        for block in (block for part in parts for block in blocks_of(part)):
            hasher.update(bytes_of(block.cpu().to(dtype)).numpy().data)
        return hasher.digest()

    names = sorted(tensors, key=lambda name: -tensors[name].numel())  # dealt in turn, the ranks get like shares
    own = [name for name in names if not is_sharded(tensors[name])][processes.rank :: processes.size]
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        digests = dict(zip(own, threads.map(lambda name: digest(name, [tensors[name].data]), own), strict=True))

    sharded = [name for name in names if is_sharded(tensors[name])]
    for start in range(0, len(sharded), processes.size):  # each rank receives one tensor, and then all hash at once
        turn = sharded[start : start + processes.size]
        received = {name: _gathered(tensors[name], rank, processes) for rank, name in enumerate(turn)}
        digests |= {name: digest(name, received.pop(name)) for name in turn[processes.rank : processes.rank + 1]}
    return {name: it for theirs in processes.gather("the weights' digests", digests) for name, it in theirs.items()}


def openings(tensors: Sequence[Tensor], processes: Processes) -> list[bytes]:
    """The first `OPENING_BYTES` of each tensor. Of one in shards, the ranks exchange just those."""

    def own_part(tensor: Tensor) -> bytes:
        earlier = processes.rank * _bytes_in_a_shard(tensor, processes) if is_sharded(tensor) else 0
        return bytes_of(opening(local(tensor))).numpy().tobytes()[: max(0, OPENING_BYTES - earlier)]

    own = list(map(own_part, tensors))
    if not any(map(is_sharded, tensors)):
        return own
    parts = zip(*processes.gather("the start of each weight", own), strict=True)
    return [b"".join(its) if is_sharded(tensor) else its[0] for tensor, its in zip(tensors, parts, strict=True)]


def bytes_of(tensor: Tensor) -> Tensor:
    return tensor.contiguous().flatten().view(torch.uint8) if tensor.numel() else torch.zeros(0, dtype=torch.uint8)


def _bytes_in_a_shard(tensor: Tensor, processes: Processes) -> int:
    """FSDP2 cuts by rows, and leaves the last ranks short."""
    return math.ceil(len(tensor) / processes.size) * math.prod(tensor.shape[1:]) * tensor.element_size()


def _gathered(tensor: Any, receiver: int, processes: Processes) -> list[Tensor]:
    """The whole tensor on the receiver, and nothing on the others."""
    shard, size = local(tensor).data, _bytes_in_a_shard(tensor, processes)
    sent = torch.zeros(size, dtype=torch.uint8, device=shard.device)  # as bytes, since gloo lacks some types
    sent[: shard.nbytes] = bytes_of(shard)
    if processes.rank != receiver:
        distributed.gather(sent, None, receiver)
        return []
    received = sent.new_empty(processes.size, size)
    distributed.gather(sent, list(received), receiver)
    return [received.flatten()[: tensor.numel() * tensor.element_size()].view(tensor.dtype)]
