"""Reading and changing a tensor in the same way whether it is whole or sharded."""

import torch
from torch import Tensor


def local(tensor: Tensor) -> Tensor:
    """This process's part of a tensor, for reading or for changing in place."""
    with torch.no_grad():
        return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def whole(tensor: Tensor) -> Tensor:
    """A collective, if the tensor is sharded."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")
