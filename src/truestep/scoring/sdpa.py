"""Attention over a tree through SDPA, or written out.

The nodes are cut into consecutive tiles. In depth-first order, whatever a tile's nodes see outside the tile is an
ancestor of its first node. So a tile attends to that one path and to itself, under a small mask, and the cost grows
with the tree's size times its depth, not with its size squared.

Memory is linear in the nodes. A shallow tile has a bounded number of keys, so its mask and its copy of them are kept.
A deep tile keeps nothing, and is computed again in the backward pass.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from truestep.models.devices import sent_to
from truestep.scoring.tree import TokenTree

# A smaller tile wastes less work on masked pairs, a larger one makes fewer kernel calls.
_CPU_TILE, _ACCELERATOR_TILE = 64, 1024
_DEEP = 1024
_KEYS_MULTIPLE = 32
MOST_KEYS_KEPT = _DEEP + _ACCELERATOR_TILE
"""How many keys a shallow tile can have."""


class Scoring(NamedTuple):
    """What a layer does to the products of queries and keys."""

    scale: float
    dropout: float = 0.0
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    """For each head, a learnt score for attending to nothing."""


class _Tile(NamedTuple):
    start: int
    stop: int
    is_deep: bool


class Tiles:
    def __init__(
        self, tree: TokenTree, device: torch.device, tile_size: int | None = None, *, is_fused: bool = True
    ) -> None:
        self._tree, self._device, self._is_fused = tree, device, is_fused
        self._tiles = _cut(tree, tile_size or (_CPU_TILE if device.type == "cpu" else _ACCELERATOR_TILE))
        kept = [np.arange(0) if tile.is_deep else _keys_of(tile, tree) for tile in self._tiles]
        self.key_counts = list(map(len, kept))
        self._keys = sent_to(device, np.concatenate(kept))
        self._depths, self._ends = sent_to(device, tree.depths), sent_to(device, tree.ends)
        self._masks: dict[tuple[int | None, torch.dtype, int], list[Tensor]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Attend tile by tile, from [1, heads, nodes, width] to [1, nodes, heads, width]."""
        # In half precision, the CPU's fused kernel takes about four times as long as the products written out.
        is_slow = query.is_cpu and query.element_size() < 4
        is_fused = self._is_fused and not is_slow and scoring.softcap is None and scoring.sinks is None
        kernel, group = (_fused, 1) if is_fused else (_written_out, query.shape[1] // key.shape[1])
        query, key, value = (it.squeeze(0).transpose(0, 1) for it in (query, key, value))

        def from_afar(queries: Tensor, key: Tensor, value: Tensor, tile: _Tile) -> Tensor:
            seen = sent_to(self._device, _keys_of(tile, self._tree))
            mask = self._mask(tile, seen, scoring.window, value.dtype, group)
            return kernel(queries, key.index_select(0, seen), value.index_select(0, seen), mask, scoring)

        # One gather and one split for all tiles: slicing tile by tile makes a full-size gradient for each.
        keys, values = (it.index_select(0, self._keys).split(self.key_counts) for it in (key, value))
        queries = query.split([tile.stop - tile.start for tile in self._tiles])
        masks = self._kept_masks(scoring.window, value.dtype, group)
        outputs = [
            checkpoint(from_afar, q, key, value, tile, use_reentrant=False)
            if tile.is_deep
            else kernel(q, k, v, mask, scoring)
            for tile, q, k, v, mask in zip(self._tiles, queries, keys, values, masks, strict=True)
        ]
        return torch.cat(outputs).view(1, *query.shape[:2], -1)

    def _kept_masks(self, window: int | None, dtype: torch.dtype, group: int) -> list[Tensor]:
        if (form := (window, dtype, group)) not in self._masks:
            keys = self._keys.split(self.key_counts)
            self._masks[form] = [self._mask(tile, seen, *form) for tile, seen in zip(self._tiles, keys, strict=True)]
        return self._masks[form]

    def _mask(self, tile: _Tile, keys: Tensor, window: int | None, dtype: torch.dtype, group: int) -> Tensor:
        """Build the mask that is added to a tile's [queries, keys] scores, with each query's row `group` times."""
        queries = torch.arange(tile.start, tile.stop, device=self._device).repeat_interleave(group)[:, None]
        is_hidden = (queries < keys).logical_or_(self._ends[keys] <= queries)
        if window:
            is_hidden |= self._depths[keys] <= self._depths[queries] - window
        return torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf)


def _cut(tree: TokenTree, size: int) -> list[_Tile]:
    tiles, start = [], 0
    while start < len(tree):
        # A shallow tile keeps a copy of its ancestors' keys. It grows with them, so the copies stay under four a node.
        is_deep = (depth := int(tree.depths[start])) >= _DEEP
        stop = min(start + (2 * size if is_deep else size * max(1, depth // (2 * size))), len(tree))
        tiles.append(_Tile(start, stop, is_deep))
        start = stop
    return tiles


def _keys_of(tile: _Tile, tree: TokenTree) -> NDArray[np.int64]:
    """List the nodes that a tile sees, padded with the node after it, which it does not see.

    A CPU builds a kernel for each shape of product, so tiles should have few shapes.
    """
    keys = tree.seen_from(tile.start, tile.stop)
    padding = -len(keys) % _KEYS_MULTIPLE if tile.stop < len(tree) else 0
    return np.pad(keys, (0, padding), constant_values=tile.stop)


def _fused(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    """Attend with SDPA's fused kernel. The inputs and the output are [nodes, heads, width]."""
    group = queries.shape[1] // keys.shape[1]
    if group > 1 and not queries.is_cpu:  # only the CPU's kernel takes both a mask and fewer key heads
        keys, values = (it.repeat_interleave(group, dim=1) for it in (keys, values))
    q, k, v = (it.transpose(0, 1)[None] for it in (queries, keys, values))
    output = functional.scaled_dot_product_attention(
        q, k, v, mask, scoring.dropout, scale=scoring.scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return output.squeeze(0).transpose(0, 1)


def _written_out(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    """Attend with plain matrix products, from [nodes, heads, width] to [nodes, key heads, group, width].

    The query heads of a group become rows of one product, so that their keys are not repeated.
    """
    count, key_heads, cap = len(queries), keys.shape[1], scoring.softcap
    rows = queries.unflatten(1, (key_heads, -1)).transpose(0, 1).flatten(1, 2)
    if cap is None:
        scores = torch.baddbmm(mask, rows, keys.permute(1, 2, 0), alpha=scoring.scale)
    else:
        scores = cap * torch.tanh((rows @ keys.permute(1, 2, 0)).float() * (scoring.scale / cap)) + mask
    if scoring.sinks is None:
        weights = scores.softmax(dim=-1)
    else:
        scores, sinks = scores.float(), scoring.sinks.float().view(key_heads, -1, 1).repeat(1, count, 1)
        weights = (scores - torch.logaddexp(scores.logsumexp(dim=-1, keepdim=True), sinks)).exp()
    output = functional.dropout(weights, scoring.dropout).to(values.dtype) @ values.transpose(0, 1)
    return output.unflatten(1, (count, -1)).transpose(0, 1)
