"""Attention over a tree through FlexAttention, whose block mask is worked out from the blocks' extremes alone."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from truestep.models.devices import sent_to
from truestep.packing.sdpa import Scoring
from truestep.packing.tree import TokenTree

BLOCK = 128
_SMALLEST_BUCKET = 1024
_NO_WINDOW = 2**30
_MOST_VARIANTS = 128  # of size, type and mode. Past its own limit of 8, torch would run it uncompiled


class Blocks:
    """Inputs are padded to a power of two, so that few sizes are compiled. No block of padding is computed."""

    def __init__(self, tree: TokenTree, device: torch.device) -> None:
        self.size = max(_SMALLEST_BUCKET, 1 << (len(tree) - 1).bit_length())
        self._node_count, self._device = len(tree), device
        self._depths, self._ends = (np.pad(it, (0, self.size - len(tree))) for it in (tree.depths, tree.ends))
        self._masks: dict[int | None, BlockMask] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        device, cap = query.device.type, scoring.softcap
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
        padding = (0, 0, 0, self.size - self._node_count)
        padded = (functional.pad(it.to(dtype), padding).contiguous() for it in (query, key, value))
        capped = None if cap is None else lambda score, *_: cap * torch.tanh(score / cap)
        with torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS):
            output = compiled_kernel()(*padded, capped, self.mask(scoring.window), scoring.scale, enable_gqa=True)
        return output[:, :, : self._node_count].transpose(1, 2).contiguous()

    def mask(self, window: int | None) -> BlockMask:
        if window not in self._masks:
            self._masks[window] = self._mask(window or _NO_WINDOW)
        return self._masks[window]

    def _mask(self, window: int) -> BlockMask:
        # The window goes into a tensor, so that every window is the same program.
        ends, depths, reach = (
            sent_to(self._device, it, torch.int32) for it in (self._ends, self._depths, self._depths + window)
        )

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < ends[key]) & (depths[query] < reach[key])

        some, whole = self._pairs_of_blocks(window)
        return BlockMask.from_kv_blocks(*self._listed(some & ~whole), *self._listed(whole), BLOCK, sees)

    def _pairs_of_blocks(self, window: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """As [query block, key block]: where some query may see some key, and where all see all."""
        ends, depths = self._ends.reshape(-1, BLOCK), self._depths.reshape(-1, BLOCK)
        starts = np.arange(0, self.size, BLOCK)
        first = starts[:, None]
        some = (starts <= first) & (first < ends.max(1)) & (depths.min(1)[:, None] < depths.max(1) + window)
        whole = (starts < first) & (first + BLOCK <= ends.min(1)) & (depths.max(1)[:, None] < depths.min(1) + window)
        return some, whole

    def _listed(self, pairs: NDArray[np.bool_]) -> tuple[Tensor, Tensor]:
        """For each query block, how many key blocks it has, and those first."""
        counts, order = pairs.sum(axis=1)[None, None], np.argsort(~pairs, axis=1, kind="stable")[None, None]
        return sent_to(self._device, counts, torch.int32), sent_to(self._device, order, torch.int32)


@cache
def compiled_kernel() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=False)
