"""Casts weights to autocast's dtype once for all of a step's passes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

# For each open scope, the copies by weight. It is not thread-local, as a GPU's backward pass runs on another thread.
_scopes: list[dict[Tensor, tuple[tuple[object, ...], Tensor]] | None] = []
_has_autocast = cache(torch.amp.is_autocast_available)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the dtype that autocast computes in on the device, or None where it is off."""
    kind = device.type
    return torch.get_autocast_dtype(kind) if _has_autocast(kind) and torch.is_autocast_enabled(kind) else None


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype in which a matrix product would take the tensor. Autocast leaves fp64 alone."""
    return tensor.dtype if tensor.dtype == torch.float64 else autocast_dtype(tensor.device) or tensor.dtype


@contextmanager
def keeping_casts(*, unless: bool = False) -> Iterator[None]:
    """Cache the copies that `cast` makes of fp32 weights, which takes half as much memory again as those do.

    It must not span an update, which fused optimizers make without a trace.
    """
    _scopes.append(None if unless else {})
    try:
        yield
    finally:
        _scopes.pop()


def cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the weight's values in `dtype`, outside autograd."""
    if weight.dtype == dtype:
        return weight
    if not _scopes or (copies := _scopes[-1]) is None or weight.dtype != torch.float32:
        return weight.detach().to(dtype)
    state = dtype, weight.data_ptr(), weight._version
    if weight not in copies or copies[weight][0] != state:
        copies[weight] = state, weight.detach().to(dtype)
    return copies[weight][1]
