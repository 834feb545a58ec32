"""Reads one field of a row as text, a list or token ids, or raises a `RowError` that says why it cannot."""

import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from truestep.data.reading.values import parse_json, parse_python
from truestep.data.rows import MAX_CHARACTERS, TOO_LARGE, RowError

Fields = Mapping[str, Any]

_BOOLEANS = {"true": 1, "false": 0}


class LeftOut(RowError):
    """A sound row is not to be trained. The message completes "Dropped 3 rows ..."."""


class Unwanted(RowError):
    """A field that the row can do without is at fault, so that ignoring its column is a way out."""

    def __init__(self, role: str, problem: str) -> None:
        super().__init__(f"field {role!r} {problem}")
        self.role = role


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


def number(value: Any) -> float | None:
    """Read a number that fp32 can hold, or text that spells one or a boolean, as a CSV cell does. Otherwise None."""
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        found = float(_BOOLEANS.get(value.strip().lower(), value) if isinstance(value, str) else value)
        if abs(found) < 3.4e38:
            return found
    return None


def weight(value: object, name: str) -> float:
    if (found := number(value)) is None or found < 0:
        raise wrong_shape(name, "a number of at least 0", value)
    return found


def is_empty(value: object) -> bool:
    """Tell whether a value is null, a blank cell, or the NaN that pandas has for those."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and value != value)


def without_nulls(item: object) -> dict[str, Any]:
    """Drop the keys that Arrow fills in as None, and make lists of pandas' arrays. What is no object has no keys."""
    given = item.items() if isinstance(item, Mapping) else ()
    return {key: it.tolist() if hasattr(it, "tolist") else it for key, it in given if it is not None}


def objects(fields: Fields, name: str, expected: str) -> list[dict[str, Any]]:
    value = unpacked(required(fields, name), name, expected)
    if not isinstance(value, list | tuple) or not value or not all(isinstance(item, Mapping) for item in value):
        raise wrong_shape(name, expected, value)
    return list(map(without_nulls, value))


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
            return parse_python(value)
        except ValueError:
            raise RowError(f"field {name!r} must be {expected}, but its text is not valid JSON ({error})") from None


def integers(fields: Fields, name: str, length: int | None = None) -> list[int]:
    value = unpacked(required(fields, name), name, "a list of whole numbers")
    if not isinstance(value, list | tuple) or not all(isinstance(item, int) and abs(item) < 2**31 for item in value):
        raise wrong_shape(name, "a list of whole numbers", value)
    if length not in (None, len(value)):
        raise RowError(f"field {name!r} has {len(value)} entries, but 'input_ids' has {length}")
    return list(value)
