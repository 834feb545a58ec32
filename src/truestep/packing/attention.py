"""Causal attention over a token tree, as one of transformers' attention implementations.

The nodes are cut into consecutive tiles. In depth-first order, whatever a tile's nodes see outside the tile is an
ancestor of its first node. So a tile attends to that one path and to itself, under a small mask, and the cost grows
with the tree's size times its depth, not with its size squared.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from truestep.models.modes import configs_of
from truestep.packing.tree import TokenTree

_IMPLEMENTATION = "truestep_tree"

# A smaller tile wastes less work on masked pairs, a larger one makes fewer kernel calls.
_CPU_TILE, _ACCELERATOR_TILE = 128, 1024


class Tiles:
    """A tree's attention pattern, built once and used by every layer."""

    def __init__(self, tree: TokenTree, device: torch.device, tile_size: int | None = None) -> None:
        tile_size = tile_size or (_CPU_TILE if device.type == "cpu" else _ACCELERATOR_TILE)
        self.query_counts: list[int] = []
        self.key_counts: list[int] = []
        keys, start = [], 0
        while start < len(tree):
            # Every tile copies its ancestors' keys, so deep tiles are larger: the copies stay under three a node.
            stop = min(start + max(tile_size, int(tree.depths[start]) // 2), len(tree))
            keys.append(np.flatnonzero(tree.ends[:stop] > start))
            self.query_counts.append(stop - start)
            self.key_counts.append(len(keys[-1]))
            start = stop
        self.keys = torch.from_numpy(np.concatenate(keys)).to(device)
        self._depths, self._ends = (torch.from_numpy(array).to(device) for array in (tree.depths, tree.ends))
        self._masks: dict[tuple[int | None, torch.dtype], list[Tensor]] = {}

    @property
    def windows_used(self) -> set[int | None]:
        return {window for window, _ in self._masks}

    def masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        """For each tile, what is added to its [queries, keys] scores."""
        if (window, dtype) not in self._masks:
            self._masks[window, dtype] = [
                self._mask(keys[-query_count:, None], keys, window, dtype)
                for query_count, keys in zip(self.query_counts, self.keys.split(self.key_counts), strict=True)
            ]
        return self._masks[window, dtype]

    def _mask(self, queries: Tensor, keys: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
        visible = (keys <= queries) & (queries < self._ends[keys])
        if window:
            visible &= self._depths[queries] - window < self._depths[keys]
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_tiles: Tiles | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, nodes, width] and gives [1, nodes, heads, width], as transformers expects."""
    if tree_tiles is None:
        raise NotImplementedError("its layers do not hand extra arguments on to attention")
    if attention_mask is not None:
        raise NotImplementedError("its layers make attention masks of their own")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    # Only the CPU's fused kernel takes both a mask and fewer key heads than query heads.
    is_fused = softcap is None and s_aux is None
    repeats = 1 if is_fused and query.is_cpu else query.shape[1] // key.shape[1]

    def gathered(states: Tensor) -> tuple[Tensor, ...]:
        # One gather and one split for all tiles: slicing tile by tile makes a full-size gradient for each.
        states = states.index_select(2, tree_tiles.keys)
        return (states.repeat_interleave(repeats, dim=1) if repeats > 1 else states).split(tree_tiles.key_counts, dim=2)

    outputs = []
    queries, masks = query.split(tree_tiles.query_counts, dim=2), tree_tiles.masks(sliding_window, value.dtype)
    for q, k, v, mask in zip(queries, gathered(key), gathered(value), masks, strict=True):
        if is_fused:
            output = functional.scaled_dot_product_attention(
                q, k, v, mask, dropout, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
            )
        else:
            weights = _weights(q @ k.mT * scale, mask, softcap, sinks=s_aux)
            output = functional.dropout(weights, dropout).to(v.dtype) @ v
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1), None


def _weights(scores: Tensor, mask: Tensor, softcap: float | None, sinks: Tensor | None) -> Tensor:
    """Attention weights with what the fused kernel lacks: a soft cap, and a learnt score for attending to nothing."""
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.float() + mask
    if sinks is None:
        return scores.softmax(dim=-1)
    return (scores - torch.logaddexp(scores.logsumexp(dim=-1, keepdim=True), sinks.float().view(-1, 1, 1))).exp()


@contextmanager
def attending_over_trees(model: nn.Module) -> Iterator[None]:
    """Switch the model's attention for a while, so that between micro-batches it can still `generate`."""
    before = [(config, config._attn_implementation) for config in configs_of(model)]
    try:
        for config, _ in before:  # the key "" means this config, and not those nested in it
            config._attn_implementation = {"": _IMPLEMENTATION}
        yield
    finally:
        for config, implementation in before:
            config._attn_implementation = {"": implementation}


AttentionInterface.register(_IMPLEMENTATION, tree_attention)
