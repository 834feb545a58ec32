"""What each rank sends of its calls to a reward function, and joining what those have logged."""

import logging
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

log = logging.getLogger(__name__)


class Part(NamedTuple):
    """One function's results on one rank."""

    rewards: list[float]
    metrics: dict[str, list[float]]
    extra: dict[str, list[Any]]
    failure: str | None
    trace: str
    has_drawn: bool
    """Whether it drew from a global random generator."""


def mean_metrics(by_function: Iterable[list[Part]]) -> dict[str, float]:
    """Average the logged metrics. One that is logged once a call counts for as many completions as the call had."""
    sums: dict[str, tuple[float, float]] = {}
    for parts in ([it for it in its if it.rewards] for its in by_function):
        count = sum(len(it.rewards) for it in parts)
        for name in dict.fromkeys(name for it in parts for name in it.metrics):
            is_once = all(len(it.metrics.get(name, ())) == 1 for it in parts)
            for part in parts:
                share = len(part.rewards) / count if is_once else 1.0
                for value in filter(math.isfinite, part.metrics.get(name, ())):
                    total, weight = sums.get(name, (0.0, 0.0))
                    sums[name] = total + share * value, weight + share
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
