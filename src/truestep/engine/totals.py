"""Averages that travel as a sum and a weight, so that they do not depend on how the work was split."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from truestep.objective import MicroBatch, Sums

Number = TypeVar("Number", float, torch.Tensor)


@dataclass
class Means:
    """Named averages, each as a sum and a weight."""

    sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    weights: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, name: str, total: float, weight: float) -> None:
        self.sums[name] += total
        self.weights[name] += weight

    def merge(self, other: "Means") -> None:
        for name, total in other.sums.items():
            self.add(name, total, other.weights[name])

    def as_plain(self) -> dict[str, list[float]]:
        return {name: [total, self.weights[name]] for name, total in self.sums.items()}

    @staticmethod
    def of(plain: dict[str, list[float]]) -> "Means":
        means = Means()
        for name, (total, weight) in plain.items():
            means.add(name, total, weight)
        return means

    def values(self) -> dict[str, float]:
        return {name: total / self.weights[name] for name, total in self.sums.items() if self.weights[name]}


class Totals:
    """The loss terms and metrics of a step or of an evaluation. They stay on the device until they are read."""

    def __init__(self, sums_per: str | None = None) -> None:
        """`sums_per` is a unit by which to divide even the terms that are sums."""
        self._sums_per = sums_per
        self.tokens = 0
        self._counts: defaultdict[str | None, float] = defaultdict(float)
        self._loss_by_unit: dict[str | None, float] = {}
        self._metrics = Means()
        self._unread: list[tuple[Any, Any, torch.Tensor]] = []

    def count(self, batch: MicroBatch) -> None:
        self.tokens += batch.tokens
        for unit, count in batch.counts.items():
            self._counts[unit] += count

    def __getstate__(self) -> dict[str, Any]:
        """Read the tensors first, so that all cross to other ranks as numbers in one collective."""
        self._read()
        return vars(self)

    @staticmethod
    def merged(by_rank: "list[Totals]") -> "Totals":
        total = Totals(by_rank[0]._sums_per)
        for part in by_rank:
            total.tokens += part.tokens
            total._metrics.merge(part.metrics)
            for unit, count in part._counts.items():
                total._counts[unit] += count
            for unit, loss in part._loss_by_unit.items():
                total._loss_by_unit[unit] = total._loss_by_unit.get(unit, 0.0) + loss
        return total

    def divided(self, total: Number, unit: str | None) -> Number:
        """Divide a term by its unit's count. This is the only division of a loss."""
        unit = unit or self._sums_per
        return total if unit is None else total / self._counts[unit]

    def add(self, sums: Sums) -> None:
        for total, unit in sums.losses.values():
            self._loss_by_unit.setdefault(unit, 0.0)
            self._unread.append((self._loss_by_unit, unit, total.detach()))
        for name, (total, weight) in sums.metrics.items():
            self._metrics.add(name, 0.0, weight)
            self._unread.append((self._metrics.sums, name, total.detach()))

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

    def _read(self) -> None:
        if self._unread:
            device = self._unread[0][2].device
            values = torch.stack([total.to(device, torch.float32) for _, _, total in self._unread]).tolist()
            for (totals, key, _), value in zip(self._unread, values, strict=True):
                totals[key] += value
            self._unread.clear()
