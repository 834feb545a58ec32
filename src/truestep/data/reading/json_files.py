"""Reads JSON in any of its arrangements, a record at a time, with the standard library's decoder.

ijson cannot do this: it gives no line numbers, refuses pandas' `NaN`, and cannot go on after a bad record.
"""

import json
import re
import reprlib
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import IO

from truestep.config.roles import KNOWN, normal
from truestep.data.reading.text_files import TextFile
from truestep.data.rows import MAX_CHARACTERS, MAX_DEPTH, TOO_DEEP, TOO_LARGE, Records, RowError, check_depth
from truestep.errors import InputError

_CHUNK = 1 << 18
_VISIBLE = re.compile(r"[^\s\ufeff]")  # files that were joined have byte order marks inside
_LONGEST_LITERAL = 12


def _without_repeated_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(record := dict(pairs)) < len(pairs):
        repeated = min(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        raise RowError(f"field {repeated!r} appears twice in {reprlib.repr(record)}")
    return record


class _RowDecoder(json.JSONDecoder):
    """Decodes JSON, and raises a `RowError` if it is nested deeper than a row may be."""

    def raw_decode(self, s: str, idx: int = 0) -> tuple[object, int]:
        try:
            value, end = super().raw_decode(s, idx)
        except RecursionError:
            raise RowError(TOO_DEEP) from None
        if s.count("[", idx, end) + s.count("{", idx, end) > MAX_DEPTH:
            check_depth(value)
        return value, end


# pandas writes NaN for a missing value.
_DECODER = _RowDecoder(
    object_pairs_hook=_without_repeated_keys, parse_constant=lambda name: None if name == "NaN" else float(name)
)
parse_json = _DECODER.decode


class _Scanner:
    """Feeds the decoder from a window on the file, and counts lines."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._text, self._at, self._indent = file, "", 0, 0
        self.path, self.line = path, 1

    def peek(self) -> str:
        """Skip whitespace, and return the next character, or "" at the end."""
        while not (found := _VISIBLE.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found.group()

    def take(self, character: str) -> bool:
        if is_next := self.peek() == character:
            self._at += 1
        return is_next

    def value(self) -> object:
        """Decode the next value. After a RowError, the scanner is still at its start."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                if end + _LONGEST_LITERAL < len(self._text) or not self._read_more():
                    break
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos + _LONGEST_LITERAL > len(self._text)
                problem = self._describe(error)
                if may_go_on and len(self._text) - self._at > MAX_CHARACTERS:
                    raise RowError(TOO_LARGE) from None
                if not (may_go_on and self._read_more()):
                    raise RowError(problem) from None
            except ValueError:
                raise RowError("a number has too many digits") from None
        if end - self._at > MAX_CHARACTERS:
            raise RowError(TOO_LARGE)
        self._move_to(end)
        return value

    def skip_record(self) -> None:
        """Move to the next line that opens an object and is indented no further than this one."""
        margin = self._text[self._text.rfind("\n", 0, self._at) + 1 : self._at]
        self._indent = max(self._indent, 0 if margin.strip() else len(margin))  # the margin may have been let go
        opening = re.compile(rf"\n[ \t]{{0,{self._indent}}}(?=\{{)")
        while not (found := opening.search(self._text, self._at)):
            self._move_to(max(self._at, len(self._text) - 1 - self._indent))
            if not self._read_more():
                return self._move_to(len(self._text))
        return self._move_to(found.end())

    def _describe(self, error: json.JSONDecodeError) -> str:
        line = self.line + self._text.count("\n", self._at, error.pos)
        has_line_start = self._text.rfind("\n", 0, error.pos) >= 0 or self._at == 0
        column = f", column {error.colno}" if has_line_start else ""
        return f"not valid JSON at line {line}{column} ({error.msg.removesuffix(' at')})"

    def _move_to(self, place: int) -> None:
        self.line += self._text.count("\n", self._at, place)
        self._at = place

    def _read_more(self) -> bool:
        if more := self._file.read(max(_CHUNK, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def json_records(source: TextFile) -> Records:
    """Yield the rows of an array, one object, an array under one key of an object, or objects one after another."""
    is_wrapped = _is_wrapped(source)
    with source.open() as file:
        scanner = _Scanner(file, source.path)
        if is_wrapped:
            yield from _wrapped(scanner)
        opens_with_array = scanner.peek() == "["
        while first := scanner.peek():
            line = scanner.line
            if first == "[" and opens_with_array:
                yield from _array(scanner)
            elif not scanner.take(","):
                try:
                    yield line, scanner.value()
                except RowError as problem:
                    yield line, problem
                    scanner.skip_record()


def _array(scanner: _Scanner) -> Records:
    scanner.take("[")
    while not scanner.take("]"):
        yield scanner.line, _required_value(scanner)
        if not scanner.take(",") and scanner.peek() != "]":
            found = repr(scanner.peek()) if scanner.peek() else "the end of the file"
            raise InputError(f"{scanner.path}, line {scanner.line}: not valid JSON (',' or ']' is due, not {found}).")


def _required_value(scanner: _Scanner) -> object:
    """Decode a value that cannot be skipped if it is bad: inside an array, nothing shows where the next starts."""
    scanner.peek()
    try:
        return scanner.value()
    except RowError as problem:
        raise InputError(f"{scanner.path}, in the value that starts on line {scanner.line}: {problem}.") from None


def _is_wrapped(source: TextFile) -> bool:
    """Tell whether the file is one object that holds the rows, and is not a row itself."""
    with source.open() as file:
        scanner = _Scanner(file, source.path)
        try:
            if scanner.peek() != "{" or not isinstance(whole := scanner.value(), dict) or scanner.peek():
                return False
        except RowError as problem:
            with suppress(InputError):  # what is too large for a row is a wrapper if rows are found in it
                return str(problem) == TOO_LARGE and any(_wrapped(scanner))
            return False
    holders = [key for key, value in whole.items() if isinstance(value, list) and value and _is_row(key, value[0])]
    return bool(holders) and not any(normal(key) in KNOWN for key in whole if key not in holders)


def _is_row(key: str, item: object) -> bool:
    """Tell whether an item of the array under `key` is a row, and not a tool or a message."""
    if not isinstance(item, dict) or normal(key) in ("tools", "functions"):
        return False
    return {"role", "from"}.isdisjoint(map(normal, item))


def _wrapped(scanner: _Scanner) -> Records:
    """Yield the rows under one key of an object."""
    scanner.take("{")
    holder = None
    while not scanner.take("}"):
        key = str(_required_value(scanner))
        scanner.take(":")
        if scanner.peek() != "[":
            _required_value(scanner)
        else:
            for index, (line, item) in enumerate(_array(scanner)):
                if index == 0 and _is_row(key, item):
                    if holder is not None:
                        raise InputError(
                            f"{scanner.path}, line {line}: there are rows under both {holder!r} and {key!r}. "
                            "Save those to use in a file of their own."
                        )
                    holder = key
                if key == holder:
                    yield line, item
        scanner.take(",")
