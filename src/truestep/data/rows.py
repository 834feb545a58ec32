"""A row and its origin, the error for a bad row, and the limits on a row's size."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

MAX_CHARACTERS = 16_000_000
MAX_VALUES = 2_000_000
MAX_COLUMNS = 16_384
MAX_DEPTH = 100
TOO_LARGE = f"the record is larger than the limit of {MAX_CHARACTERS:,} characters"
TOO_MANY_VALUES = f"the record has more than the limit of {MAX_VALUES:,} keys and values"
TOO_WIDE = f"the record has more than the limit of {MAX_COLUMNS:,} columns"
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels"

MAX_BYTES_HELD = 64_000_000
"""How much memory the rows that are held together may take, by `bytes_held`."""
_BYTES_OF_A_VALUE = 64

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


def check_depth(value: object, *, is_tree: bool = False) -> None:
    """Raise a `RowError` if a value is nested too deep. In a tree, as a parser makes it, no part occurs twice."""
    level = [value] if isinstance(value, dict | list | tuple) else []
    for _ in range(MAX_DEPTH):
        parts = (part for it in level for part in (it.values() if isinstance(it, dict) else it))
        if not (level := [part for part in parts if isinstance(part, dict | list | tuple)]):
            return
        if not is_tree:
            level = list({id(it): it for it in level}.values())
    raise RowError(TOO_DEEP)


def bytes_held(fields: Mapping[str, Any]) -> int:
    """Estimate the memory that a row takes, with all that is nested in it. Counting stops past `MAX_BYTES_HELD`."""
    size, waiting = len(fields) * _BYTES_OF_A_VALUE, list(fields.values())
    while waiting and size <= MAX_BYTES_HELD:
        value = waiting.pop()
        if isinstance(value, str | bytes):
            size += len(value)
        elif hasattr(value, "getexif"):  # a PIL image
            size += 4 * value.width * value.height
        elif isinstance(count := getattr(value, "nbytes", None), int) and getattr(value, "ndim", 0) > 1:
            size += count
        elif isinstance(value, dict | list | tuple):
            size += (len(value) + 1) * _BYTES_OF_A_VALUE
            if isinstance(value, dict):
                waiting += value.values()
            elif not set(map(type, value)) <= {int, float}:  # token ids need not be visited
                waiting += value
    return size


def row_count(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
