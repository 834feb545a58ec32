"""The ways of putting several sequences into one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from truestep.models.devices import sent_to
from truestep.packing.attention import TreePattern
from truestep.packing.tree import build_tree

Layout = Literal["tree", "packed", "padded", "alone"]
"""`alone` is the plain computation, one whole sequence at a time. It is a last resort, not a setting."""


@dataclass(frozen=True)
class LaidOut:
    model_inputs: dict[str, Any]
    places: list[NDArray[np.int64]]
    """For each sequence, where each of its tokens is in the flattened output."""


def lay_out(
    sequences: Sequence[NDArray[np.int32]], layout: Layout, device: torch.device, kernel: str = "sdpa"
) -> LaidOut:
    def rows(array: NDArray[Any]) -> torch.Tensor:
        return sent_to(device, np.atleast_2d(array), torch.long)

    if layout == "tree":
        tree = build_tree(sequences)
        inputs = {"input_ids": rows(tree.tokens), "position_ids": rows(tree.depths)}
        return LaidOut(inputs | {"tree_pattern": TreePattern(tree, device, kernel)}, tree.paths)

    positions = [np.arange(len(sequence)) for sequence in sequences]
    lengths = np.array([len(sequence) for sequence in sequences])
    if layout == "packed":
        # No attention mask: given one, transformers stops looking for where the positions restart.
        inputs = {"input_ids": rows(np.concatenate(sequences)), "position_ids": rows(np.concatenate(positions))}
        starts = np.cumsum(lengths) - lengths
    else:
        is_token = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(is_token.shape, dtype=np.int64)
        ids[is_token] = np.concatenate(sequences)
        inputs = {"input_ids": rows(ids), "attention_mask": rows(is_token)}
        starts = np.arange(len(sequences)) * lengths.max()
    return LaidOut(inputs, [start + offsets for start, offsets in zip(starts, positions, strict=True)])
