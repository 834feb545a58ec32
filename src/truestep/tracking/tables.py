"""The table that `verify` prints."""

from collections.abc import Iterable, Mapping
from typing import Any

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.table import Column, Table


def show_comparison(rows: Iterable[Mapping[str, Any]]) -> None:
    figures = (Column(title, justify="right") for title in ("micro-batches", "loss", "loss gap", "gradient gap"))
    table = Table("one step, computed", *figures, "", box=SIMPLE_HEAD, show_edge=False)
    for number, row in enumerate(rows):
        gaps = [f"{row['loss_gap']:.1e}", f"{row['gradient_gap']:.1e}", "same" if row["same"] else "DIFFERS"]
        table.add_row(row["name"], str(row["micro_batches"]), f"{row['loss']:.6f}", *(gaps if number else ()))
    Console(force_jupyter=False, markup=False, width=100).print(table)
