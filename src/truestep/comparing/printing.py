"""What `truestep eval` prints."""

import json
import os
import sys
from collections.abc import Sequence
from typing import TextIO

from truestep.comparing.figures import Figures, Result
from truestep.comparing.summary import Section, shown
from truestep.tracking.console import printable

_WORST_ROWS, _CHARACTERS = 3, 60
_QUOTED = ("reward", "margin", "bits_per_byte", "loss", "rejected_loss", "exact_match")


def print_results(results: Sequence[Result], sections: Sequence[Section], *, as_json: bool) -> None:
    """Print the totals and the worst rows. With `as_json`, standard output has only a line for each row."""
    lines = [line for section in sections for line in ("", section.title, *_aligned(section.cells))]
    if worst := worst_first(_imperfect(results))[:_WORST_ROWS]:
        lines += ["", "The worst rows" + " against the baseline" * (len(results[0].figures) > 1), *map(_briefly, worst)]
    _write([*map(printable, lines), ""], sys.stderr if as_json else sys.stdout)
    if as_json:
        _write([json.dumps(it.as_json()) for it in results], sys.stdout)


def worst_first(results: Sequence[Result]) -> list[Result]:
    return sorted(results, key=lambda it: it.badness, reverse=True)


def _imperfect(results: Sequence[Result]) -> list[Result]:
    """Leave out the rows that the model has right. Rewards have no scale, so there it is those with the highest."""
    rewards = [its["reward"].value for it in results for its in it.figures if "reward" in its]
    perfect = {"reward": max(rewards, default=0), "exact_match": 1, "preference_accuracy": 1, "token_accuracy": 1}

    def is_perfect(own: Figures) -> bool:
        return next((own[name].value == best for name, best in perfect.items() if name in own), not own)

    return [it for it in results if not is_perfect(it.figures[0])]


def _aligned(cells: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = "<>>>>><"
    return [
        "".join(f"  {it:{side}{width}}" for it, side, width in zip(line, sides, widths, strict=False)).rstrip()
        for line in cells
    ]


def _briefly(result: Result) -> str:
    asked = " ".join(turns[-1][1].split()) if (turns := result.row.turns) else ""
    asked = asked if len(asked) <= _CHARACTERS else f"{asked[:_CHARACTERS]}..."
    name = next((it for it in _QUOTED if it in result.figures[0]), "")
    figure = " against ".join(shown(name, it[name].value) for it in result.figures if name in it)
    return "  ".join(["", *filter(None, [f"{result.row.origin}:", f"{name} {figure}".strip(), asked])])


def _write(lines: Sequence[str], file: TextIO) -> None:
    encoding = file.encoding or "utf-8"
    try:
        for line in lines:
            print(line.encode(encoding, "backslashreplace").decode(encoding), file=file)
        file.flush()
    except BrokenPipeError:  # as under `head`, which has what it wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())
