"""Attention over a tree through SDPA, or written out.

The nodes are cut into consecutive tiles. In depth-first order, whatever a tile's nodes see outside the tile is an
ancestor of its first node. So a tile attends to that one path and to itself, under a small mask, and the cost grows
with the tree's size times its depth, not with its size squared.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from truestep.models.devices import sent_to
from truestep.packing.tree import TokenTree

# A smaller tile wastes less work on masked pairs, a larger one makes fewer kernel calls.
_CPU_TILE, _ACCELERATOR_TILE = 64, 1024


class Scoring(NamedTuple):
    """What a layer does to the products of queries and keys."""

    scale: float
    dropout: float = 0.0
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    """For each head, a learnt score for attending to nothing."""


class Tiles:
    def __init__(self, tree: TokenTree, device: torch.device, tile_size: int | None = None) -> None:
        tile_size = tile_size or (_CPU_TILE if device.type == "cpu" else _ACCELERATOR_TILE)
        self.query_counts: list[int] = []
        keys, start = [], 0
        while start < len(tree):
            # Every tile copies its ancestors' keys, so deep tiles are larger: the copies stay under three a node.
            stop = min(start + max(tile_size, int(tree.depths[start]) // 2), len(tree))
            keys.append(tree.seen_from(start, stop))
            self.query_counts.append(stop - start)
            start = stop
        self.key_counts = list(map(len, keys))
        self._keys, self._depths, self._ends = (
            sent_to(device, it) for it in (np.concatenate(keys), tree.depths, tree.ends)
        )
        self._masks: dict[tuple[int | None, torch.dtype], list[Tensor]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, *, fused: bool = True) -> Tensor:
        fused &= scoring.softcap is None and scoring.sinks is None
        # Only the CPU's fused kernel takes both a mask and fewer key heads than query heads.
        repeats = 1 if fused and query.is_cpu else query.shape[1] // key.shape[1]

        def gathered(states: Tensor) -> tuple[Tensor, ...]:
            # One gather and one split for all tiles: slicing tile by tile makes a full-size gradient for each.
            states = states.index_select(2, self._keys)
            return (states.repeat_interleave(repeats, dim=1) if repeats > 1 else states).split(self.key_counts, dim=2)

        outputs = []
        queries, masks = query.split(self.query_counts, dim=2), self._masks_for(scoring.window, value.dtype)
        for q, k, v, mask in zip(queries, gathered(key), gathered(value), masks, strict=True):
            if fused:
                output = functional.scaled_dot_product_attention(
                    q, k, v, mask, scoring.dropout, scale=scoring.scale, enable_gqa=q.shape[1] != k.shape[1]
                )
            else:
                output = functional.dropout(_weights(q @ k.mT, mask, scoring), scoring.dropout).to(v.dtype) @ v
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, dim=1)

    def _masks_for(self, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        """For each tile, what is added to its [queries, keys] scores."""
        if (window, dtype) not in self._masks:
            self._masks[window, dtype] = [
                self._mask(keys[-query_count:, None], keys, window, dtype)
                for query_count, keys in zip(self.query_counts, self._keys.split(self.key_counts), strict=True)
            ]
        return self._masks[window, dtype]

    def _mask(self, queries: Tensor, keys: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
        visible = (keys <= queries) & (queries < self._ends[keys])
        if window:
            visible &= self._depths[queries] - window < self._depths[keys]
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _weights(products: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    scores = products * scoring.scale
    if scoring.softcap is not None:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    scores = scores.float() + mask
    if scoring.sinks is None:
        return scores.softmax(dim=-1)
    sinks = scoring.sinks.float().view(-1, 1, 1)
    return (scores - torch.logaddexp(scores.logsumexp(dim=-1, keepdim=True), sinks)).exp()
