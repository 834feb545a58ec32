"""Where a tensor's data is: on the host or on a device."""

from typing import Any

import torch
from torch import Tensor


def is_a_gpu(device: torch.device) -> bool:
    """Whether the device takes CUDA's path. The meta device does, so that a GPU's work can be counted without one."""
    return device.type in ("cuda", "meta")


def sent_to(device: torch.device, values: Any, dtype: torch.dtype | None = None) -> Tensor:
    """A copy from ordinary memory would wait until the GPU has done all that it was given; from pinned memory not."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided and not tensor.requires_grad:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
