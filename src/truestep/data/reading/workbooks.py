"""Reads Excel workbooks. Numbers become the text that the sheet shows."""

import datetime
import io
import re
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Context, Decimal
from pathlib import Path
from typing import TYPE_CHECKING

from truestep.data.reading.headers import Rows, find_header, is_blank, named_rows
from truestep.data.reading.text_files import open_bytes
from truestep.data.rows import Records
from truestep.errors import InputError, first_few, one_line

if TYPE_CHECKING:
    from openpyxl import Workbook  # type: ignore[import-untyped, unused-ignore]
    from openpyxl.cell import ReadOnlyCell  # type: ignore[import-untyped, unused-ignore]
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet  # type: ignore[import-untyped, unused-ignore]

_NUMBER_FORMAT = re.compile(r'("[^"]*"|[$€£]?)(#,##)?(0+)(?:\.(0+))?(%?)')


@dataclass(frozen=True)
class _CellError:
    """A cell such as `#NAME?`. It is not text, so that a row which needs it is a bad row."""

    code: str

    def __repr__(self) -> str:
        return f"Excel's error {self.code}"


def workbook_records(path: Path, sheet_name: str | None, known: Collection[str], notes: set[str]) -> Records:
    import openpyxl  # late, as few jobs need it

    with open_bytes(path) as file:
        content = io.BytesIO(file.read())
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which do not matter here
            book = openpyxl.load_workbook(content, read_only=True, data_only=True)
        if title := _chosen_sheet(book, path, sheet_name, known, notes):
            yield from named_rows(_rows(book[title]), find_header(_rows(book[title]), known), notes)
    except InputError:
        raise
    except Exception as error:  # zip, XML and openpyxl each have errors of their own
        raise InputError(f"{path} cannot be read as an Excel workbook: {one_line(error)}.") from None


def _chosen_sheet(book: "Workbook", path: Path, name: str | None, known: Collection[str], notes: set[str]) -> str:
    """Return the title of the sheet to read, or "" if all are empty."""
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if name is not None:
        if name not in sheets:
            raise InputError(f"{path} has no sheet {name!r}, only {first_few(list(map(repr, sheets)), ', ')}.")
        return name
    headers = {title: find_header(_rows(it), known) for title, it in sheets.items() if it.sheet_state == "visible"}
    filled = [title for title, header in headers.items() if header.rows]
    candidates = [title for title in filled if headers[title].known_names] or filled
    if len(candidates) > 1:
        raise InputError(
            f"{path} has data on several sheets: {first_few(list(map(repr, candidates)), ', ')}. "
            f"Name those to use, as in '{path}#{candidates[0]}'."
        )
    if len(filled) > 1:
        notes.add(f"only the sheet {candidates[0]!r} has known columns, and is read.")
    return candidates[0] if candidates else ""


def _rows(sheet: "ReadOnlyWorksheet") -> Rows:
    sheet.reset_dimensions()  # some programs state a wrong size, which would cut the rows short
    for line, row in enumerate(sheet.iter_rows(), 1):
        if not is_blank(cells := [_shown(cell) for cell in row]):
            yield line, cells


def _shown(cell: "ReadOnlyCell") -> str | _CellError:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return _CellError(value)
    if isinstance(value, str):
        return re.sub(r"(?:_x000D_|\r)\n?", "\n", value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format or "")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def _number(value: float, number_format: str) -> str:
    general = str(value) if isinstance(value, int) else f"{value:.15g}"
    if not (found := _NUMBER_FORMAT.fullmatch(number_format.partition(";")[0].removesuffix("_)"))):
        return general
    prefix, grouping, zeros, decimals, percent = found.groups("")
    scaled = abs(Decimal(general)) * (100 if percent else 1)
    rounded = scaled.quantize(Decimal(10) ** -len(decimals), ROUND_HALF_UP, Context(prec=400))
    whole, point, fraction = f"{rounded:{',' if grouping else ''}f}".partition(".")
    return "-" * (value < 0) + prefix.strip('"') + whole.zfill(len(zeros)) + point + fraction + percent
