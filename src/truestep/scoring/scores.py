"""What is read from a model's logits: a few numbers for each trained token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

Scores = TypeVar("Scores", bound=tuple[Tensor, ...], covariant=True)
"""What a head gives: a named tuple of tensors, of which the first has a gradient."""


@dataclass(frozen=True)
class LogitTransform:
    """What a family does to its head's output: `cap * tanh(scale * x / cap)`, or just `scale * x`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, raw: Tensor) -> Tensor:
        return transformed(raw, self.scale, self.cap)

    def over(self, temperature: float) -> "LogitTransform":
        """Return the transform whose logits are this one's divided by a temperature."""
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)


def transformed(raw: Tensor, scale: float, cap: float | None) -> Tensor:
    """Compute the logits in fp32. This and `slope` take plain numbers, so that they can be compiled."""
    if cap is not None:
        return raw.float().mul(scale / cap).tanh_() * cap
    return raw.float() if scale == 1 else raw.float() * scale


def slope(logits: Tensor, scale: float, cap: float | None) -> Tensor | float:
    """Compute the transform's derivative from its output."""
    return scale if cap is None else logits.square().mul_(-scale / cap**2).add_(scale)


class Detail(IntEnum):
    """How many of the `TokenScores` are computed. The others are 0."""

    LOG_PROBS = 1
    METRICS = 2
    COLLISIONS = 3


class TokenScores(NamedTuple):
    """One entry for each trained token. `log_probs` has a gradient, and `entropies` if the head is told so."""

    log_probs: Tensor
    entropies: Tensor
    mean_logits: Tensor
    is_top: Tensor
    log_collisions: Tensor
    """The log of the chance that two draws give the same token."""


def joined(parts: Sequence[Scores]) -> Scores:
    """Concatenate the scores of several passes, field by field."""
    kind: Callable[..., Scores] = type(parts[0])
    return kind(*map(torch.cat, zip(*parts, strict=True)))


class Targets(NamedTuple):
    """Trained tokens, each with the row of logits that rates it. A row where sequences fork has several."""

    rows: Tensor
    tokens: Tensor
