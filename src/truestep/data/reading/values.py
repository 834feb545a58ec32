"""Parses the text of one value, as JSON or as the Python that pandas writes, within the limits on a record."""

import ast
import json
import re
import reprlib
import warnings
from collections import Counter

from truestep.data.rows import MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MANY_VALUES, RowError, check_depth

_MAX_PYTHON_TOKENS = 200_000  # Python's parser takes several hundred bytes for each
_JSON_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_PYTHON_TOKEN = re.compile(r"""'[^'\\]*+(?:\\.[^'\\]*+)*+'?|"[^"\\]*+(?:\\.[^"\\]*+)*+"?|\w+|\S""", re.DOTALL)
_HIDES_TOKENS = {"#", "f", "fr", "rf", "t", "tr", "rt"}  # a comment, and the prefixes of strings that hold code


def sign_count(text: str) -> int:
    """Count the signs that come before a key or a value in JSON. Those inside strings count too."""
    return sum(map(text.count, ",:[{"))


def check_value_count(text: str, start: int = 0, end: int | None = None) -> None:
    """Raise a `RowError` if JSON text, which may be unfinished, holds too many values. It builds none of them."""
    end = len(text) if end is None else end
    if end - start < MAX_VALUES or sign_count(text := text[start:end]) < MAX_VALUES:
        return
    bare = _JSON_STRING.sub("0", text)
    if sign_count(bare) - bare.count("[]") - bare.count("{}") >= MAX_VALUES:
        raise RowError(TOO_MANY_VALUES)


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
            check_depth(value, is_tree=True)
        return value, end


# pandas writes NaN for a missing value.
DECODER = _RowDecoder(
    object_pairs_hook=_without_repeated_keys, parse_constant=lambda name: None if name == "NaN" else float(name)
)


def parse_json(text: str) -> object:
    check_value_count(text)
    return DECODER.decode(text)


def parse_python(text: str) -> object:
    """Parse a Python literal. Raises a `RowError` past a limit, and a `ValueError` for what is no literal."""
    for count, token in enumerate(_PYTHON_TOKEN.finditer(text)):
        if count == _MAX_PYTHON_TOKENS:
            raise RowError(f"a cell of Python text has more than the limit of {count:,} values and signs. Use JSON")
        if token.end() - token.start() < 3 and token[0].lower() in _HIDES_TOKENS:
            raise ValueError("not a literal")
    try:
        with warnings.catch_warnings(action="error"):
            value = ast.literal_eval(text.strip())
    except (TypeError, SyntaxError, MemoryError, RecursionError, OverflowError) as error:
        raise ValueError("not a literal") from error
    check_depth(value, is_tree=True)
    return value
