"""Tells the kind of a data file, and picks its reader."""

import re
from collections.abc import Collection
from functools import cached_property

from truestep.data.reading.delimited import delimited_records, find_separator
from truestep.data.reading.finding import KINDS, suffix_of
from truestep.data.reading.json_files import json_records
from truestep.data.reading.text_files import TextFile
from truestep.data.reading.unpacking import ZIP_MARKS, Location, open_bytes
from truestep.data.reading.workbooks import workbook_records
from truestep.data.rows import MAX_CHARACTERS, TOO_LARGE, Records, RowError
from truestep.errors import InputError

_NOT_READ = {
    b"\xd0\xcf\x11\xe0": "an old or a password-protected Office file. Save it as .xlsx or .csv",
    b"%PDF-": "a PDF. Save its text as .txt",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it first",
    b"7z\xbc\xaf\x27\x1c": "a 7-Zip archive. Unpack it first",
    b"Rar!\x1a\x07": "a RAR archive. Unpack it first",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
_TAR_MARKS, _PLACE_OF_TAR_MARK = (b"ustar\0", b"ustar  \0"), 257
_MARKDOWN_RULE = re.compile(r"^ *\|? *:?-{3,}:? *\|[-:| ]*$", re.MULTILINE)
_OPENS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_DOCUMENT_CHARACTERS = 1_000_000


class DataFile:
    """One file of rows.

    `known` holds the names that its header is expected to have. `stated_kind` takes the place of its ending.
    """

    def __init__(
        self,
        path: Location,
        sheet: str | None,
        encoding: str | None,
        known: Collection[str],
        stated_kind: str | None = None,
    ) -> None:
        self.path, self._text, self._sheet, self._known = path, TextFile(path, encoding), sheet, known
        self._named_kind = stated_kind or KINDS.get(suffix_of(path.name))
        self.notes: set[str] = set()
        """What was skipped in reading it, for the user."""
        self.options = [self._named_kind, sheet]
        """What decides the records besides the bytes and the settings, for the cache's key."""

    @property
    def caution(self) -> str:
        return self._text.caution

    @cached_property
    def kind(self) -> str:
        """Tell the kind of file by its content, or else by its suffix, since exports are often misnamed."""
        with open_bytes(self.path) as file:
            head = file.read(512)
        for mark, what in _NOT_READ.items():
            if head.startswith(mark):
                raise InputError(f"{self.path} is {what}.")
        if head.startswith(_TAR_MARKS, _PLACE_OF_TAR_MARK):
            raise InputError(f"{self.path} is a tar archive. Unpack it first.")
        named = self._named_kind
        if named not in ("text", "lines") and head.lstrip().lower().startswith(b"<!doctype html"):
            raise InputError(f"{self.path} is a web page, not the data. Download the raw file that the page shows.")
        if head.startswith(ZIP_MARKS) or named == "workbook":
            return "workbook"
        if head.startswith(b"PAR1\x15") or named == "parquet":
            return "parquet"
        if named == "lines":
            return named
        with self._text.open() as text:
            if _OPENS_JSON.match(opening := text.read(4096)) or named == "json":
                return "json"
        if named == "delimited" or (named == "text" and _MARKDOWN_RULE.search(opening)):
            return named
        header = find_separator(self._text, self._known)[1]
        if header.known_names > 1 and header.agreement > 0.5 and header.place < 5:
            return "delimited"
        if named is None:
            raise InputError(f"{self.path} is of no known kind. Give it the ending of its kind: {', '.join(KINDS)}.")
        return named

    def class_names(self, column: str) -> list[str]:
        """List what a column's numbers stand for, where `datasets` has noted that in a Parquet file."""
        if self.kind != "parquet":
            return []
        from truestep.data.reading.parquet import class_names

        return class_names(self.path, column)

    def records(self) -> Records:
        if self.kind == "workbook":
            return workbook_records(self.path, self._sheet, self._known, self.notes)
        if self.kind == "delimited":
            return delimited_records(self._text, self._known, self.notes)
        if self.kind == "parquet":
            from truestep.data.reading.parquet import parquet_records  # late, as importing pyarrow takes long

            return parquet_records(self.path)
        if self.kind == "lines":
            return _lines(self._text)
        return json_records(self._text, self._known) if self.kind == "json" else _documents(self._text)


def _lines(source: TextFile) -> Records:
    """Yield each line as a row, as the `text` loader of `datasets` does."""
    with source.open() as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1):
            if len(text := line.removesuffix("\n")) <= MAX_CHARACTERS:
                yield number, {"text": text}
                continue
            yield number, RowError(TOO_LARGE)
            while (rest := file.readline(_DOCUMENT_CHARACTERS)) and not rest.endswith("\n"):
                pass


def _documents(source: TextFile) -> Records:
    """Yield the file as one document. A very long one is cut at paragraphs, to bound the tokenizer's memory."""
    with source.open() as file:
        line, text = 1, ""
        while text := text + file.read(_DOCUMENT_CHARACTERS - len(text)):
            cuts = (text.rfind(gap, len(text) // 2) + 1 for gap in ("\n\n", "\n", " "))
            end = next(filter(None, cuts), len(text)) if len(text) == _DOCUMENT_CHARACTERS else len(text)
            if document := text[:end].strip("\n"):
                yield line, {"text": document}
            line, text = line + text.count("\n", 0, end), text[end:]
