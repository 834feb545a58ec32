"""A row and its origin, the error for a bad row, and the limits on a row's size."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

MAX_CHARACTERS = 16_000_000
MAX_DEPTH = 100
TOO_LARGE = f"the record is larger than the limit of {MAX_CHARACTERS:,} characters"
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels"

Records = Iterator[tuple[int, object]]
"""What a reader yields: the line that each record starts on (0 without lines), and its value or a `RowError`."""


@dataclass(frozen=True)
class Row:
    fields: Mapping[str, Any]
    origin: str


class RowError(Exception):
    """One row cannot be used. Whoever catches it adds the row's origin."""


def place_in_list(index: int) -> str:
    return f"row {index + 1} (index {index})"


def check_depth(value: object) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = {id(it): it for it in level if isinstance(it, dict | list | tuple)}.values()
        if not containers:
            return
        level = [part for it in containers for part in (it.values() if isinstance(it, dict) else it)]
    raise RowError(TOO_DEEP)


def row_count(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
