"""Matrix products, on a CPU by the library that is faster on it.

PyTorch gives those in fp32 to MKL, which is slower than oneDNN on AMD's CPUs with AVX-512. The choice goes by the kind
of CPU and not by a timing, so that a resumed run rounds as the first did.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

LEAST_WEIGHTS = 2**16  # for fewer, setting oneDNN up takes longer than the product
_FEW_ROWS, _LANES = range(4, 33), 8
_is_decoding = ContextVar("is_decoding", default=False)


@cache
def _has_onednn_on_amd() -> bool:
    is_there = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return is_there and "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))


@cache
def prefers_onednn() -> bool:
    return _has_onednn_on_amd() and bool(torch.cpu.get_capabilities().get("avx512_f"))


@contextmanager
def decoding() -> Iterator[None]:
    """Let `linear` swap its operands where it has few rows, so that it is they that get repacked and not the weight."""
    token = _is_decoding.set(True)
    try:
        yield
    finally:
        _is_decoding.reset(token)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `rows @ weight.T + bias`, outside autograd."""
    if _suits_onednn(weight, weight.numel()):
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    if _is_decoding.get() and (count := rows.shape[0]) in _FEW_ROWS and _suits_swapping(weight):
        padded = functional.pad(rows, (0, 0, 0, -count % _LANES)) if count % _LANES else rows
        output = torch.ops.mkldnn._linear_pointwise.default(weight, padded, None, "none", [], "").T[:count].contiguous()
        return output if bias is None else output.add_(bias)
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


def _suits_swapping(weight: Tensor) -> bool:
    is_usual = weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()
    return is_usual and weight.numel() >= LEAST_WEIGHTS and _has_onednn_on_amd() and bool(torch.backends.mkldnn.enabled)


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
