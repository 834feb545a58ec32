"""Measures each part of a workbook before openpyxl reads it, since openpyxl builds whatever the XML spells."""

import re
from typing import IO, Any
from xml.parsers import expat

from truestep.data.reading.unpacking import Archive, Location
from truestep.data.rows import MAX_CHARACTERS, MAX_COLUMNS, MAX_DEPTH
from truestep.errors import LimitError

_MAX_HELD = 300_000_000
_MAX_ELEMENTS_OF_A_ROW = 8 * MAX_COLUMNS
_CHUNK = _MAX_TAG = 1 << 20
# The bytes that stay in memory for a shared string, a row, a row's own format, and any other element.
_STRING, _ROW, _ROW_FORMAT, _ELEMENT = 140, 90, 400, 800
_BEYOND_16_BITS = re.compile("[\U00010000-\U0010ffff]")


class MeasuredArchive(Archive):
    """A workbook's archive that refuses to open a part past the limits. Parts that are not opened do not count."""

    def __init__(self, file: IO[bytes], location: Location) -> None:
        super().__init__(file, location)
        self._measured, self._held = set[str](), 0

    def read(self, name: Any, pwd: bytes | None = None) -> bytes:
        self._measure(name, is_streamed=False)
        with self.open_member(name) as part:
            return part.read(self.getinfo(name).file_size)

    def open(self, name: Any, *_: Any, **__: Any) -> IO[bytes]:
        if name not in self._measured:
            self._measure(name, is_streamed=True)
            self._measured.add(name)
        return self.open_member(name)

    def _measure(self, name: str, *, is_streamed: bool) -> None:
        stated = 0 if is_streamed else 4 * self.getinfo(name).file_size  # its bytes, its text and copies of that
        meter = _Meter(f"{self.location}, in {name}", self._held + stated, is_streamed)
        with self.open_member(name) as part:
            self._held = meter.measure(part)


class _Meter:
    """Goes through one part's XML and builds nothing. An item is a row or a shared string, which is read by itself."""

    def __init__(self, place: str, held: int, is_streamed: bool) -> None:
        self._place, self._held, self._is_streamed = place, held, is_streamed
        self._parser = parser = expat.ParserCreate()
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.StartDoctypeDeclHandler = self._refuse_entities
        self._depth = self._item_depth = self._elements = self._mark = 0
        self._item, self._width = "", 1

    def measure(self, part: IO[bytes]) -> int:
        """Return the bytes held once this part is read too."""
        size = 0
        try:
            while chunk := part.read(_CHUNK):
                size += len(chunk)
                self._parser.Parse(chunk)
                if size - self._parser.CurrentByteIndex > _MAX_TAG:
                    raise self._error(f"a tag is longer than the limit of {_MAX_TAG:,} bytes")
                self._check(size)
        except expat.ExpatError:  # openpyxl stops there too, and says why
            self._check(size)
        return self._held + size - self._mark

    def _check(self, position: int) -> None:
        if self._item_depth and position - self._mark > MAX_CHARACTERS + _CHUNK:
            raise self._too_large()
        if self._held + position - self._mark > _MAX_HELD:
            raise self._error(
                f"its texts, rows and styles would take more than the limit of {_MAX_HELD // 10**6} MB of memory. "
                "Save the sheet as CSV"
            )

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise self._error(f"the XML is nested deeper than the limit of {MAX_DEPTH} levels")
        if self._item_depth:
            self._elements += 1
            if self._elements > _MAX_ELEMENTS_OF_A_ROW:
                raise self._error(f"a row or a cell has more than the limit of {_MAX_ELEMENTS_OF_A_ROW:,} XML elements")
            return
        name = name.rpartition(":")[2]
        if self._depth == 1 and self._is_streamed:
            self._item = "si" if name == "sst" else "row"
            if name == "sst":
                self._parser.CharacterDataHandler = self._note_width
        if name != self._item:
            self._held += _ELEMENT + 60 * len(attributes)
            return
        self._held += self._parser.CurrentByteIndex - self._mark + (_STRING if name == "si" else _ROW)
        if any(key not in ("r", "spans") and ":" not in key for key in attributes):
            self._held += _ROW_FORMAT + sum(map(len, attributes.values()))
        self._item_depth, self._elements, self._width, self._mark = self._depth, 0, 1, self._parser.CurrentByteIndex

    def _end(self, name: str) -> None:
        if self._depth == self._item_depth:
            if (size := self._parser.CurrentByteIndex - self._mark) > MAX_CHARACTERS:
                raise self._too_large()
            self._held += size * self._width if self._item == "si" else 0
            self._item_depth, self._mark = 0, self._parser.CurrentByteIndex
        self._depth -= 1

    def _note_width(self, text: str) -> None:
        """Python gives every character of a text as many bytes as the widest needs."""
        if not text.isascii():
            self._width = max(self._width, 4 if _BEYOND_16_BITS.search(text) else 2)

    def _refuse_entities(self, *_: object) -> None:
        raise self._error("the XML has a DOCTYPE, which no spreadsheet writes, and whose entities may expand endlessly")

    def _too_large(self) -> LimitError:
        what = "a cell" if self._item == "si" else "a row"
        return self._error(f"{what} is larger than the limit of {MAX_CHARACTERS:,} bytes")

    def _error(self, problem: str) -> LimitError:
        return LimitError(f"{self._place}: {problem}.")
