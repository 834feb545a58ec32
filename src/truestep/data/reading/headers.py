"""What CSV files and spreadsheets share: finding the header, and naming cells by it."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from truestep.config.roles import ALIASES, KNOWN, normal
from truestep.data.rows import Records, RowError

ROWS_SEARCHED = 50


class Header(NamedTuple):
    """Compares by how convincing it is."""

    known_names: int
    agreement: float
    """The share of the rows below that are as wide, or 0 for a single column."""
    place: int


def is_blank(cells: Sequence[Any]) -> bool:
    return all(isinstance(cell, str) and not cell.strip() for cell in cells)


def find_header(rows: Sequence[Sequence[Any]], known: Collection[str]) -> Header:
    """The first row with known names, which passes over a title. Failing that, the first of the usual width."""
    if not rows:
        return Header(0, 0, 0)
    scores = [len({normal(cell) for cell in row if len(str(cell)) < 200} & set(known)) for row in rows]
    widths = [_width(row) for row in rows]
    usual = Counter(widths).most_common(1)[0][0]
    full = next(place for place, width in enumerate(widths) if width >= usual)
    # A title or a cell of data may be `User` or `A` too, so one known name counts only if it makes a format alone.
    alone = {"text", "input_ids", *ALIASES["messages"]} | (set(known) - KNOWN)
    is_header = [score > 1 for score in scores]
    is_header[full] |= not alone.isdisjoint(map(normal, rows[full]))
    for place in range(full):
        is_header[place] |= list(map(normal, rows[place])) == ["text"]
    lone = (place for place, row in enumerate(rows) if usual == widths[place] == 1 and normal(row[0]) in alone)
    place = min([*(place for place, it in enumerate(is_header) if it), *lone], default=full)
    agreement = sum(len(row) == len(rows[place]) for row in rows[place:]) / len(rows[place:])
    return Header(scores[place], agreement if widths[place] > 1 else 0, place)


def _width(cells: Sequence[Any]) -> int:
    return next((len(cells) - back for back, cell in enumerate(reversed(cells)) if not is_blank([cell])), 0)


def passed_over(line: int) -> str:
    return f"the header is on line {line}, and what is above it is not read."


def named_rows(header: Sequence[Any], rows: Iterable[tuple[int, Any]], separator: str | None) -> Records:
    """With a `separator`, a row of another width is bad, since its cells may have slipped into other columns."""
    header = list(header[: _width(header)])
    names = [str(cell).strip() or f"column {number}" for number, cell in enumerate(header, 1)]
    repeated = {name for name, count in Counter(names).items() if count > 1}
    names = [f"{name} ({number})" if name in repeated else name for number, name in enumerate(names, 1)]
    width = len(names)
    for line, cells in rows:
        if isinstance(cells, RowError):
            yield line, cells
        elif separator and len(cells) != width and (len(cells) < width or _width(cells) > width):
            advice = f". Put a cell that holds {separator!r} in double quotes" if len(cells) > width else ""
            count = "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
            yield line, RowError(f"the row is ragged: it has {count}, but the header has {width}{advice}")
        elif cells[:width] != header:  # files that were joined repeat it
            # A sheet's cells beyond the header get names too, so that they are reported as not used.
            beyond = {f"column {at}": cell for at, cell in enumerate(cells[width:], width + 1) if not is_blank([cell])}
            yield line, dict(zip(names, [*cells, *[""] * (width - len(cells))], strict=False)) | beyond
