"""Reads CSV and its relatives with `csv.reader`. Cells stay text."""

import csv
import io
import re
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import IO

from truestep.data.reading.headers import Header, Rows, find_header, is_blank, named_rows
from truestep.data.reading.text_files import TextFile
from truestep.data.rows import MAX_CHARACTERS, MAX_VALUES, TOO_LARGE, TOO_MANY_VALUES, Records, RowError

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*$', re.IGNORECASE)
_HEAD_CHARACTERS = 1 << 18
_LINES_OF_A_CELL = 200


def find_separator(source: TextFile, known: Collection[str]) -> tuple[str, Header]:
    """Pick the separator that gives the best header. `csv.Sniffer` gives up on many files whose cells are prose."""
    with source.open() as file:
        head = file.read(_HEAD_CHARACTERS)
    stated = _SEP_LINE.match(head.partition("\n")[0])
    candidates = stated[1].replace('"', ",") if stated else _SEPARATORS
    headers = {it: find_header(_rows(io.StringIO(head), it), known) for it in candidates}
    separator, header = max(headers.items(), key=lambda it: (it[1].known_names, it[1].agreement))
    return separator if header.rows and len(header.rows[0]) > 1 else _NO_SEPARATOR, header


def delimited_records(source: TextFile, known: Collection[str], notes: set[str]) -> Records:
    """Yield the rows, under a header with `known` names. Adds what the user should know to `notes`."""
    separator, header = find_separator(source, known)
    with source.open() as file:
        rows = _rows(file, separator, skips_space=separator != _NO_SEPARATOR and _is_padded(header))
        yield from named_rows(_noting_merges(rows, separator, notes), header, notes, separator)


def _is_padded(header: Header) -> bool:
    """Tell whether the header, and most cells that need no quotes, have a space after the separator."""
    names, *rows = ([str(cell) for cell in row[1:] if cell] for row in header.rows)
    spaced = [cell.startswith(" ") for row in rows for cell in row if not re.search(r'[,;|\t\n"]', cell)]
    return all(name.startswith(" ") for name in names) and sum(spaced) * 2 >= len(spaced)


def _noting_merges(rows: Rows, separator: str, notes: set[str]) -> Rows:
    """Note the first cell that seems to hold several rows, as two stray quotes in an unquoted file make it."""
    may_note = separator in "\t|"
    for line, cells in rows:
        if may_note and isinstance(cells, list):
            pieces = separator.join(cells).split("\n")
            if len(pieces) > 1 and all(piece.count(separator) == len(cells) - 1 for piece in pieces):
                notes.add(f"a quoted cell on line {line} spans lines that look like rows. It is read as one cell.")
                may_note = False
        yield line, cells


def _rows(file: IO[str], separator: str, *, skips_space: bool = False) -> Rows:
    """Parse the rows. The lines that a misplaced quote took in are read again, so that it costs only its own row."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS + 1))
    parse = partial(csv.reader, delimiter=separator, strict=True, skipinitialspace=skips_space)
    line, unread, read_again = 1, deque[str](), 0
    while True:
        taken: list[str] = []
        lines, used = _lines(file, separator, unread, taken), 1
        try:
            cells: list[str] | RowError = next(parse(lines))
            used = len(taken)
        except StopIteration:
            return
        except RowError as problem:
            cells = problem
            if not _look_like_rows(taken[1:_LINES_OF_A_CELL], separator):  # as they do after a stray quote
                used = len(taken) + _skip_to_closing_quote(file, unread, sum(it.count('"') for it in taken))
                cells = RowError(f"{problem}; it ends on line {line + used - 1}") if used > 1 else problem
        except csv.Error as error:
            # Files with tabs or pipes are often written with no quoting, so that a quote is just a character.
            if separator in f"\t|{_NO_SEPARATOR}" and len(taken) == 1 and "end of data" not in str(error):
                cells = taken[0].removesuffix("\n").split(separator)
            else:
                # The lines up to a quote that closes the cell are dropped with it, lest they pass for rows.
                with suppress(RowError):
                    is_open = len(taken) == 1 and taken[0].count('"') % 2
                    if is_open and any(it.count('"') % 2 for it in islice(lines, _LINES_OF_A_CELL)):
                        used = len(taken)
                reach = f"; the cell seems to end on line {line + used - 1}" if used > 1 else ""
                cells = RowError(f"a double quote is not closed, or is not doubled inside a cell ({error}){reach}")
        # Where every line opens a quote that runs to the end, reading again would take quadratic time.
        if len(taken) > used and (read_again := read_again + len(taken) - used) > MAX_VALUES + 10 * line:
            cells, used = RowError(f"{cells}; lines {line} to {line + len(taken) - 1} go with it"), len(taken)
        if isinstance(cells, RowError) or not (is_blank(cells) or (line == 1 and _SEP_LINE.match(taken[0]))):
            yield line, cells
        unread.extendleft(reversed(taken[used:]))
        line += used


def _look_like_rows(lines: list[str], separator: str) -> bool:
    widths = {line.count(separator) for line in lines if line.strip()}
    return not lines or (len(widths) == 1 and widths != {0})


def _skip_to_closing_quote(file: IO[str], unread: deque[str], quotes: int) -> int:
    """Pass over the rest of a cell that is too large, lest its lines pass for rows. Returns how many they are."""
    count = 0
    while quotes % 2 and (line := unread.popleft() if unread else file.readline(MAX_CHARACTERS)):
        quotes, count = quotes + line.count('"'), count + line.endswith("\n")
    return count


def _lines(file: IO[str], separator: str, unread: deque[str], taken: list[str]) -> Iterator[str]:
    """Yield the lines for one record, the `unread` ones first, and add each to `taken`."""
    size = values = 0
    while line := unread.popleft() if unread else file.readline(MAX_CHARACTERS + 1):
        taken.append(line)
        size, values = size + len(line), values + line.count(separator) + 1
        if size > MAX_CHARACTERS or values > MAX_VALUES:
            while line and not line.endswith("\n"):
                line = file.readline(_HEAD_CHARACTERS)
            raise RowError(TOO_LARGE if size > MAX_CHARACTERS else TOO_MANY_VALUES)
        yield line
