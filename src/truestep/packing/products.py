"""fp32 matrix products on a CPU, by the library that is faster on it.

PyTorch gives them to MKL, which is slower than oneDNN on AMD's CPUs with AVX-512. The choice goes by the kind of CPU
and not by a timing, so that a resumed run rounds as the first did.
"""

import os
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

LEAST_WEIGHTS = 2**16  # for fewer, setting oneDNN up takes longer than the product


@cache
def prefers_onednn() -> bool:
    cpu = torch.cpu.get_capabilities()
    is_there = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return is_there and "AMD" in str(cpu.get("cpu_name")) and bool(cpu.get("avx512_f"))


def suits_onednn(weight: Tensor) -> bool:
    is_usual = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= LEAST_WEIGHTS
    return is_usual and prefers_onednn() and bool(torch.backends.mkldnn.enabled)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias`, for use where autograd does not look."""
    if suits_onednn(weight):
        _bound_the_caches()
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return functional.linear(rows, weight, bias)


@cache
def _bound_the_caches() -> None:
    """Each micro-batch has new shapes, and by default the kernels for 1,024 are kept, which takes over a gigabyte.

    oneDNN and PyTorch's wrapper of it read these variables at their first use, and have no other switch.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "64")
