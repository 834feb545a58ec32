"""The terms of policy-gradient losses. Each is a pure function of tensors that broadcast to [completion, token].

A `log_ratio` is the log of a probability now over the same probability when it was sampled.
"""

import math

import torch
from torch import Tensor

_LEAST_LOG_WEIGHT, _MOST_LOG_WEIGHT = math.log(1e-8), 20.0


def clipped(ratio: Tensor, advantage: Tensor, low: float, high: float, cap: float | None = None) -> Tensor:
    """PPO's term (arXiv:1707.06347), with DAPO's two bounds. A `cap` bounds the ratio on both sides (INTELLECT-2)."""
    unclipped = ratio if cap is None else ratio.clamp(max=cap)
    return -torch.minimum(unclipped * advantage, ratio.clamp(low, high) * advantage)


def cispo(ratio: Tensor, advantage: Tensor, log_probs: Tensor, cap: float) -> Tensor:
    """REINFORCE under a capped importance weight, so that no token loses its gradient (arXiv:2506.13585)."""
    return -ratio.detach().clamp(max=cap) * advantage * log_probs


def sapo(ratio: Tensor, advantage: Tensor, positive: float, negative: float) -> Tensor:
    """A sigmoid gate in place of the clip, with a temperature for each sign of the advantage (arXiv:2511.20347)."""
    steepness = torch.where(advantage > 0, positive, negative)
    return -advantage * 4 / steepness * (steepness * (ratio - 1)).sigmoid()


def vespo_weight(
    log_ratio: Tensor, advantage: Tensor, positive: tuple[float, float], negative: tuple[float, float]
) -> Tensor:
    """`W^k e^(λ(1 - W))` of a whole completion's ratio W, with a (k, λ) for each sign (arXiv:2602.10693)."""
    power, rate = (torch.where(advantage >= 0, *pair) for pair in zip(positive, negative, strict=True))
    log_weight = log_ratio.detach().clamp(_LEAST_LOG_WEIGHT, _MOST_LOG_WEIGHT)
    return (power * log_weight + rate * (1 - log_weight.exp())).exp()


def kl_estimate(log_probs: Tensor, ref_log_probs: Tensor) -> Tensor:
    """The estimate of KL(policy‖reference) that is never negative, as in GRPO (arXiv:2402.03300)."""
    gap = ref_log_probs - log_probs
    return gap.expm1() - gap
