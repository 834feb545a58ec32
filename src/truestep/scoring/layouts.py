"""The ways of putting several sequences into one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from truestep.models.devices import sent_to
from truestep.scoring.attention import TreePattern
from truestep.scoring.flash import sequence_bounds
from truestep.scoring.tree import build_tree

Layout = Literal["tree", "packed", "padded", "alone"]
"""`alone` is the plain computation, one whole sequence at a time. It is a last resort, not a setting."""

Packing = Literal["pattern", "bounds", "positions"]
"""What keeps packed sequences apart: the tree's attention, or else the model's own. That is given the sequences' bounds
besides their positions, if it takes such arguments."""


@dataclass(frozen=True)
class LaidOut:
    model_inputs: dict[str, Any]
    places: list[NDArray[np.int64]]
    """For each sequence, where each of its tokens is in the flattened output."""
    pattern: TreePattern | None = None


def has_pattern(layout: Layout, packing: Packing) -> bool:
    """Tell whether the tree's attention takes the place of the model's own."""
    return layout == "tree" or (layout == "packed" and packing == "pattern")


def lay_out(
    sequences: Sequence[NDArray[np.int32]],
    layout: Layout,
    device: torch.device,
    kernel: str = "sdpa",
    packing: Packing = "bounds",
) -> LaidOut:
    def rows(array: NDArray[Any]) -> torch.Tensor:
        return sent_to(device, np.atleast_2d(array), torch.long)

    inputs: dict[str, Any]
    if has_pattern(layout, packing):
        tree = build_tree(sequences, shares=layout == "tree")
        pattern = TreePattern(tree, device, kernel)
        inputs = {"input_ids": rows(tree.tokens), "position_ids": rows(tree.depths), f"{layout}_pattern": pattern}
        return LaidOut(inputs, tree.paths, pattern)

    positions = [np.arange(len(sequence)) for sequence in sequences]
    lengths = np.array([len(sequence) for sequence in sequences])
    if layout == "packed":
        # No attention mask: given one, transformers stops looking for where the positions restart.
        inputs = {"input_ids": rows(np.concatenate(sequences)), "position_ids": rows(np.concatenate(positions))}
        if packing == "bounds":  # or else FlashAttention works them out in every layer, and waits for the device
            inputs |= sequence_bounds(lengths.tolist(), lengths.tolist(), device)
        starts = np.cumsum(lengths) - lengths
    else:
        is_token = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(is_token.shape, dtype=np.int64)
        ids[is_token] = np.concatenate(sequences)
        inputs = {"input_ids": rows(ids), "attention_mask": rows(is_token)}
        starts = np.arange(len(sequences)) * lengths.max()
    return LaidOut(inputs, [start + offsets for start, offsets in zip(starts, positions, strict=True)])
