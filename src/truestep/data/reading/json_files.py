"""Reads JSON in any of its arrangements, a record at a time, with the standard library's decoder.

ijson cannot do this: it gives no line numbers, refuses pandas' `NaN`, and cannot go on after a bad record.
"""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import IO

from truestep.config.roles import ALIASES, KNOWN, normal
from truestep.data.reading.text_files import TextFile
from truestep.data.reading.values import DECODER, check_value_count, sign_count
from truestep.data.rows import MAX_CHARACTERS, MAX_VALUES, TOO_LARGE, TOO_MANY_VALUES, Records, RowError
from truestep.errors import InputError

_CHUNK = 1 << 18
_VISIBLE = re.compile(r"[^\s\ufeff]")  # files that were joined have byte order marks inside
_LONGEST_LITERAL, _LOOKAHEAD = 12, 4096
_ARRAY_OF_OBJECTS = re.compile(r"\[[\s\ufeff]*+(\[\s*+)?\{")
_WORDS_OF_A_MESSAGE = ("content", "value", "parts", "tool_calls")
_OF_A_ROW = KNOWN - {*ALIASES["system"]}
_MAX_BEFORE_ROWS = 100_000
_NOT_OF_ROWS = ("tools", "functions", "conversation", "dialogue", "segments", "replies")
# An export with a row for each message tells by these which dialogue a row is of.
_OF_A_MESSAGE_TABLE = {"parent_id", "parent", "conversation_id", "session_id", "thread_id", "chat_id", "dialogue_id"}


class _Scanner:
    """Feeds the decoder from a window on the file, and counts lines."""

    def __init__(self, file: IO[str], path: str) -> None:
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

    def is_at_array_of_objects(self) -> bool:
        """Tell whether an array is next whose first item is an object, or a list of them."""
        while self.peek() == "[" and len(self._text) - self._at < _LOOKAHEAD and self._read_more():
            pass
        return bool(_ARRAY_OF_OBJECTS.match(self._text, self._at))

    def take(self, character: str) -> bool:
        if is_next := self.peek() == character:
            self._at += 1
        return is_next

    def value(self) -> object:
        """Decode the next value. After a RowError, the scanner is still at its start."""
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
                if end + _LONGEST_LITERAL < len(self._text) or not self._read_more():
                    break
                del value
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos + _LONGEST_LITERAL > len(self._text)
                problem = self._describe(error)
                if may_go_on and len(self._text) - self._at > MAX_CHARACTERS:
                    raise RowError(TOO_LARGE) from None
                if may_go_on:
                    check_value_count(self._text, self._at)
                if not (may_go_on and self._read_more()):
                    raise RowError(problem) from None
            except ValueError:
                raise RowError("a number has too many digits") from None
        if end - self._at > MAX_CHARACTERS:
            raise RowError(TOO_LARGE)
        check_value_count(self._text, self._at, end)
        self._move_to(end)
        return value

    def skip_record(self, *, lists_too: bool) -> None:
        """Move to the next line that opens an object, or a list too, and is indented no further than this one."""
        margin = self._text[self._text.rfind("\n", 0, self._at) + 1 : self._at]
        self._indent = max(self._indent, 0 if margin.strip() else len(margin))  # the margin may have been let go
        openers = r"[{\[]" if lists_too else "[{]"
        opening = re.compile(rf"\n[ \t]{{0,{self._indent}}}(?={openers})")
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
        """Let the window grow fourfold, but not far past the values that a record may have, as all are decoded."""
        pieces = [self._text[self._at :]]
        size, signs = len(pieces[0]), sign_count(pieces[0])
        wanted = min(4 * size, MAX_CHARACTERS + 1)
        while more := self._file.read(_CHUNK):
            pieces.append(more)
            if (size := size + len(more)) >= wanted:
                break
            if (signs := signs + sign_count(more)) >= MAX_VALUES and size - len(pieces[0]) >= MAX_VALUES // 2:
                break
        if has_more := len(pieces) > 1:
            self._text, self._at = "".join(pieces), 0
        return has_more


def json_records(source: TextFile, known: Collection[str]) -> Records:
    """Yield the rows of an array, one object, an array under one key of an object, or objects one after another.

    A bare list of messages, in place of an object, is the row `{"messages": [...]}`.
    """
    for line, value in _values(source, known):
        is_dialogue = isinstance(value, list) and any(map(_is_message, value))
        yield line, {"messages": value} if is_dialogue else value


def _values(source: TextFile, known: Collection[str]) -> Records:
    is_wrapped, holds_arrays = _is_wrapped(source), _holds_arrays_of_rows(source, known)
    with source.open() as file:
        scanner = _Scanner(file, str(source.path))
        if is_wrapped:
            yield from _wrapped(scanner)
        while first := scanner.peek():
            line = scanner.line
            if first == "[" and holds_arrays:
                yield from _array(scanner)
            elif not scanner.take(","):
                try:
                    yield line, scanner.value()
                except RowError as problem:
                    yield line, problem
                    scanner.skip_record(lists_too=first == "[")


def _holds_arrays_of_rows(source: TextFile, known: Collection[str]) -> bool:
    """Tell whether the file opens with an array of rows. A list of messages that have no `known` column is not."""
    with source.open() as file:
        scanner = _Scanner(file, str(source.path))
        if scanner.peek() != "[":
            return False
        with suppress(InputError):  # it is reported when the rows are read
            while scanner.peek() == "[":
                for _, item in _array(scanner):
                    return not _is_message(item) or not {*known, *_OF_A_MESSAGE_TABLE}.isdisjoint(_names(item))
        return True


def _names(item: object) -> set[str]:
    return set(map(normal, item)) if isinstance(item, dict) else set()


def _is_message(item: object) -> bool:
    return not (names := _names(item)).isdisjoint(("role", "from")) and not names.isdisjoint(_WORDS_OF_A_MESSAGE)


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
        scanner = _Scanner(file, str(source.path))
        try:
            if scanner.peek() != "{" or not isinstance(whole := scanner.value(), dict) or scanner.peek():
                return False
        except RowError as problem:
            with suppress(InputError):  # what is too large for a row is a wrapper if rows are found in it
                return str(problem) in (TOO_LARGE, TOO_MANY_VALUES) and any(_wrapped(scanner))
            return False
    holders = [key for key, value in whole.items() if isinstance(value, list) and value and _is_row(key, value[0])]
    return bool(holders) and not any(normal(key) in KNOWN for key in whole if key not in holders)


def _is_row(key: str, item: object) -> bool:
    """Tell whether an item of the array under `key` is a row, and not a tool or a message."""
    if isinstance(item, list):
        return normal(key) in ("data", "rows", "train", "conversations", "dialogues") and any(map(_is_message, item))
    if not isinstance(item, dict) or normal(key) in _NOT_OF_ROWS:
        return False
    return _names(item).isdisjoint(("role", "from", "parts", *(["author"] if normal(key) == "messages" else [])))


def _wrapped(scanner: _Scanner) -> Records:
    """Yield the rows under one key of an object."""
    scanner.take("{")
    holder, passed_over = None, 0
    while not scanner.take("}"):
        key = str(_required_value(scanner))
        scanner.take(":")
        if scanner.is_at_array_of_objects():
            items = _array(scanner)
        else:
            _required_value(scanner)
            items = iter([(scanner.line, None)])
        for index, (line, item) in enumerate(items):
            if index == 0 and _is_row(key, item):
                if holder is not None:
                    raise InputError(
                        f"{scanner.path}, line {line}: there are rows under both {holder!r} and {key!r}. "
                        "Save those to use in a file of their own."
                    )
                holder = key
            if key == holder:
                yield line, item
            elif holder is None:
                passed_over += 1
                if passed_over > _MAX_BEFORE_ROWS or normal(key) in _OF_A_ROW:
                    raise InputError(f"{scanner.path}, line {line}: this is one record, and past the limits on one.")
        scanner.take(",")
