"""What each rank sends of its calls to a reward function, and joining what those have logged."""

import logging
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

log = logging.getLogger(__name__)

# A function's value under one of these names would be averaged into the trainer's, or take its place.
_OF_THE_TRAINER = re.compile(
    r"loss|step|epoch|learning_rate|grad_norm|num_tokens|total_flos|runtime|(samples|steps)_per_second"
    r"|reward|reward_std|frac_reward_zero_std|kl|entropy|entropy_coef|policy_loss|aux_loss|cispo_clip_ratio"
    r"|completions/(clipped_ratio|(mean|min|max)_(terminated_)?length)|(clip_ratio|sampling|vespo)/.*|(train|eval)_.*"
)


class Part(NamedTuple):
    """One function's results on one rank."""

    rewards: list[float]
    metrics: dict[str, list[float]]
    extra: dict[str, list[Any]]
    failure: str | None
    trace: str
    has_drawn: bool
    """Whether it drew from a global random generator."""


def mean_metrics(by_function: Iterable[tuple[str, list[Part]]], warned: set[str]) -> dict[str, float]:
    """Average the logged metrics. One that is logged once a call counts for as many completions as the call had."""
    sums: dict[str, tuple[float, float]] = {}
    for function, parts in ((name, [it for it in its if it.rewards]) for name, its in by_function):
        count = sum(len(it.rewards) for it in parts)
        for name in dict.fromkeys(name for it in parts for name in it.metrics):
            key = f"rewards/{function}/{name}" if _OF_THE_TRAINER.fullmatch(name) else name
            if key != name and key not in warned:
                warned.add(key)
                log.warning(f"log_metric: the trainer keeps the name {name!r} for itself, so that is logged as {key}.")
            is_once = all(len(it.metrics.get(name, ())) == 1 for it in parts)
            for part in parts:
                share = len(part.rewards) / count if is_once else 1.0
                for value in filter(math.isfinite, part.metrics.get(name, ())):
                    total, weight = sums.get(key, (0.0, 0.0))
                    sums[key] = total + share * value, weight + share
    return {name: total / weight for name, (total, weight) in sums.items()}


def extra_columns(by_function: Iterable[tuple[str, list[Part]]], warned: set[str]) -> dict[str, list[Any]]:
    """Join the logged columns. One of a wrong length is left out, with a warning unless it is among the `warned`."""
    found: dict[str, list[Any]] = {}
    for name, parts in by_function:
        for column in dict.fromkeys(column for it in parts for column in it.extra):
            lists = [it.extra.get(column, [None] * len(it.rewards)) for it in parts]
            if list(map(len, lists)) == [len(it.rewards) for it in parts]:
                found[f"{name}/{column}" if column in found else column] = [it for its in lists for it in its]
            elif column not in warned:
                warned.add(column)
                log.warning(f"log_extra takes one value for each completion, so {name}'s {column!r} is left out.")
    return found
