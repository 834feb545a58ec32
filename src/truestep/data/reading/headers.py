"""Finds the header of a CSV file or a sheet, and names each row's cells by it."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import dropwhile, islice, zip_longest
from typing import NamedTuple

from truestep.config.roles import ALIASES, KNOWN, normal
from truestep.data.rows import MAX_COLUMNS, TOO_WIDE, Records, RowError

_ROWS_SEARCHED = 50

Rows = Iterable[tuple[int, Sequence[object] | RowError]]
"""Each row that is not blank, after the line that it starts on."""


class Header(NamedTuple):
    """The row that is taken for the header. Its first two fields say how sure that is."""

    known_names: int
    agreement: float
    """The share of the rows below that are as wide, or 0 for a single column."""
    place: int
    """Its index among the rows that are not blank."""
    line: int
    rows: Sequence[Sequence[object]]
    """It, and the first rows below it."""


def is_blank(cells: Sequence[object]) -> bool:
    return all(isinstance(cell, str) and not cell.strip() for cell in cells)


def find_header(head: Rows, known: Collection[str]) -> Header:
    """Find the first row with known column names, or else the first of the usual width, to skip a title."""
    numbered = list(islice(head, _ROWS_SEARCHED))
    if not (rows := [[""] if isinstance(cells, RowError) else cells for _, cells in numbered]):
        return Header(0, 0, 0, 1, [])
    scores = [len({normal(cell) for cell in row if len(str(cell)) < 200} & set(known)) for row in rows]
    widths = [_width(row) for row in rows]
    usual = Counter(widths).most_common(1)[0][0]
    full = next(place for place, width in enumerate(widths) if width >= usual)
    # A title or a cell of data may be `User` or `A` too, so one known name counts only if it makes a format alone.
    alone = {"text", "input_ids", *ALIASES["messages"]} | (set(known) - KNOWN)

    def is_header(place: int) -> bool:
        names = list(map(normal, rows[place]))
        is_lone_name = (usual == widths[place] == 1 and names[0] in alone) or (place < full and names == ["text"])
        return scores[place] > 1 or is_lone_name or (place == full and not alone.isdisjoint(names))

    place = next(filter(is_header, range(len(rows))), full)
    agreement = sum(len(row) == len(rows[place]) for row in rows[place:]) / len(rows[place:])
    return Header(scores[place], agreement if widths[place] > 1 else 0, place, numbered[place][0], rows[place:])


def _width(cells: Sequence[object]) -> int:
    return next((len(cells) - back for back, cell in enumerate(reversed(cells)) if not is_blank([cell])), 0)


def named_rows(rows: Rows, header: Header, notes: set[str], separator: str | None = None) -> Records:
    """Turn the rows below the header into dicts.

    With a `separator`, a row of another width is bad, since its cells may have slipped into other columns.
    """
    if header.place:
        notes.add(f"the header is on line {header.line}, and what is above it is not read.")
    header_cells, names = None, list[str]()
    for line, cells in dropwhile(lambda row: row[0] < header.line, rows):
        width = len(names)
        if isinstance(cells, RowError):
            yield line, cells
            if header_cells is None and line == header.line and header.rows and len(header.rows[0]) > MAX_COLUMNS:
                return  # or else a row of data would be taken for the header
        elif len(cells) > MAX_COLUMNS and _width(cells) > MAX_COLUMNS:
            yield line, RowError(TOO_WIDE)
            if header_cells is None:
                return
        elif header_cells is None:
            names = _column_names(header_cells := cells[: _width(cells)])
        elif separator and len(cells) != width and (len(cells) < width or _width(cells) > width):
            advice = f". Put a cell that holds {separator!r} in double quotes" if len(cells) > width else ""
            count = "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
            yield line, RowError(f"the row is ragged: it has {count}, but the header has {width}{advice}")
        elif cells[:width] != header_cells:  # files that were joined repeat it
            # A sheet's cells beyond the header get names too, so that they are reported as not used.
            beyond = {f"column {at}": cell for at, cell in enumerate(cells[width:], width + 1) if not is_blank([cell])}
            yield line, dict(zip_longest(names, cells[:width], fillvalue="")) | beyond


def _column_names(header: Sequence[object]) -> list[str]:
    names = [str(cell).strip() or f"column {number}" for number, cell in enumerate(header, 1)]
    counts = Counter(names)
    return [f"{name} ({number})" if counts[name] > 1 else name for number, name in enumerate(names, 1)]
