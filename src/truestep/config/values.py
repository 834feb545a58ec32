"""Declaring a setting, and checking a value against its declaration."""

import dataclasses
import enum
import json
import math
import numbers
import os
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Literal, TypeVar

from truestep.config.flags import Flag

T = TypeVar("T")

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_KIND_NAMES: dict[Any, str] = {
    Any: "an object",
    Callable: "a function",
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "text",
    dict: "a mapping",
    list: "a list",
    types.NoneType: "None",
}


@dataclasses.dataclass
class Declaration:
    """What `setting` was told. It is kept out of the field's metadata, which `HfArgumentParser` hands to argparse."""

    least: float | None
    above: float | None
    below: float | None
    kind: Any = None


_declarations: dict[dataclasses.Field[Any], Declaration] = {}


def setting(
    default: T,
    help: str,
    *,
    least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    is_secret: bool = False,
) -> T:
    """A dataclass field with its help text and, for a number, its bounds."""

    def action(**guessed: Any) -> Flag:
        first = kinds_of(kind_of(field))[0]
        shape = "?" if first is bool else "+" if typing.get_origin(first) is list else None
        return Flag(partial(checked, field), shape, default, **guessed)

    # The parser gives a switch that is on a second flag, to turn it off, and that takes no action of ours.
    metadata = {"help": help} if default is True else {"help": help, "action": action}
    field: Any = dataclasses.field(default=default, metadata=metadata, repr=not is_secret)
    _declarations[field] = Declaration(least, above, below)
    return field


def declaration_of(field: Any) -> Declaration | None:
    """None unless `setting` made the field."""
    return _declarations.get(field) if isinstance(field, dataclasses.Field) else None


def kind_of(field: dataclasses.Field[Any]) -> Any:
    return _declarations[field].kind or field.type


def kinds_of(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def choices_of(annotation: Any) -> Iterator[str]:
    """The names that a setting takes, if it takes names."""
    for kind in kinds_of(annotation):
        if typing.get_origin(kind) is typing.Literal:
            yield from typing.get_args(kind)
        elif typing.get_origin(kind) is list:
            yield from choices_of(typing.get_args(kind)[0])


def checked(field: dataclasses.Field[Any], value: Any) -> Any:
    """The value as the field's type. Text is parsed, since flags and YAML (`1e-5`) bring numbers as text."""
    kinds = kinds_of(kind_of(field))
    try:
        converted = _convert_to_any(value, kinds)
    except TypeError:
        raise ValueError(f"{field.name} must be {' or '.join(map(_describe, kinds))}, not {value!r}.") from None
    _check_bounds(field, converted)
    return converted


def _convert_to_any(value: Any, kinds: tuple[Any, ...]) -> Any:
    for kind in sorted(kinds, key=lambda kind: kind is not types.NoneType):
        with suppress(TypeError, ValueError):
            return _convert(value.value if isinstance(value, enum.Enum) else value, kind)
    raise TypeError


def _convert(value: Any, kind: Any) -> Any:
    origin = typing.get_origin(kind) or kind
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if origin is Any:  # such as the user's own objects
        return value
    if origin is Literal:
        # YAML reads the bare word `no` as false.
        value = "no" if value is False else value
        if type(value).__name__ == "dtype":
            value = str(value).removeprefix("torch.")
        if value in typing.get_args(kind):
            return value
    elif origin is Callable:
        if callable(value):
            return value
    elif isinstance(value, str):
        return _parse(value, origin)
    elif isinstance(value, bool):
        if origin is bool:
            return value
    elif origin in (int, float):
        if isinstance(value, numbers.Real) and math.isfinite(value) and (origin is float or value % 1 == 0):
            return int(typing.cast(float, value)) if origin is int else float(value)
    elif origin is dict and isinstance(value, Mapping):
        return dict(value)
    elif origin is list and isinstance(value, list | tuple):
        return [_convert_to_any(item, kinds_of(typing.get_args(kind)[0])) for item in value]
    elif origin is types.NoneType and value is None:
        return None
    raise TypeError


def _parse(text: str, kind: type) -> Any:
    if kind is str:
        return text
    if kind is types.NoneType and text in ("None", "null"):
        return None
    if kind is bool and text.lower() in _TRUTH:
        return _TRUTH[text.lower()]
    if kind in (int, float):
        return _convert(float(text), kind)
    if kind is dict and isinstance(parsed := json.loads(text), dict):
        return parsed
    raise TypeError


def _check_bounds(field: dataclasses.Field[Any], value: Any) -> None:
    if not isinstance(value, int | float):
        return
    least, above, below = (getattr(_declarations[field], bound) for bound in ("least", "above", "below"))
    if least is not None and value < least:
        raise ValueError(f"{field.name} must be at least {least}, not {value}.")
    if above is not None and value <= above:
        raise ValueError(f"{field.name} must be above {above}, not {value}.")
    if below is not None and value >= below:
        raise ValueError(f"{field.name} must be below {below}, not {value}.")


def _describe(kind: Any) -> str:
    if typing.get_origin(kind) is Literal:
        return "one of " + ", ".join(map(repr, typing.get_args(kind)))
    if typing.get_origin(kind) is list:
        return f"a list, each item {' or '.join(map(_describe, kinds_of(typing.get_args(kind)[0])))}"
    return _KIND_NAMES[typing.get_origin(kind) or kind]


def in_steps(steps_or_share: float, total_steps: int) -> int:
    return int(steps_or_share) if steps_or_share >= 1 else math.ceil(steps_or_share * total_steps)
