"""From the rewards of a generation batch to advantages. NaN stands for a reward that does not apply."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.config.grpo import GRPOConfig
from truestep.config.rloo import RLOOConfig

Values = NDArray[np.float64]
_EPSILON = 1e-4  # added to a deviation before dividing by it
_ROUNDING = 1e-12


class Advantages(NamedTuple):
    values: Values
    """[group, completion]. 0 where none is defined."""
    deviations: Values
    """Of the rewards that they came from: one for each group, or one for all."""

    @property
    def flat_share(self) -> float:
        return float(np.isclose(self.deviations, 0).mean())


def weighted_sum(rewards: Values, weights: Values) -> Values:
    """Sum over the last axis, which has the reward functions. The sum is NaN only where none applies."""
    return np.where(np.isnan(rewards).all(-1), np.nan, np.nansum(rewards * weights, -1))


def of_grpo(rewards: Values, weights: Values, args: GRPOConfig) -> Advantages:
    """Take each reward's distance from its group's mean. `rewards` is [group, completion, function]."""
    if args.multi_objective_aggregation == "normalize_then_sum":
        standard = centred(rewards, 1) / (deviation(rewards, 1) + _EPSILON)
        totals = weighted_sum(np.where(np.isnan(rewards), np.nan, np.nan_to_num(standard)), weights)
        distances, spread = centred(totals), deviation(totals)
    else:
        totals = weighted_sum(rewards, weights)
        distances, spread = centred(totals, 1), deviation(totals, None if args.scale_rewards == "batch" else 1)
        if args.scale_rewards == "none":
            return Advantages(np.nan_to_num(distances), spread)
    return Advantages(np.nan_to_num(distances / (spread + _EPSILON)), spread)


def of_rloo(rewards: Values, weights: Values, penalties: Values, args: RLOOConfig) -> Advantages:
    """Take each reward's distance from the mean of its siblings', after a penalty for each [group, completion]."""
    least, most = args.reward_clip_range or (-np.inf, np.inf)
    clipped = weighted_sum(rewards, weights).clip(least, most)
    totals = clipped - penalties
    counts = _count(totals, 1)
    values = centred(totals, 1) * counts / np.where(counts > 1, counts - 1, np.nan)
    if args.normalize_advantages:
        values = centred(values) / (deviation(values) + _EPSILON)
    return Advantages(np.nan_to_num(values), deviation(clipped, 1))  # with the penalties, no group would look flat


def mean(values: Values, axis: int | None = None) -> Values:
    counts = _count(values, axis)
    return np.nansum(values, axis, keepdims=True) / np.where(counts, counts, np.nan)


def centred(values: Values, axis: int | None = None) -> Values:
    """Subtract the mean. Equal values give exactly 0, however their mean rounds, and so need no pass."""
    distances, largest = values - mean(values, axis), np.nan_to_num(np.abs(values)).max(axis, keepdims=True)
    return np.where(np.abs(distances) <= _ROUNDING * largest, 0.0, distances)


def deviation(values: Values, axis: int | None = None) -> Values:
    """The sample standard deviation. It is 0 for an axis of length 1, and NaN if that is all that applies of more."""
    counts, length = _count(values, axis), values.size if axis is None else values.shape[axis]
    squares = np.nansum(centred(values, axis) ** 2, axis, keepdims=True)
    return np.sqrt(squares / np.where(counts > 1, counts - 1, 1 if length == 1 else np.nan))


def _count(values: Values, axis: int | None) -> NDArray[np.int64]:
    return np.sum(~np.isnan(values), axis, keepdims=True)
