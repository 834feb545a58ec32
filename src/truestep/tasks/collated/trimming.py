"""Cutting a padded batch into parts of like length, each with only the padding that it needs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from truestep.models.precision import Precision


class Part(NamedTuple):
    rows: list[int]
    width: int


@dataclass(frozen=True)
class Trimming:
    token_axes: Mapping[str, Sequence[int]]
    """For each input, its axes that run along the tokens."""
    multiple: int
    """The collator's widths are multiples of this, and so are those of the parts."""
    pass_cost: int
    """What one more forward and backward pass costs, in tokens."""

    @staticmethod
    def of(singles: Sequence[Mapping[str, Any]], pass_cost: int) -> "Trimming | None":
        """Learn from rows that were each collated alone. Return None unless their width follows their length."""
        if any(_lengths(inputs) is None for inputs in singles):
            return None
        widths = [inputs["attention_mask"].shape[1] for inputs in singles]
        if len(set(widths)) < 2:  # as when the collator pads to a fixed length
            return None

        def follows(name: str, axis: int) -> bool:
            return [getattr(it.get(name), "shape", ())[axis : axis + 1] for it in singles] == [(it,) for it in widths]

        tensors = {name: value for name, value in singles[0].items() if isinstance(value, Tensor)}
        axes = {name: [axis for axis in range(1, it.ndim) if follows(name, axis)] for name, it in tensors.items()}
        return Trimming(axes, math.gcd(*widths), pass_cost)

    def parts(self, inputs: Mapping[str, Any]) -> list[Part]:
        """Choose the cheapest parts, counting padded tokens and `pass_cost`. The list is empty if it cannot be cut."""
        if (lengths := _lengths(inputs)) is None or not self._knows(inputs):
            return []
        rounded = -(-lengths // self.multiple) * self.multiple
        widths = np.minimum(rounded, inputs["attention_mask"].shape[1])
        order = np.argsort(-widths, kind="stable")
        return [Part(order[rows].tolist(), int(widths[order[rows.start]])) for rows in self._runs(widths[order])]

    def select(self, inputs: Mapping[str, Any], part: Part) -> dict[str, Any]:
        """Take one part's rows out of the inputs, and cut them to its width."""
        selected, count, rows = dict(inputs), len(inputs["attention_mask"]), torch.tensor(part.rows)
        for name, value in inputs.items():
            if isinstance(value, Tensor) and value.ndim:
                for axis in self.token_axes[name]:
                    value = value.narrow(axis, 0, part.width)
                selected[name] = value[rows]
            elif isinstance(value, list) and len(value) == count:
                selected[name] = [value[row] for row in part.rows]
        return selected

    def _knows(self, inputs: Mapping[str, Any]) -> bool:
        """Tell whether the batch has the form of those that were seen."""
        width = inputs["attention_mask"].shape[1]
        return all(
            name in self.token_axes and all(value.shape[axis : axis + 1] == (width,) for axis in self.token_axes[name])
            for name, value in inputs.items()
            if isinstance(value, Tensor)
        )

    def _runs(self, widths: NDArray[np.int64]) -> list[slice]:
        """Cut descending widths into the cheapest runs, as a shortest path over the places where they change."""
        edges = np.flatnonzero(np.diff(widths, prepend=-1, append=-1))
        costs, previous = np.zeros((2, len(edges)), dtype=np.int64)
        for stop in range(1, len(edges)):
            options = costs[:stop] + widths[edges[:stop]] * (edges[stop] - edges[:stop]) + self.pass_cost
            previous[stop], costs[stop] = options.argmin(), options.min()
        runs, stop = [], len(edges) - 1
        while stop:
            runs.append(slice(edges[previous[stop]], edges[stop]))
            stop = previous[stop]
        return runs[::-1]


def cost_of_a_pass(model: nn.Module, precision: Precision) -> int:
    """Estimate how many tokens take as long as a pass's fixed work: calling each layer, and adding up each gradient.

    It is worked out and not timed, so that a resumed run is cut as the unbroken one.
    """
    is_half = bool(precision.autocast_dtype) or next(model.parameters()).element_size() < 4
    if precision.device.type == "cpu":
        per_module, per_weight, flops = 1e-4, 2e-9, 2.5e11 if is_half else 1e11
    else:  # of a fast GPU, so that a slower one is given too few passes and not too many
        per_module, per_weight, flops = 2e-4, 1e-11, 5e14 if is_half else 1e14
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    multiplied = sum(weight.numel() for weight in model.parameters() if weight not in tables)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    seconds = per_module * sum(1 for _ in model.modules()) + per_weight * trained
    return math.ceil(seconds * flops / (6 * max(multiplied, 1)))


def _lengths(inputs: Mapping[str, Any]) -> NDArray[np.int64] | None:
    """Count each row's tokens, if these are rows of text that are padded on the right."""
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if not (isinstance(ids, Tensor) and isinstance(mask, Tensor) and mask.shape == ids.shape and mask.ndim == 2):
        return None
    is_token = mask.bool().cpu().numpy()
    lengths = is_token.sum(axis=1)
    return lengths if lengths.all() and (is_token == (np.arange(mask.shape[1]) < lengths[:, None])).all() else None
