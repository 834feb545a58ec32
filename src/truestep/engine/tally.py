"""Averages that travel as a sum and a weight, so that they do not depend on how the work was split."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from truestep.objectives.base import MicroBatch, Sums


@dataclass
class Means:
    sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    weights: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, name: str, total: float, weight: float) -> None:
        self.sums[name] += total
        self.weights[name] += weight

    def merge(self, other: "Means") -> None:
        for name, total in other.sums.items():
            self.add(name, total, other.weights[name])

    def values(self) -> dict[str, float]:
        return {name: total / self.weights[name] for name, total in self.sums.items() if self.weights[name]}


@dataclass
class Tally:
    """The loss terms and metrics of a step or of an evaluation."""

    terms: Means = field(default_factory=Means)
    metrics: Means = field(default_factory=Means)
    tokens: int = 0

    @property
    def loss(self) -> float:
        return sum(self.terms.values().values())

    def add(self, batches: Sequence[MicroBatch], results: Sequence[Sums]) -> None:
        """Fetches all the sums from the device in one transfer."""
        entries = []
        for batch, sums in zip(batches, results, strict=True):
            self.tokens += batch.tokens
            entries += [(self.terms, name, total, batch.counts[name]) for name, total in sums.losses.items()]
            entries += [(self.metrics, name, total, weight) for name, (total, weight) in sums.metrics.items()]
        totals = torch.stack([total.float() for _, _, total, _ in entries]).tolist()
        for (means, name, _, weight), total in zip(entries, totals, strict=True):
            means.add(name, total, weight)


def total_counts(batches: Iterable[MicroBatch]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for batch in batches:
        counts.update(batch.counts)
    return counts
