"""Reading a run's `run.json` and its JSONL files."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from truestep.errors import InputError


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Read the rows of a JSONL file that may be absent, or cut short by a kill."""
    rows = []
    with suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            with suppress(ValueError):
                rows.append(json.loads(line, parse_constant=lambda _: None))
    return [row for row in rows if isinstance(row, dict) and isinstance(row.get("step"), int)]


def read_record(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / "run.json").read_bytes(), parse_constant=lambda _: None)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"{folder} holds no run: its run.json cannot be read ({cause}).") from None
    if not isinstance(record, dict) or not isinstance(record.get("settings"), dict):
        raise InputError(f"{folder} holds no run: its run.json is not truestep's.")
    return record
