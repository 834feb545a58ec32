"""JSON in any of its arrangements, read a record at a time."""

import json
import re
import reprlib
from itertools import pairwise
from typing import IO, Any

from truestep.config.roles import KNOWN, normal
from truestep.data.reading.text_files import TextFile
from truestep.data.rows import MAX_CHARACTERS, MAX_DEPTH, TOO_DEEP, TOO_LARGE, Records, RowError, check_depth
from truestep.errors import InputError

_CHUNK = 1 << 18
_VISIBLE = re.compile(r"[^\s\ufeff]")  # files that were joined have byte order marks inside
_LONGEST_LITERAL = 12


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        repeated = next(key for key, following in pairwise(keys) if key == following)
        raise RowError(f"field {repeated!r} appears twice in {reprlib.repr(record)}")
    return record


# pandas writes NaN for a missing value.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_repeated_keys, parse_constant=lambda name: None if name == "NaN" else float(name)
)


def parse_json(text: str) -> Any:
    """Raises a ValueError for text that is not JSON, and a RowError for JSON that is not allowed."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    if text.count("[") + text.count("{") > MAX_DEPTH:
        check_depth(value)
    return value


class _Scanner:
    def __init__(self, file: IO[str]) -> None:
        self._file, self._text, self._at, self.line = file, "", 0, 1
        self._indent = 0

    def peek(self) -> str:
        """The next visible character, or nothing at the end."""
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

    def value(self) -> Any:
        """After a RowError, the scanner is still at the start of the value."""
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
            except RecursionError:
                raise RowError(TOO_DEEP) from None
            except ValueError:
                raise RowError("a number has too many digits") from None
        text, start = self._text, self._at
        if end - start > MAX_CHARACTERS:
            raise RowError(TOO_LARGE)
        if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
            check_depth(value)
        self._move_to(end)
        return value

    def skip_record(self) -> None:
        """To the next line that opens an object, indented no further than this one."""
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
    """An array, one object, an array under one key of an object, or objects one after another."""
    with source.open() as file:
        is_wrapped = _is_wrapped(_Scanner(file), source)
    with source.open() as file:
        scanner = _Scanner(file)
        if is_wrapped:
            yield from _wrapped(scanner, source)
        opens_with_array = scanner.peek() == "["
        while first := scanner.peek():
            line = scanner.line
            if first == "[" and opens_with_array:
                yield from _array(scanner, source)
            elif not scanner.take(","):
                try:
                    yield line, scanner.value()
                except RowError as problem:
                    yield line, problem
                    scanner.skip_record()


def _array(scanner: _Scanner, source: TextFile) -> Records:
    scanner.take("[")
    while not scanner.take("]"):
        yield scanner.line, _needed_value(scanner, source)
        if not scanner.take(",") and scanner.peek() != "]":
            found = repr(scanner.peek()) if scanner.peek() else "the end of the file"
            raise InputError(f"{source.path}, line {scanner.line}: not valid JSON (',' or ']' is due, not {found}).")


def _needed_value(scanner: _Scanner, source: TextFile) -> Any:
    """Inside an array there is no telling where the next record starts, so a bad one cannot be skipped."""
    scanner.peek()
    try:
        return scanner.value()
    except RowError as problem:
        raise InputError(f"{source.path}, in the value that starts on line {scanner.line}: {problem}.") from None


def _is_wrapped(scanner: _Scanner, source: TextFile) -> bool:
    """Whether the file is one object that holds the rows, and is not a row itself."""
    if scanner.peek() != "{":
        return False
    try:
        whole = scanner.value()
    except RowError as problem:
        return str(problem) == TOO_LARGE and _opens_with_rows(source)
    if scanner.peek():
        return False
    holders = [key for key, value in whole.items() if isinstance(value, list) and value and _is_row(key, value[0])]
    return bool(holders) and not any(normal(key) in KNOWN for key in whole if key not in holders)


def _opens_with_rows(source: TextFile) -> bool:
    with source.open() as file:
        try:
            return next(_wrapped(_Scanner(file), source), None) is not None
        except InputError:
            return False


def _is_row(key: str, item: Any) -> bool:
    is_object = isinstance(item, dict) and normal(key) not in ("tools", "functions")
    return is_object and not {"role", "from"} & set(map(normal, item))


def _wrapped(scanner: _Scanner, source: TextFile) -> Records:
    scanner.take("{")
    holder = None
    while not scanner.take("}"):
        key = str(_needed_value(scanner, source))
        scanner.take(":")
        if scanner.peek() != "[":
            _needed_value(scanner, source)
        else:
            for index, (line, item) in enumerate(_array(scanner, source)):
                if index == 0 and _is_row(key, item):
                    if holder is not None:
                        raise InputError(
                            f"{source.path}, line {line}: there are rows under both {holder!r} and {key!r}. "
                            "Save those to use in a file of their own."
                        )
                    holder = key
                if key == holder:
                    yield line, item
        scanner.take(",")
