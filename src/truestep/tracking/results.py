"""Tells which logged figures are of the run's own data, and which are of the model that it kept."""

from collections.abc import Mapping, Sequence
from typing import Any

OTHER_DATA = "other_data"
"""The key that numbers, from 1, the datasets that were evaluated under names which another's figures have."""

Row = Mapping[str, Any]


def named_apart(row: Row) -> Row:
    """Give the figures of other data names of their own, such as `eval_loss (other data)`."""
    if not (number := row.get(OTHER_DATA)):
        return row
    label = "other data" if number == 1 else f"other data {number}"
    figures = {f"{name} ({label})": it for name, it in row.items() if name not in ("step", "epoch", OTHER_DATA)}
    return figures | {"step": row.get("step")}


def by_weights(history: Sequence[Row], kept_step: int | None) -> list[Row]:
    """Name the figures apart, and put those from after the run at the step whose weights it went back to."""
    rows = list(map(named_apart, history))
    if kept_step is None:
        return rows
    end = max((place for place, row in enumerate(rows) if "train_runtime" in row), default=len(rows))
    return [{**row, "step": kept_step} if place > end else row for place, row in enumerate(rows)]


def results(history: Sequence[Row], kept_step: int | None) -> dict[str, tuple[float, int]]:
    """Return each figure's latest value and its step. Of steps after the kept one, only the whole run's count."""
    return {
        name: (value, row.get("step", 0))
        for row in by_weights(history, kept_step)
        for name, value in row.items()
        if isinstance(value, int | float)
        if kept_step is None
        or row.get("step", 0) <= kept_step
        or ("train_runtime" in row and str(name).startswith("train_"))
    }
