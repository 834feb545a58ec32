"""Reads Excel workbooks. Numbers become the text that the sheet shows."""

import datetime
import re
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import TYPE_CHECKING

from truestep.data.reading.headers import Header, Rows, find_header, is_blank, named_rows
from truestep.data.reading.unpacking import Location, open_seekable
from truestep.data.reading.workbook_limits import MeasuredArchive
from truestep.data.rows import MAX_CHARACTERS, TOO_LARGE, Records, RowError
from truestep.errors import InputError, LimitError, first_few, one_line

if TYPE_CHECKING:
    from openpyxl import Workbook  # type: ignore[import-untyped, unused-ignore]
    from openpyxl.cell import ReadOnlyCell  # type: ignore[import-untyped, unused-ignore]
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet  # type: ignore[import-untyped, unused-ignore]

_MAX_ROWS = 1_048_576
_CHARACTERS_OF_A_NAME = 200
_NUMBER_FORMAT = re.compile(r'("[^"]{0,255}"|[$€£]?)(#,##)?(0{1,30})(?:\.(0{1,30}))?(%?)')


@dataclass(frozen=True)
class _CellError:
    """A cell such as `#NAME?`. It is not text, so that a row which needs it is a bad row."""

    code: str

    def __repr__(self) -> str:
        return f"Excel's error {self.code}"


def workbook_records(path: Location, sheet_name: str | None, known: Collection[str], notes: set[str]) -> Records:
    with _opened(path) as book:
        if title := _chosen_sheet(book, path, sheet_name, known, notes):
            yield from named_rows(_rows(book[title], path), _header(book[title], path, known), notes)


@contextmanager
def _opened(path: Location) -> Iterator["Workbook"]:
    from openpyxl.reader.excel import ExcelReader  # type: ignore[import-untyped, unused-ignore]  # few jobs need it

    with open_seekable(path) as file:
        archive, reader = MeasuredArchive(file, path), None
        if "[Content_Types].xml" not in (names := archive.namelist()):
            if "mimetype" in names:
                raise InputError(f"{path} is an OpenDocument file. Save it as .xlsx or .csv.")
            raise InputError(f"{path} is a zip archive that is packed once more. Unpack it first.")
        try:
            reader = ExcelReader(file, read_only=True, data_only=True, keep_links=False)
            reader.archive = archive
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which do not matter here
                reader.read()
            yield reader.wb
        except InputError:
            raise
        except Exception as error:  # zip, XML and openpyxl each have errors of their own
            cause = error.__cause__ or error  # openpyxl wraps a ValueError, also ours, in one that says less
            if isinstance(cause, InputError):
                raise cause from None
            raise InputError(f"{path} cannot be read as an Excel workbook: {one_line(cause)}.") from None
        finally:
            if reader:
                reader.shared_strings.clear()  # or else they stay until cycles are collected


def _chosen_sheet(book: "Workbook", path: Location, name: str | None, known: Collection[str], notes: set[str]) -> str:
    """Return the title of the sheet to read, or "" if all are empty."""
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if name is not None:
        if name not in sheets:
            raise InputError(f"{path} has no sheet {name!r}, only {first_few(list(map(repr, sheets)), ', ')}.")
        return name
    headers = ((title, _header(it, path, known)) for title, it in sheets.items() if it.sheet_state == "visible")
    filled = {title: header.known_names for title, header in headers if header.rows}
    candidates = [title for title, known_names in filled.items() if known_names] or list(filled)
    if len(candidates) > 1:
        raise InputError(
            f"{path} has data on several sheets: {first_few(list(map(repr, candidates)), ', ')}. "
            f"Name those to use, as in '{path}#{candidates[0]}'."
        )
    if len(filled) > 1:
        notes.add(f"only the sheet {candidates[0]!r} has known columns, and is read.")
    return candidates[0] if candidates else ""


def _header(sheet: "ReadOnlyWorksheet", path: Location, known: Collection[str]) -> Header:
    """Find the header from the starts of the cells, since many rows are held for that."""
    starts = (
        (line, cells if isinstance(cells, RowError) else [str(cell).strip()[:_CHARACTERS_OF_A_NAME] for cell in cells])
        for line, cells in _rows(sheet, path)
    )
    return find_header(starts, known)


def _rows(sheet: "ReadOnlyWorksheet", path: Location) -> Rows:
    sheet.reset_dimensions()  # some programs state a wrong size, which would cut the rows short
    for line, row in enumerate(sheet.iter_rows(), 1):
        if line > _MAX_ROWS:
            raise LimitError(f"{path}: the sheet {sheet.title!r} has more than Excel's limit of {_MAX_ROWS:,} rows.")
        if sum(len(cell.value) for cell in row if cell.data_type == "s" and cell.value) > MAX_CHARACTERS:
            yield line, RowError(TOO_LARGE)  # any number of cells may name one shared string
        elif not is_blank(cells := [_shown(cell) for cell in row]):
            yield line, cells


def _shown(cell: "ReadOnlyCell") -> str | _CellError:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return _CellError(value)
    if isinstance(value, str):
        return value.replace("_x000D_", "\r").replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format or "")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def _number(value: float, number_format: str) -> str:
    general = str(value) if isinstance(value, int) else f"{value:.15g}"
    found = _NUMBER_FORMAT.fullmatch(number_format.partition(";")[0].removesuffix("_)"))
    if not found or not abs(value) <= sys.float_info.max:
        return general
    prefix, grouping, zeros, decimals, percent = found.groups("")
    scaled = abs(Decimal(general)) * (100 if percent else 1)
    rounded = scaled.quantize(Decimal(10) ** -len(decimals), ROUND_HALF_UP, Context(prec=400))
    whole, point, fraction = f"{rounded:{',' if grouping else ''}f}".partition(".")
    return "-" * (value < 0) + prefix.strip('"') + whole.zfill(len(zeros)) + point + fraction + percent
