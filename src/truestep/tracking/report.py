"""Reads the files of one run or several, and makes `report.html` of them: a page that needs nothing else."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from truestep.errors import InputError
from truestep.tracking.results import by_weights, results
from truestep.urls import without_passwords

_MOST_POINTS = 2000  # in a line; a chart has no more pixels


def write_report(folders: Sequence[Path], path: Path) -> None:
    runs = [_run(folder) for folder in folders]
    if len({run["name"] for run in runs}) < len(runs):
        runs = [run | {"name": str(folder)} for run, folder in zip(runs, folders, strict=True)]
    assets = files("truestep.tracking") / "assets"
    style, script = (
        "\n".join(assets.joinpath(name).read_text(encoding="utf-8") for name in names)
        for names in (("uPlot.min.css", "report.css"), ("uPlot.iife.min.js", "report.js"))
    )
    # An older run's record may hold a password.
    # With no `<` in it, the data cannot end its element. The script then sets it only as text.
    data = json.dumps(without_passwords(runs)).replace("<", "\\u003c")
    page = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<title>truestep</title>
<style>{style}</style>
<main></main>
<script type="application/json" id="runs">{data}</script>
<script>{script}</script>
</html>
"""
    try:
        (new := path.with_name(f".{path.name}.{os.getpid()}")).write_text(page, encoding="utf-8")
        new.replace(path)
    except OSError as error:
        with suppress(OSError):
            new.unlink()
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None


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


def _run(folder: Path) -> dict[str, Any]:
    record, notes = read_record(folder), read_lines(folder / "notes.jsonl")
    lines: dict[str, dict[int, float]] = {}
    history, kept = read_lines(folder / "metrics.jsonl"), record.get("kept_step")
    for row in by_weights(history, kept) + list(notes):
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float):
                # An older run does not say that a second evaluation at one step was of other weights or data.
                lines.setdefault(name, {}).setdefault(row["step"], value)
    return {
        "name": str(record["settings"].get("run_name") or folder.resolve().name),
        "record": {name: it for name, it in record.items() if name != "prompting"},  # which is text from the data
        "results": results(history, kept),
        "lines": {name: _thinned(sorted(points.items())) for name, points in lines.items()},
        "samples": list({note["step"]: note for note in notes if "samples" in note}.values()),
        "groups": sorted(read_lines(folder / "groups.jsonl"), key=lambda it: (it["step"], not it.get("is_training"))),
    }


def _thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Thin a line out to the lowest and the highest point of each stretch, so that no spike is lost."""
    if (size := -(-2 * len(points) // _MOST_POINTS)) <= 2:
        return points
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return sorted({points[-1], *(pick(it, key=lambda point: point[1]) for it in stretches for pick in (min, max))})
