"""Tells GPUs from other devices, and copies data to them."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def is_a_gpu(device: torch.device) -> bool:
    """Tell whether a device takes CUDA's path. The meta device does, so that a GPU's work is counted without one."""
    return device.type in ("cuda", "meta")


def sent_to(device: torch.device, values: ArrayLike | Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Copy values to a device. They go through pinned memory, or the copy would wait for all of a GPU's work."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided and not tensor.requires_grad:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
