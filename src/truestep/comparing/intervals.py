"""Means over rows, with 95% intervals. The rows are taken as independent draws, and a row's tokens are not."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]
_LEVEL = 0.95
_Z = NormalDist().inv_cdf((1 + _LEVEL) / 2)


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None = None
    """A single row gives none."""


class Sample(NamedTuple):
    """A value for each row, and its weight in the mean: its tokens, or 1."""

    values: Values
    weights: Values

    @property
    def mean(self) -> float:
        return float(np.average(self.values, weights=self.weights))

    @property
    def residuals(self) -> Values:
        """How far each row pulls the mean, by the delta method."""
        return (self.values - self.mean) * self.weights / self.weights.mean()

    @property
    def is_yes_or_no(self) -> bool:
        return bool(np.isin(self.values, (0, 1)).all() and (self.weights == 1).all())


def share_of(values: Values) -> Estimate:
    """Give a share of rows Wilson's interval."""
    mean, count = float(values.mean()), len(values)
    pull = _Z**2 / count
    centre, half = mean + pull / 2, _Z * np.sqrt((mean * (1 - mean) + pull / 4) / count)
    return Estimate(mean, (float(centre - half) / (1 + pull), float(centre + half) / (1 + pull)))


def difference(first: Sample, second: Sample) -> Estimate:
    """Subtract two means over the same rows. With equal weights, the interval is that of the paired t-test."""
    gap, residuals = first.mean - second.mean, first.residuals - second.residuals
    if (count := len(residuals)) < 2:
        return Estimate(gap)
    half = t_quantile(count - 1) * float(residuals.std(ddof=1)) / count**0.5
    return Estimate(gap, (gap - half, gap + half))


def difference_of_shares(first: Sample, second: Sample) -> Estimate:
    """Use the interval of Bonett and Price, since the t-test's has no width where a few rows all agree."""
    count, changes = len(first.values) + 2, first.values - second.values
    gained, lost = (float((changes == it).sum() + 1) / count for it in (1, -1))
    half = _Z * ((gained + lost - (gained - lost) ** 2) / count) ** 0.5
    return Estimate(first.mean - second.mean, (max(gained - lost - half, -1.0), min(gained - lost + half, 1.0)))


def t_quantile(freedom: int) -> float:
    """Find the t that bounds the middle 95%. With t = √n tan θ, the density of θ is in proportion to cos^(n-1) θ."""
    angles = np.linspace(0, min(np.pi / 2, 10 / freedom**0.5), 20_001)
    areas = np.cumsum([0, *np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1)])
    return float(freedom**0.5 * np.tan(np.interp(_LEVEL * areas[-1], areas, angles)))
