"""Attention over a tree through FlashAttention.

The nodes fall into runs without a jump, one for each leaf. A run's keys are its ancestors and itself, which is one
path, so it is one of FlashAttention's sequences of varying length, whose causal mask is aligned at the last key.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from truestep.models.devices import sent_to
from truestep.models.modes import attending_by
from truestep.packing.sdpa import Scoring
from truestep.packing.tree import TokenTree


class Branches:
    def __init__(self, tree: TokenTree, device: torch.device) -> None:
        bounds = [0, *(np.flatnonzero(np.diff(tree.depths) != 1) + 1), len(tree)]
        keys = [tree.seen_from(start, stop) for start, stop in pairwise(bounds)]
        self._keys = sent_to(device, np.concatenate(keys))
        self._lengths: dict[str, Any] = {
            "cu_seq_lens_q": sent_to(device, bounds, torch.int32),
            "cu_seq_lens_k": sent_to(device, np.cumsum([0, *map(len, keys)]), torch.int32),
            "max_length_q": int(np.diff(bounds).max()),
            "max_length_k": max(map(len, keys)),
        }

    def attend(
        self, kernel: str, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        with attending_by(layer, lambda _: kernel):  # transformers picks the version by the layer's config
            return ALL_ATTENTION_FUNCTIONS[kernel](
                layer,
                query,
                key.index_select(2, self._keys),
                value.index_select(2, self._keys),
                None,
                scaling=scoring.scale,
                dropout=scoring.dropout,
                sliding_window=scoring.window,
                softcap=scoring.softcap,
                s_aux=scoring.sinks,
                is_causal=True,
                **self._lengths,
            )[0]
