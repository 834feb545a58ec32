"""Averages that travel as a sum and a weight, so that they do not depend on how the work was split."""

from collections import Counter, defaultdict
from typing import Any, TypeVar

import torch

from truestep.objective import MicroBatch, Sums

Number = TypeVar("Number", float, torch.Tensor)


Means = dict[str, list[float]]
"""Named averages, each as its sum and its weight."""


def add_to(means: Means, more: Means) -> None:
    for name, (total, weight) in more.items():
        before = means.get(name, [0.0, 0.0])
        means[name] = [before[0] + total, before[1] + weight]


def averages(means: Means) -> dict[str, float]:
    return {name: total / weight for name, (total, weight) in means.items() if weight}


Extremes = dict[str, tuple[float, str]]
"""Named minima and maxima, each as its value and "min" or "max"."""


def widen(extremes: Extremes, more: Extremes) -> None:
    for name, (value, kind) in more.items():
        pick = min if kind == "min" else max
        extremes[name] = pick(value, extremes.get(name, (value,))[0]), kind


def figures(means: Means, extremes: Extremes) -> dict[str, float]:
    return averages(means) | {name: value for name, (value, _) in extremes.items()}


class Totals:
    """The loss terms and metrics of a step or of an evaluation. They stay on the device until they are read."""

    def __init__(self, sums_per: str | None = None) -> None:
        """Start at zero. `sums_per` is a unit by which to divide even the terms that are sums."""
        self._sums_per = sums_per
        self.tokens = 0
        self._counts: Counter[str | None] = Counter()
        self._loss_by_unit: defaultdict[str | None, float] = defaultdict(float)
        self._metrics: Means = {}
        self._unread: list[tuple[Any, object, torch.Tensor]] = []
        """Each tensor, after the container and the key to which its value is to be added."""
        self._extremes: Extremes = {}
        self._unread_extremes: list[tuple[str, torch.Tensor, str]] = []

    def count(self, batch: MicroBatch) -> None:
        self.tokens += batch.tokens
        self._counts.update(batch.counts)

    def __getstate__(self) -> dict[str, Any]:
        """Read the tensors first, so that all cross to other ranks as numbers in one collective."""
        self._read()
        return vars(self)

    @staticmethod
    def merged(by_rank: "list[Totals]") -> "Totals":
        total = Totals(by_rank[0]._sums_per)
        for part in by_rank:
            total.tokens += part.tokens
            add_to(total._metrics, part.metrics)
            widen(total._extremes, part.extremes)
            total._counts.update(part._counts)
            for unit, loss in part._loss_by_unit.items():
                total._loss_by_unit[unit] += loss
        return total

    def divided(self, total: Number, unit: str | None) -> Number:
        """Divide a term by its unit's count. This is the only division of a loss."""
        if (unit := unit or self._sums_per) and unit not in self._counts:
            raise KeyError(f"A loss term averages over {unit!r}, but the splitter counts only {list(self._counts)}.")
        return total if unit is None else total / self._counts[unit]

    def add(self, sums: Sums) -> None:
        for total, unit in sums.losses.values():
            self._unread.append((self._loss_by_unit, unit, total.detach()))
        for name, (total, weight) in sums.metrics.items():
            self._metrics.setdefault(name, [0.0, 0.0])[1] += weight
            self._unread.append((self._metrics[name], 0, total.detach()))
        self._unread_extremes += [(name, value.detach(), kind) for name, (value, kind) in sums.extremes.items()]

    @property
    def loss(self) -> float | None:
        """The sum of the divided terms, or None if nothing had labels."""
        self._read()
        terms = [self.divided(total, unit) for unit, total in self._loss_by_unit.items()]
        return sum(terms) if terms else None

    @property
    def metrics(self) -> Means:
        self._read()
        return self._metrics

    @property
    def extremes(self) -> Extremes:
        self._read()
        return self._extremes

    def _read(self) -> None:
        if tensors := [it for _, _, it in self._unread] + [it for _, it, _ in self._unread_extremes]:
            values = iter(torch.stack([it.to(tensors[0].device, torch.float32) for it in tensors]).tolist())
            for totals, key, _ in self._unread:
                totals[key] += next(values)
            for name, _, kind in self._unread_extremes:
                widen(self._extremes, {name: (next(values), kind)})
            self._unread, self._unread_extremes = [], []
