"""Matrix products, on a CPU by the library that is faster on it.

PyTorch gives those in fp32 to MKL, which is slower than oneDNN on AMD's CPUs with AVX-512. The choice goes by the kind
of CPU and not by a timing, so that a resumed run rounds as the first did.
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


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `rows @ weight.T + bias`, outside autograd."""
    if _suits_onednn(weight, weight.numel()):
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return functional.linear(rows, weight, bias)


def product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, where the result has a weight's size."""
    if _suits_onednn(left, len(left) * right.shape[1]):
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to `total`, which under autocast has more digits than the product."""
    if total.dtype == left.dtype and not _suits_onednn(left, total.numel()):
        total.addmm_(left, right)
    else:
        total += product(left, right)


def _suits_onednn(operand: Tensor, weights: int) -> bool:
    if not operand.is_cpu or weights < LEAST_WEIGHTS:
        return False
    _bound_the_caches()  # PyTorch gives oneDNN the products in half precision by itself
    return operand.dtype == torch.float32 and prefers_onednn() and bool(torch.backends.mkldnn.enabled)


@cache
def _bound_the_caches() -> None:
    """Limit oneDNN's caches. Each micro-batch has new shapes, and the default 1,024 kernels take over a gigabyte.

    oneDNN and PyTorch's wrapper of it read these variables at their first use, and have no other switch.
    """
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "256")  # all that one layer uses, attention included
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
