"""Attention over a tree through FlashAttention: torch's own `varlen_attn`, or the package that a model asks for.

The nodes fall into runs without a jump, one for each leaf. A run's keys are its ancestors and itself, which is one
path, so it is one of FlashAttention's sequences of varying length, whose causal mask is aligned at the last key.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import Function, once_differentiable
from torch.nn.attention.varlen import varlen_attn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from truestep.models.devices import sent_to
from truestep.models.modes import attending_by
from truestep.scoring.sdpa import Scoring
from truestep.scoring.tree import TokenTree
from truestep.versions import VARLEN_WITH_GROUPED_QUERIES


def keys_a_node(tree: TokenTree) -> float:
    """Count the keys for each node, once each leaf has its own copy of its ancestors'."""
    return float((tree.depths[np.array(_run_bounds(tree)[1:]) - 1] + 1).sum() / len(tree))


def most_keys_a_node(group: int) -> int:
    """Return the most `keys_a_node` that is worth the copies. Keys are smaller where `group` query heads share each."""
    return 8 if group > 1 else 4


def sequence_bounds(queries: Sequence[int], keys: Sequence[int], device: torch.device) -> dict[str, Any]:
    """Build FlashAttention's arguments, under transformers' names, for sequences of these lengths end to end."""
    return {
        "cu_seq_lens_q": sent_to(device, np.cumsum([0, *queries]), torch.int32),
        "cu_seq_lens_k": sent_to(device, np.cumsum([0, *keys]), torch.int32),
        "max_length_q": max(queries),
        "max_length_k": max(keys),
    }


class Branches:
    def __init__(self, tree: TokenTree, device: torch.device) -> None:
        bounds = _run_bounds(tree)
        paths = [tree.seen_from(start, stop) for start, stop in pairwise(bounds)]
        keys = np.concatenate(paths)
        self._keys = sent_to(device, keys) if len(keys) > len(tree) else None
        self._bounds = sequence_bounds(np.diff(bounds).tolist(), list(map(len, paths)), device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        output: Any = varlen_attn(
            _by_token(query).contiguous(),
            self._along_paths(key),
            self._along_paths(value),
            *self._bounds.values(),
            scale=scoring.scale,
            window_size=(scoring.window - 1 if scoring.window else -1, 0),
            **VARLEN_WITH_GROUPED_QUERIES,
        )
        return output[None]

    def attend_by(
        self, kernel: str, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        """Attend through transformers' wrapper of the FlashAttention that `kernel` names."""
        key, value = (self._along_paths(it).transpose(0, 1)[None] for it in (key, value))
        options = dict(zip(("scaling", "dropout", "sliding_window", "softcap", "s_aux"), scoring, strict=True))
        with attending_by(layer, lambda _: kernel):  # transformers picks the version by the layer's config
            attend = ALL_ATTENTION_FUNCTIONS[kernel]
            return attend(layer, query, key, value, None, is_causal=True, **options, **self._bounds)[0]

    def _along_paths(self, states: Tensor) -> Tensor:
        return _by_token(states).contiguous() if self._keys is None else _Copies.apply(_by_token(states), self._keys)


class _Copies(Function):
    """`index_select` whose backward pass adds in fp32: in bf16, a prefix's many small gradients would round away."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.shape = index, states.shape
        return states.index_select(0, index)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, ctx.index, grad.float()), None


def _by_token(states: Tensor) -> Tensor:
    """Reshape [1, heads, nodes, width] to [nodes, heads, width]."""
    return states.squeeze(0).transpose(0, 1)


def _run_bounds(tree: TokenTree) -> list[int]:
    return [0, *(np.flatnonzero(np.diff(tree.depths) != 1) + 1).tolist(), len(tree)]
