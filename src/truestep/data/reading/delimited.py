"""CSV and its relatives. Cells stay text."""

import csv
import io
import re
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import dropwhile, islice
from typing import IO, Any, NamedTuple

from truestep.data.reading.headers import ROWS_SEARCHED, Header, find_header, is_blank, named_rows, passed_over
from truestep.data.reading.text_files import TextFile
from truestep.data.rows import MAX_CHARACTERS, TOO_LARGE, Records, RowError

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"
_STATED = re.compile(r'"?sep=(.)"?[,;\t]*\s*$', re.IGNORECASE)
_HEAD_CHARACTERS = 1 << 18
_LINES_OF_A_CELL = 200


class Dialect(NamedTuple):
    header: Header
    line: int
    """Of the header."""
    separator: str
    pads_cells: bool
    """Whether a space follows every separator."""


def find_dialect(source: TextFile, known: Collection[str]) -> Dialect:
    with source.open() as file:
        head = file.read(_HEAD_CHARACTERS)
    stated = _STATED.match(head.partition("\n")[0])
    found = []
    for separator in stated.group(1).replace('"', ",") if stated else _SEPARATORS:
        numbered = list(islice(_cells(io.StringIO(head), separator, False), ROWS_SEARCHED))
        rows = [[""] if isinstance(cells, RowError) else cells for _, cells in numbered]
        header = find_header(rows, known)
        if not rows or len(rows[header.place]) == 1:
            found.append(Dialect(header, numbered[header.place][0] if rows else 1, _NO_SEPARATOR, False))
        else:
            found.append(Dialect(header, numbered[header.place][0], separator, _is_padded(rows[header.place :])))
    return max(found, key=lambda dialect: dialect.header[:2])


def _is_padded(rows: list[list[str]]) -> bool:
    """Whether the header, and most cells that need no quotes, have a space after the separator."""
    cells = [cell for row in rows[1:] for cell in row[1:] if cell and not re.search(r'[,;|\t\n"]', cell)]
    spaced = sum(cell.startswith(" ") for cell in cells)
    return all(name.startswith(" ") for name in rows[0][1:] if name) and spaced * 2 >= len(cells)


def delimited_records(source: TextFile, known: Collection[str], notes: set[str]) -> Records:
    """`known` are the names that a header is expected to have. What the user should know is added to `notes`."""
    dialect = find_dialect(source, known)
    if dialect.header.place:
        notes.add(passed_over(dialect.line))
    with source.open() as file:
        rows = dropwhile(lambda row: row[0] < dialect.line, _cells(file, dialect.separator, dialect.pads_cells))
        for line, header in rows:
            if isinstance(header, RowError):
                yield line, header
            else:
                yield from named_rows(header, _noting_merges(rows, dialect.separator, notes), dialect.separator)


def _noting_merges(rows: Iterator[tuple[int, Any]], separator: str, notes: set[str]) -> Iterator[tuple[int, Any]]:
    """In a file that was written without quoting, two stray quotes make one cell of several rows."""
    may_note = separator in "\t|"
    for line, cells in rows:
        pieces = separator.join(cells).split("\n") if may_note and isinstance(cells, list) else []
        if len(pieces) > 1 and all(piece.count(separator) == len(cells) - 1 for piece in pieces):
            notes.add(f"a quoted cell on line {line} spans lines that look like rows. It is read as one cell.")
            may_note = False
        yield line, cells


def _cells(file: IO[str], separator: str, pads_cells: bool) -> Iterator[tuple[int, Any]]:
    """Each row that is not blank, with the line it starts on. After a misplaced quote, reading resumes a line on."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS + 1))
    lines = _Lines(file)
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=pads_cells)
    while True:
        line, cells = lines.begin_record(), None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except RowError as problem:
            lines.keep_first()
            yield line, problem
        except csv.Error as error:
            is_one_line = lines.keep_first() == 1
            # Files with tabs or pipes are often written with no quoting, so that a quote is just a character.
            if separator in f"\t|{_NO_SEPARATOR}" and is_one_line and "end of data" not in str(error):
                cells = lines.first.removesuffix("\n").split(separator)
            else:
                taken = lines.take_rest_of_cell() if is_one_line else 0
                reach = f"; the cell seems to end on line {line + taken}" if taken else ""
                yield line, RowError(f"a double quote is not closed, or is not doubled inside a cell ({error}){reach}")
        if cells and not is_blank(cells) and not (line == 1 and _STATED.match(lines.first)):
            yield line, cells


class _Lines:
    """Feeds the CSV parser, and remembers the lines of the record that it is reading."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self._number, self._size = file, 1, 0
        self._record: list[str] = []
        self._returned: deque[str] = deque()

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self._returned.popleft() if self._returned else self._file.readline(MAX_CHARACTERS + 1)
        if not line:
            raise StopIteration
        self._record.append(line)
        self._size += len(line)
        if self._size > MAX_CHARACTERS:
            while line and not line.endswith("\n"):
                line = self._file.readline(_HEAD_CHARACTERS)
            raise RowError(TOO_LARGE)
        return line

    @property
    def first(self) -> str:
        return self._record[0]

    def begin_record(self) -> int:
        self._number += len(self._record)
        self._record, self._size = [], 0
        return self._number

    def take_rest_of_cell(self) -> int:
        """The lines up to a quote that closes what the first left open, lest they pass for rows. Returns how many."""
        with suppress(RowError):
            if self.first.count('"') % 2 and any(it.count('"') % 2 for it in islice(self, _LINES_OF_A_CELL)):
                return len(self._record) - 1
        self.keep_first()
        return 0

    def keep_first(self) -> int:
        """Has the record's other lines read again. Returns how many it had."""
        count = len(self._record)
        self._returned.extendleft(reversed(self._record[1:]))
        del self._record[1:]
        return count
