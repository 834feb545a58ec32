"""A table of completions, on the console and as a Parquet file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from truestep.tracking.console import console, printable

Columns = dict[str, list[Any]]


def as_text(content: object) -> str:
    """Write messages one under the other. An answer alone needs no speaker."""
    if not (isinstance(content, list) and content and all(isinstance(it, Mapping) and "role" in it for it in content)):
        return str(content)
    said = ["\n".join(str(part) for name, part in it.items() if name != "role" and part) for it in content]
    if [it["role"] for it in content] == ["assistant"]:
        return said[0]
    return "\n".join(f"{it['role']}: {text}" for it, text in zip(content, said, strict=True))


def print_completions(title: str, columns: Columns) -> None:
    """Print each completion with its figures, and its prompt unless the row above has that."""
    table, before = Table(title=Text(printable(title)), show_lines=True), None
    for name, ratio in ("prompt", 2), ("completion", 3), ("", None):
        table.add_column(name, ratio=ratio, overflow="fold", max_width=None if ratio else 32)
    for values in zip(*columns.values(), strict=True):
        row = dict(zip(columns, values, strict=True))
        _, prompt, completion = (as_text(row.pop(name)) for name in ("step", "prompt", "completion"))
        figures = "\n".join(
            f"{name} {f'{it:.4g}' if isinstance(it, float) else as_text(it)}" for name, it in row.items()
        )
        table.add_row(*(Text(printable(it)) for it in ("" if prompt == before else prompt, completion, figures)))
        before = prompt
    if table.rows:
        table.expand = True
        console.print(table)


def write_completions(path: Path, columns: Columns) -> None:
    import pyarrow as pa  # type: ignore[import-untyped, unused-ignore]
    from pyarrow import parquet

    def array(values: list[Any]) -> Any:
        try:
            parquet.write_table(pa.table({"": (typed := pa.array(values))}), pa.MockOutputStream())
        except (pa.ArrowException, ValueError, OverflowError):  # values of several types, or of one that Parquet lacks
            return pa.array([json.dumps(it) for it in values])
        return typed

    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({name: array(values) for name, values in columns.items()})
    parquet.write_table(table, new := path.with_name(f".{path.name}.new"))
    new.replace(path)
