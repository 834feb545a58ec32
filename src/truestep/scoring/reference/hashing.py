"""Hashing a model's tensors, wherever their values are."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

from truestep.distributed.base import Processes
from truestep.models.deferred import blocks_of
from truestep.parallel.tensors import bytes_of, map_once


def hash_tensors(
    tensors: Mapping[str, Tensor], processes: Processes, dtypes: Mapping[str, torch.dtype] | None = None
) -> dict[str, bytes]:
    """Return the SHA-256 of each tensor's bytes, after a cast if `dtypes` names one. The ranks share the work."""

    def digest(name: str, tensor: Tensor) -> bytes:
        hasher, dtype = hashlib.sha256(), (dtypes or {}).get(name, tensor.dtype)
        for block in blocks_of(tensor):
            hasher.update(bytes_of(block.cpu().to(dtype)).numpy().data)
        return hasher.digest()

    digests = processes.gather("the weights' digests", map_once(digest, tensors, processes))
    return {name: it for theirs in digests for name, it in theirs.items()}
