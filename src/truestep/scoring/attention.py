"""Causal attention over a token tree, as one of transformers' attention implementations."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from truestep.models.casts import compute_dtype
from truestep.models.devices import is_a_gpu
from truestep.models.modes import attending_by, is_flash
from truestep.scoring.flash import Branches, keys_a_node, most_keys_a_node
from truestep.scoring.flex import Blocks, bucket_of
from truestep.scoring.kernel_check import FLEX, VARLEN, KernelCase, passes
from truestep.scoring.sdpa import Scoring, Tiles
from truestep.scoring.tree import TokenTree

_IMPLEMENTATION = "truestep_tree"


class TreePattern:
    """Holds which nodes of a tree see which, in the form that a kernel takes. All layers share one."""

    def __init__(self, tree: TokenTree, device: torch.device, kernel: str = "sdpa") -> None:
        """Prepare to attend over a tree. `kernel` is the one to prefer, as `kernel_for_trees` names it."""
        self._tree, self._kernel = tree, kernel
        self.windows_used: set[int | None] = set()
        self.kernels_used: set[str] = set()
        # Each is built when a layer first needs it.
        self._keys_a_node = cache(partial(keys_a_node, tree))
        self._tiles = cache(partial(Tiles, tree, device, is_fused=kernel != "eager"))
        self._blocks, self._branches = cache(partial(Blocks, tree, device)), cache(partial(Branches, tree, device))
        self.for_mixers: Callable[[type], Any] = cache(lambda way: way(tree, device))
        """Gives the tree as a hybrid model's convolutions and scans take it."""

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        dtype = compute_dtype(value)
        query, key, value = (it.to(dtype) for it in (query, key, value))
        kernel = self._kernel_for(query, key, value, scoring)
        self.windows_used.add(scoring.window)
        self.kernels_used.add(kernel)
        if is_flash(kernel):
            return self._branches().attend_by(kernel, layer, query, key, value, scoring)
        layout = self._branches if kernel == VARLEN else self._blocks if kernel == FLEX else self._tiles
        return layout().attend(query, key, value, scoring)

    def _kernel_for(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> str:
        """Choose the fastest kernel that suits the layer and the tree, and that has passed its check."""
        is_half = query.element_size() == 2
        if self._kernel == "eager" or (is_flash(self._kernel) and is_half):
            return self._kernel
        if self._kernel not in (VARLEN, FLEX) or scoring.dropout:
            return "sdpa"
        is_usual = is_half and scoring.softcap is None and scoring.sinks is None and query.shape[3] == value.shape[3]
        is_wide = self._keys_a_node() > most_keys_a_node(query.shape[1] // key.shape[1])
        suits_varlen = self._kernel == VARLEN and is_usual and not is_wide
        if suits_varlen and passes(VARLEN, KernelCase.of(query, key, value, scoring)):
            return VARLEN
        return FLEX if passes(FLEX, KernelCase.of(query, key, value, scoring, bucket_of(self._tree))) else "sdpa"


def kernel_for_trees(implementation: str, device: torch.device, supports_sdpa: bool = True) -> str:
    """Name the kernel to prefer. A family that is eager only as SDPA lacks its sinks or soft cap gets a GPU's too."""
    if is_flash(implementation) or (implementation == "eager" and (supports_sdpa or not is_a_gpu(device))):
        return implementation
    if not is_a_gpu(device):  # elsewhere `varlen_attn` does not run, and FlexAttention has no backward pass
        return "sdpa"
    return FLEX if implementation == FLEX else VARLEN


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_pattern: TreePattern | None = None,
    packed_pattern: TreePattern | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Attend over a tree, from [1, heads, nodes, width] to [1, nodes, heads, width], as transformers expects."""
    if (pattern := tree_pattern or packed_pattern) is None:
        raise NotImplementedError("its layers do not hand extra arguments on to attention")
    if attention_mask is not None:
        raise NotImplementedError("its layers make attention masks of their own")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return pattern.attend(module, query, key, value, Scoring(scale, dropout, sliding_window, softcap, s_aux)), None


def attending_over_trees(model: nn.Module) -> AbstractContextManager[None]:
    """Switch the model to tree attention, only for a while, so that between micro-batches it can still `generate`."""
    return attending_by(model, lambda _: _IMPLEMENTATION)


AttentionInterface.register(_IMPLEMENTATION, tree_attention)
