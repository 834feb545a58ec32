"""Reads one field of a row as text, a list or token ids, or raises a `RowError` that says why it cannot."""

import ast
import reprlib
import warnings
from collections.abc import Mapping
from typing import Any

from truestep.data.reading.json_files import parse_json
from truestep.data.rows import MAX_CHARACTERS, TOO_LARGE, RowError, check_depth

Fields = Mapping[str, Any]


def required(fields: Fields, name: str) -> object:
    if (value := fields.get(name)) is None:
        raise RowError(f"field {name!r} is {'null' if name in fields else 'missing'}")
    return value


def wrong_shape(name: str, expected: str, value: object) -> RowError:
    return RowError(f"field {name!r} must be {expected}, not {reprlib.repr(value)}")


def as_text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise wrong_shape(name, "text", value)
    if len(value) > MAX_CHARACTERS:
        raise RowError(f"field {name!r}: {TOO_LARGE}")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise RowError(f"field {name!r} holds half of a character, {value[error.start]!r}") from None
    return value


def text(fields: Fields, name: str) -> str:
    return as_text(required(fields, name), name)


def optional_text(fields: Fields, name: str) -> str:
    return "" if fields.get(name) is None else text(fields, name)


def unpacked(value: object, name: str, expected: str) -> object:
    """Parse a list or a mapping that is stored as JSON or as pandas' Python text. An array becomes a list."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    if not value.lstrip().startswith(("[", "{")):
        raise wrong_shape(name, expected, value)
    try:
        return parse_json(as_text(value, name))
    except ValueError as error:
        try:
            with warnings.catch_warnings(action="error"):
                check_depth(parsed := ast.literal_eval(value.strip()))
            return parsed
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            raise RowError(f"field {name!r} must be {expected}, but its text is not valid JSON ({error})") from None


def integers(fields: Fields, name: str, length: int | None = None) -> list[int]:
    value = unpacked(required(fields, name), name, "a list of whole numbers")
    if not isinstance(value, list | tuple) or not all(isinstance(item, int) and abs(item) < 2**31 for item in value):
        raise wrong_shape(name, "a list of whole numbers", value)
    if length not in (None, len(value)):
        raise RowError(f"field {name!r} has {len(value)} entries, but 'input_ids' has {length}")
    return list(value)
