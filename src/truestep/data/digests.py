"""Identifies a row by its values, whatever their types, alike in every process and run."""

import hashlib
import json
import re
from collections.abc import Mapping, Set
from dataclasses import fields, is_dataclass
from typing import Any

_DEEPEST = 32
_MOST_VALUES = 1_000_000
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_PLAIN = (str, int, float, bool, type(None))


def row_digest(row: Mapping[str, Any]) -> bytes:
    """Hash a row. The order of its columns does not count, nor does one that holds None."""
    described = _Description().of({name: it for name, it in row.items() if it is not None})
    return hashlib.blake2b(json.dumps(described).encode(), digest_size=16).digest()


class _Description:
    """Rewrites a value as JSON's types, with no address in memory and no order that a hash decides."""

    def __init__(self) -> None:
        self._left = _MOST_VALUES  # an object may hold itself

    def of(self, value: Any, depth: int = 0, *, is_held: bool = False) -> object:
        """Describe a value. One that an arbitrary object holds counts by its type, unless it is plain data."""
        if type(value) in _PLAIN:
            return value
        self._left -= 1
        kind = type(value).__name__
        if depth > _DEEPEST or self._left < 0:
            return kind

        def inner(part: object) -> object:
            return self.of(part, depth + 1, is_held=is_held)

        if isinstance(value, Mapping):
            return {"items": sorted(([inner(key), inner(it)] for key, it in value.items()), key=lambda it: repr(it[0]))}
        if isinstance(value, list | tuple):
            return list(map(inner, value))
        if isinstance(value, Set):
            return {"set": sorted(map(inner, value), key=repr)}
        if isinstance(value, bytes | bytearray):
            return {"bytes": hashlib.sha256(value).hexdigest()}
        if isinstance(value, type) or hasattr(value, "__qualname__"):
            return {"code": value.__qualname__}
        if hasattr(value, "tolist"):
            return inner(value.tolist())
        if hasattr(value, "tobytes"):  # an image
            return inner(value.tobytes())
        if is_dataclass(value):
            return {kind: inner({it.name: getattr(value, it.name, None) for it in fields(value)})}
        public = {name: it for name, it in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
        if public:
            return kind if is_held else {kind: self.of(public, depth + 1, is_held=True)}
        return {kind: _ADDRESS.sub("", repr(value))}  # as of a date, a fraction, a path or a pattern
