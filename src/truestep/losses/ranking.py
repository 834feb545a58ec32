"""The losses that sort over a whole step, made into sums over pairs.

A first pass without gradients finds each value's partner: the value of the same rank in the other list. With the
partners as constants, each pair's loss and gradient need only its own micro-batch.
"""

import torch
from torch import Tensor

from truestep.config.dpo import DPOConfig
from truestep.losses.preference import Answers, aot


def lists_of(name: str, chosen: Answers, rejected: Answers) -> Tensor:
    """Give the values that the loss sorts, as [upper or lower, pair]."""
    if name == "aot_unpaired":
        return torch.stack([chosen.log_ratio, rejected.log_ratio])
    margin = chosen.log_prob - rejected.log_prob
    return torch.stack([margin, (margin - (chosen.log_ratio - rejected.log_ratio)).detach()])


def partners_in(lists: Tensor) -> Tensor:
    in_order, order = lists.sort(dim=1, stable=True)
    return torch.empty_like(lists).scatter_(1, order, in_order.flip(0))


def ranked_loss(lists: Tensor, partners: Tensor, args: DPOConfig) -> Tensor:
    # Each match is met twice, once from either side. Its value counts once, and each side gives its own gradient.
    from_below = aot(partners[1], lists[1], args)
    return aot(lists[0], partners[0], args) + (from_below - from_below.detach())
