"""Finds the files that a name stands for, and picks the reader for each."""

import glob
import logging
import os
import re
from collections.abc import Collection
from functools import cached_property
from importlib import import_module
from pathlib import Path

from truestep.data.reading.delimited import delimited_records, find_separator
from truestep.data.reading.json_files import json_records
from truestep.data.reading.text_files import TextFile, open_bytes
from truestep.data.reading.workbooks import workbook_records
from truestep.data.rows import Records
from truestep.errors import InputError, explaining, first_few, suggestion

log = logging.getLogger(__name__)

_KINDS = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv", ".tab", ".psv"], "delimited"),
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
    **dict.fromkeys([".xlsx", ".xlsm"], "workbook"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
}
_NOT_READ = {
    b"\xd0\xcf\x11\xe0": "an old or a password-protected Office file. Save it as .xlsx or .csv",
    b"%PDF-": "a PDF. Save its text as .txt",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it first",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
_HIDDEN = (".", "~$", "__MACOSX")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|sources|dataset_infos?)(\.\w+)?|_success", re.IGNORECASE)
_MARKDOWN_RULE = re.compile(r"^ *\|? *:?-{3,}:? *\|[-:| ]*$", re.MULTILINE)
_OPENS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_DOCUMENT_CHARACTERS = 1_000_000


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def has_data_suffix(name: str) -> bool:
    return _suffix(Path(name)) in _KINDS or name.endswith(".gz")


def find_files(name: str) -> list[tuple[Path, str | None]]:
    """Expand a file, folder or glob into paths, each with the sheet that `book.xlsx#Sheet` names."""
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return [(found, None) for found in _in_folder(path)]
    if os.path.isfile(path):
        return [(path, None)]
    if os.path.exists(path):
        raise InputError(f"{path} is a pipe or a device, which can be read only once. Save the data as a file.")
    if (named := re.fullmatch(r"(.*\.xls[xm])#(.+)", str(path), re.IGNORECASE)) and os.path.isfile(named[1]):
        return [(Path(named[1]), named[2])]
    if matches := sorted(filter(os.path.isfile, glob.glob(str(path), recursive=True))):
        return [(Path(match), None) for match in matches]
    if "*" in name:
        raise InputError(f"No data file matches {name}.")
    neighbours = os.listdir(path.parent) if os.path.isdir(path.parent) else []
    raise InputError(f"The data file {path} does not exist.{suggestion(path.name, neighbours)}")


def _in_folder(folder: Path) -> list[Path]:
    inside = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    visible = [path for path in inside if not any(part.startswith(_HIDDEN) for part in path.parts)]
    if notes := [path for path in visible if _ABOUT_THE_DATA.fullmatch(path.name)]:
        log.info(f"{folder}: these files are taken to describe the data: {first_few(list(map(str, notes)), ', ')}.")
        visible = [path for path in visible if path not in notes]
    data = [path for path in visible if _suffix(path) in _KINDS]
    if not data:
        raise InputError(f"The folder {folder} holds no data file ({', '.join(_KINDS)}).")
    if others := [str(path) for path in visible if _suffix(path) not in _KINDS]:
        log.warning(f"{folder}: these files are of no known kind, and are not read: {first_few(others, ', ')}.")
    words = {path: set(re.findall("[a-z]+", str(path).lower())) for path in data}
    training = [path for path in data if words[path] & {"train", "training"}]
    held = [path for path in data if words[path] & {"test", "val", "valid", "validation", "eval", "dev"}]
    if training and (held := [path for path in held if path not in training]):
        raise InputError(
            f"The folder {folder} holds several splits, such as {training[0]} and {held[0]}. "
            "Name the files of one, or give a glob."
        )
    return [folder / path for path in data]


class DataFile:
    """One file of rows. `known` holds the names that its header is expected to have."""

    def __init__(self, path: Path, sheet: str | None, encoding: str | None, known: Collection[str]) -> None:
        self.path, self._text, self._sheet, self._known = path, TextFile(path, encoding), sheet, known
        self.notes: set[str] = set()
        """What was skipped in reading it, for the user."""
        self.options = [_suffix(path), sheet]
        """What decides the records besides the bytes and the settings, for the cache's key."""

    @property
    def caution(self) -> str:
        return self._text.caution

    @cached_property
    def kind(self) -> str:
        """Tell the kind of file by its content, or else by its suffix, since exports are often misnamed."""
        with open_bytes(self.path) as file:
            head = file.read(32)
        for mark, what in _NOT_READ.items():
            if head.startswith(mark):
                raise InputError(f"{self.path} is {what}.")
        named = _KINDS.get(_suffix(self.path))
        if head.startswith(b"PK\x03\x04") or named == "workbook":
            return "workbook"
        if head.startswith(b"PAR1\x15") or named == "parquet":
            return "parquet"
        with self._text.open() as text:
            if _OPENS_JSON.match(opening := text.read(4096)) or named == "json":
                return "json"
        if named == "delimited" or (named == "text" and _MARKDOWN_RULE.search(opening)):
            return named
        header = find_separator(self._text, self._known)[1]
        if header.known_names > 1 and header.agreement > 0.5 and header.place < 5:
            return "delimited"
        if named is None:
            raise InputError(f"{self.path} is of no known kind. Give it the ending of its kind: {', '.join(_KINDS)}.")
        return named

    def records(self) -> Records:
        if self.kind == "workbook":
            return workbook_records(self.path, self._sheet, self._known, self.notes)
        if self.kind == "delimited":
            return delimited_records(self._text, self._known, self.notes)
        if self.kind == "parquet":
            return _parquet_records(self.path)
        return json_records(self._text) if self.kind == "json" else _documents(self._text)


def _parquet_records(path: Path) -> Records:
    parquet = import_module("pyarrow.parquet")
    with open_bytes(path) as file, explaining(f"{path} cannot be read as Parquet"):
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for batch in table.iter_batches(batch_size=256, use_threads=False):
            yield from ((0, record) for record in batch.to_pylist())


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
