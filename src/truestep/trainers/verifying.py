"""`verify`: the table of the differences between variants of one step."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.table import Column, Table
from torch import nn

from truestep.engine.comparison import Variant, compare
from truestep.models.precision import split_tolerance

log = logging.getLogger(__name__)


def verified(model: nn.Module, variants: list[Variant], *, prints: bool) -> list[dict[str, Any]]:
    tolerance = split_tolerance(model)
    outcomes, is_random = compare(model, variants, [weight for weight in model.parameters() if weight.requires_grad])
    if is_random:
        log.warning("The loss is random even in eval mode, so the gaps are mostly its noise.")
    rows = [it._asdict() | {"same": max(it.loss_gap, it.gradient_gap) <= tolerance} for it in outcomes]
    if prints:
        _show(rows)
    return rows


def _show(rows: Iterable[Mapping[str, Any]]) -> None:
    figures = (Column(title, justify="right") for title in ("micro-batches", "loss", "loss gap", "gradient gap"))
    table = Table("one step, computed", *figures, "", box=SIMPLE_HEAD, show_edge=False)
    for number, row in enumerate(rows):
        gaps = [f"{row['loss_gap']:.1e}", f"{row['gradient_gap']:.1e}", "same" if row["same"] else "DIFFERS"]
        table.add_row(row["name"], str(row["micro_batches"]), f"{row['loss']:.6f}", *(gaps if number else ()))
    Console(force_jupyter=False, markup=False, width=100).print(table)
