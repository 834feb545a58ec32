"""Attention over a tree through FlexAttention, whose block mask is worked out from the blocks' extremes alone."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from truestep.models.devices import sent_to
from truestep.scoring.compiling import MOST_VARIANTS
from truestep.scoring.sdpa import Scoring
from truestep.scoring.tree import TokenTree

BLOCK = 128
_SMALLEST_BUCKET = 1024
_NO_WINDOW = 2**30


def bucket_of(tree: TokenTree) -> int:
    """Return the size that a tree is padded to: a power of two, so that few sizes are compiled."""
    return max(_SMALLEST_BUCKET, 1 << (len(tree) - 1).bit_length())


class Blocks:
    """Attends over a padded tree under a block mask. No block of padding is computed."""

    def __init__(self, tree: TokenTree, device: torch.device, size: int | None = None) -> None:
        self.size = size or bucket_of(tree)
        self._node_count, self._device = len(tree), device
        self._depths, self._ends = (np.pad(it, (0, self.size - len(tree))) for it in (tree.depths, tree.ends))
        self._masks: dict[int | None, BlockMask] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        cap, sinks, count = scoring.softcap, scoring.sinks, self._node_count
        capped = None if cap is None else lambda score, *_: cap * torch.tanh(score / cap)
        options = {"enable_gqa": True, "return_aux": None if sinks is None else AuxRequest(lse=True)}
        # Always as if all three inputs were trained, so that a bucket is one program to compile and to check.
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(query.device.type, enabled=False),
            torch._dynamo.config.patch(recompile_limit=MOST_VARIANTS),
        ):
            padded = [functional.pad(it, (0, 0, 0, self.size - count)).contiguous() for it in (query, key, value)]
            padded = [it.requires_grad_() if it.is_cuda else it for it in padded]  # a CPU has no backward pass for it
            output = compiled_kernel()(*padded, capped, self.mask(scoring.window), scoring.scale, **options)
        if sinks is not None:  # a sink takes its share of each query's weights, and has no value
            output, extras = output
            shares = (extras.lse[:, :, :count] - sinks.float()[:, None]).sigmoid()
            output = (output[:, :, :count] * shares[..., None]).to(value.dtype)
        output = output[:, :, :count].transpose(1, 2).contiguous()
        return output if torch.is_grad_enabled() else output.detach()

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
        """Mark, as [query block, key block], where some query may see some key, and where all see all."""
        ends, depths = self._ends.reshape(-1, BLOCK), self._depths.reshape(-1, BLOCK)
        starts = np.arange(0, self.size, BLOCK)
        first = starts[:, None]
        some = (starts <= first) & (first < ends.max(1)) & (depths.min(1)[:, None] < depths.max(1) + window)
        whole = (starts < first) & (first + BLOCK <= ends.min(1)) & (depths.max(1)[:, None] < depths.min(1) + window)
        return some, whole

    def _listed(self, pairs: NDArray[np.bool_]) -> tuple[Tensor, Tensor]:
        """Count each query block's key blocks, and order them with those first."""
        counts, order = pairs.sum(axis=1)[None, None], np.argsort(~pairs, axis=1, kind="stable")[None, None]
        return sent_to(self._device, counts, torch.int32), sent_to(self._device, order, torch.int32)


@cache
def compiled_kernel() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=False)
