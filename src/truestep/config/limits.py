"""The limits on the size and nesting of settings, and YAML that is parsed only if it is within them."""

from collections.abc import Mapping
from typing import NamedTuple

import yaml

from truestep.errors import LimitError

MAX_FILE_BYTES = 1_000_000
_MAX_DEPTH = 50
_MAX_YAML_VALUES, _MAX_PYTHON_VALUES = 100_000, 1_000_000
_MAX_NUMBER_LENGTH = 1000


class _Size(NamedTuple):
    values: int
    characters: int
    depth: int


def too_deep(name: str) -> LimitError:
    return LimitError(f"{name} is nested deeper than the limit of {_MAX_DEPTH} levels.")


def check_size(name: str, value: object) -> None:
    """Refuse a value that is too deep or too large. A part counts wherever it occurs, as it does when written out."""
    level, count = [value], 0
    for _ in range(_MAX_DEPTH + 1):
        if not (containers := [it for it in level if isinstance(it, Mapping | list | tuple | set | frozenset)]):
            return
        if (count := count + sum(map(len, containers))) > _MAX_PYTHON_VALUES:
            raise LimitError(f"{name} has more than the limit of {_MAX_PYTHON_VALUES:,} values.")
        level = [part for it in containers for part in (it.values() if isinstance(it, Mapping) else it)]
    raise too_deep(name)


def check_yaml(name: str, text: str | bytes) -> None:
    """Refuse YAML that is too deep or too large once its aliases are spelled out, without building any of it."""
    values = characters = 0
    anchored: dict[str | None, _Size] = {}
    opened: list[tuple[str | None, int, int]] = []  # the anchor of each open collection, and the counts before it
    depths = [0]  # of the deepest part so far of each
    for event in yaml.parse(text, yaml.SafeLoader):
        size = _Size(0, 0, 0)
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values, characters))
            depths.append(0)
            anchored[event.anchor] = _Size(1, 0, _MAX_DEPTH + 1)  # an alias inside it would make it endless
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = opened.pop()
            anchored[anchor] = _Size(values - values_before, characters - characters_before, depths.pop() + 1)
            size = _Size(0, 0, anchored[anchor].depth)
        elif isinstance(event, yaml.ScalarEvent):
            size = anchored[event.anchor] = _Size(1, len(event.value), 0)
            # YAML reads `1:2:3` as a number in base 60, in quadratic time.
            if size.characters > _MAX_NUMBER_LENGTH and not event.value.strip("+-0123456789_:.") and ":" in event.value:
                raise LimitError(f"{name} has a number longer than the limit of {_MAX_NUMBER_LENGTH:,} characters.")
        elif isinstance(event, yaml.AliasEvent):
            size = anchored.get(event.anchor, size)
        values, characters, depths[-1] = values + size.values, characters + size.characters, max(depths[-1], size.depth)
        place = f"{name}, line {event.start_mark.line + 1}: the value" if event.start_mark else name
        if len(opened) + size.depth > _MAX_DEPTH:
            raise too_deep(place)
        if values > _MAX_YAML_VALUES or characters > MAX_FILE_BYTES:
            raise LimitError(
                f"{name} has more than the limit of {_MAX_YAML_VALUES:,} values or {MAX_FILE_BYTES:,} characters, "
                "with its aliases spelled out."
            )
