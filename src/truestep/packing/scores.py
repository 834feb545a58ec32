"""What is read from a model's logits: a few numbers for each trained token."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class LogitTransform:
    """What a family does to its head's output: `cap * tanh(scale * x / cap)`, or just `scale * x`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, raw: Tensor) -> Tensor:
        if self.cap is not None:
            return raw.float().mul(self.scale / self.cap).tanh_() * self.cap
        return raw.float() if self.scale == 1 else raw.float() * self.scale

    def slope(self, logits: Tensor) -> Tensor | float:
        """The derivative, from the transform's output."""
        return self.scale if self.cap is None else logits.square().mul_(-self.scale / self.cap**2).add_(self.scale)


class Detail(IntEnum):
    """How many of the `TokenScores` are computed. The others are 0."""

    LOG_PROBS = 1
    METRICS = 2
    COLLISIONS = 3


class TokenScores(NamedTuple):
    """One entry for each trained token. Only `log_probs` carries a gradient."""

    log_probs: Tensor
    entropies: Tensor
    mean_logits: Tensor
    is_top: Tensor
    log_collisions: Tensor
    """The log of the chance that two draws give the same token."""

    @staticmethod
    def joined(parts: "list[TokenScores]") -> "TokenScores":
        return TokenScores(*map(torch.cat, zip(*parts, strict=True)))


class Targets(NamedTuple):
    """Trained tokens, each with the row of logits that rates it. A row where sequences fork has several."""

    rows: Tensor
    tokens: Tensor
