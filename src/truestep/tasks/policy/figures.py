"""The metrics of a generation batch, which need no pass of the model."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from truestep.objective import Sums
from truestep.tasks.policy.advantages import Values, deviation, mean


def of_lengths(lengths: Sequence[int], is_truncated: Sequence[bool]) -> Sums:
    sums = with_means(Sums({}), {"completions/clipped_ratio": float(np.mean(is_truncated))})
    ended = [length for length, is_cut in zip(lengths, is_truncated, strict=True) if not is_cut]
    for name, values in ("length", lengths), ("terminated_length", ended):
        if values:
            sums.metrics[f"completions/mean_{name}"] = torch.tensor(sum(values)), len(values)
            sums.extremes[f"completions/min_{name}"] = torch.tensor(min(values)), "min"
            sums.extremes[f"completions/max_{name}"] = torch.tensor(max(values)), "max"
    return sums


def of_rewards(names: Sequence[str], rewards: Values, totals: Values) -> dict[str, float]:
    figures = {"reward": mean(totals).item(), "reward_std": deviation(totals).item()}
    for name, values in zip(names, rewards.T, strict=True):
        figures |= {f"rewards/{name}/mean": mean(values).item(), f"rewards/{name}/std": deviation(values).item()}
    return figures


def with_means(sums: Sums, figures: Mapping[str, float]) -> Sums:
    """Add figures that are averaged over steps. One that is undefined, as for a reward that never applied, is not."""
    sums.metrics.update({name: (torch.tensor(it), 1) for name, it in figures.items() if not np.isnan(it)})
    return sums
