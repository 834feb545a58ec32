"""Causal attention over a token tree, as one of transformers' attention implementations."""

from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from truestep.models.modes import attending_by, is_flash
from truestep.packing.flash import Branches
from truestep.packing.flex import Blocks
from truestep.packing.sdpa import Scoring, Tiles
from truestep.packing.tree import TokenTree

_IMPLEMENTATION = "truestep_tree"


class TreePattern:
    """Which nodes of a tree see which, in the form that a kernel takes. It is built once, and used by every layer."""

    def __init__(self, tree: TokenTree, device: torch.device, kernel: str = "sdpa") -> None:
        """`kernel` is named as an `attn_implementation`."""
        self._tree, self._device, self._kernel = tree, device, kernel
        self.windows_used: set[int | None] = set()

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        self.windows_used.add(scoring.window)
        is_half = query.element_size() == 2 or torch.is_autocast_enabled(query.device.type)
        if is_flash(self._kernel) and is_half:
            return self._branches.attend(self._kernel, layer, query, key, value, scoring)
        if self._kernel == "flex_attention" and not scoring.dropout and scoring.sinks is None:
            return self._blocks.attend(query, key, value, scoring)
        return self._tiles.attend(query, key, value, scoring, fused=self._kernel != "eager")

    @cached_property
    def _tiles(self) -> Tiles:
        return Tiles(self._tree, self._device)

    @cached_property
    def _blocks(self) -> Blocks:
        return Blocks(self._tree, self._device)

    @cached_property
    def _branches(self) -> Branches:
        return Branches(self._tree, self._device)


def kernel_for_trees(implementation: str, device: torch.device) -> str:
    """The model's own attention if a tree can run on it, and otherwise SDPA."""
    is_flex = implementation == "flex_attention" and device.type == "cuda"  # elsewhere it has no backward pass
    return implementation if implementation == "eager" or is_flex or is_flash(implementation) else "sdpa"


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_pattern: TreePattern | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, nodes, width] and gives [1, nodes, heads, width], as transformers expects."""
    if tree_pattern is None:
        raise NotImplementedError("its layers do not hand extra arguments on to attention")
    if attention_mask is not None:
        raise NotImplementedError("its layers make attention masks of their own")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return tree_pattern.attend(module, query, key, value, Scoring(scale, dropout, sliding_window, softcap, s_aux)), None


def attending_over_trees(model: nn.Module) -> AbstractContextManager[None]:
    """Only for a while, so that between micro-batches the model can still `generate`."""
    return attending_by(model, lambda _: _IMPLEMENTATION)


AttentionInterface.register(_IMPLEMENTATION, tree_attention)
