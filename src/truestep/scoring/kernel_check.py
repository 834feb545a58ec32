"""Checks an attention kernel on the device in hand, forward and backward, before any result of it is used."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from truestep.errors import one_line
from truestep.models.out_of_memory import is_out_of_memory
from truestep.scoring.compiling import relative_gap
from truestep.scoring.flash import Branches
from truestep.scoring.flex import Blocks
from truestep.scoring.sdpa import Scoring, Tiles
from truestep.scoring.tree import build_tree

log = logging.getLogger(__name__)

VARLEN, FLEX = "varlen_attn", "flex_attention"

_WINDOWS = (3, 150)  # one that shows a key too many, and one that leaves whole blocks in sight


class KernelCase(NamedTuple):
    """All that decides which program a kernel runs for a layer."""

    device: torch.device
    dtype: torch.dtype
    heads_and_widths: tuple[tuple[int, int], ...]
    """Of the queries, the keys and the values."""
    scale: float
    softcap: float | None
    has_window: bool
    has_sinks: bool
    size: int | None
    """FlexAttention's bucket."""

    @staticmethod
    def of(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, size: int | None = None) -> "KernelCase":
        shapes = tuple((it.shape[1], it.shape[3]) for it in (query, key, value))
        features = scoring.scale, scoring.softcap, bool(scoring.window), scoring.sinks is not None
        return KernelCase(query.device, query.dtype, shapes, *features, size)


_verdicts: dict[tuple[str, KernelCase], bool] = {}


def passes(kernel: str, case: KernelCase) -> bool:
    """Tell whether the kernel gives what attention written out in fp32 does. Each case is tried once."""
    if (kernel, case) not in _verdicts:
        failure = _failure(kernel, case)
        if failure and all(has_passed for (other, _), has_passed in _verdicts.items() if other == kernel):
            log.warning(f"{kernel} fails its check on this device, so a slower kernel takes its place: {failure}")
        _verdicts[kernel, case] = not failure
    return _verdicts[kernel, case]


def _failure(kernel: str, case: KernelCase) -> str | None:
    if case.device.type == "meta":  # which has no values
        return None
    try:
        # The hooks keep this pass out of sight of activation checkpointing, which counts the tensors that are saved.
        with (
            saved_tensors_hooks(Tensor.detach, lambda it: it),
            torch.autocast(case.device.type, enabled=False),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            gap = _gap_of(kernel, case)
    except Exception as error:  # kernels and their compilers fail in many ways
        if is_out_of_memory(error):
            raise
        return one_line(error)[:200]
    is_coarse = case.dtype.itemsize < 4 or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return None if gap <= (3e-2 if is_coarse else 1e-4) else f"it is off by {gap:.1e}."


def _gap_of(kernel: str, case: KernelCase) -> float:
    """Measure the largest relative error of the output and gradients, on a forked tree that spans several blocks."""
    prompt, device = [1] * 200, case.device
    sequences = [[0] * 5, [*prompt, *[2] * 90], [*prompt, 3], [*prompt[:7], *[4] * 140]]
    tree, draws = build_tree([np.array(it, dtype=np.int32) for it in sequences]), torch.Generator().manual_seed(0)
    heads, width = case.heads_and_widths[0][0], case.heads_and_widths[2][1]
    shapes = [(1, its_heads, len(tree), its_width) for its_heads, its_width in case.heads_and_widths]
    *inputs, grad = (
        torch.randn(shape, generator=draws).to(device, case.dtype)
        for shape in [*shapes, *[(heads,)] * case.has_sinks, (1, len(tree), heads, width)]
    )
    inputs[0] /= case.scale * shapes[0][3] ** 0.5  # scores of about 1, whatever the layer's scale

    def results(attend: Callable[..., Tensor], dtype: torch.dtype, window: int | None) -> list[Tensor]:
        query, key, value, *sinks = leaves = [it.to(dtype, copy=True).requires_grad_() for it in inputs]
        scoring = Scoring(case.scale, 0.0, window, case.softcap, *sinks)
        output = attend(query, key, value, scoring)
        return [output.detach(), *torch.autograd.grad(output, leaves, grad.to(dtype))]

    fast = Branches(tree, device) if kernel == VARLEN else Blocks(tree, device, case.size)
    plain = Tiles(tree, device, is_fused=False)
    gaps: list[float] = []
    for window in _WINDOWS if case.has_window else [None]:
        found, expected = results(fast.attend, case.dtype, window), results(plain.attend, torch.float32, window)
        gaps += map(relative_gap, found, expected)
    return max(gaps)
