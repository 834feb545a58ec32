"""Maps over the tensors inside containers, including dataclasses and any mapping."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    parts = parts_of(value)
    return value if parts is None else rebuilt(value, {key: map_tensors(change, it) for key, it in parts.items()})


def parts_of(value: object) -> dict[Any, Any] | None:
    """Return a container's parts by key, index or field, or None for what is no container."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def rebuilt(container: Any, parts: dict[Any, Any]) -> Any:
    """Build a container of the same type with other parts."""
    if isinstance(container, list | tuple):
        return getattr(container, "_make", type(container))(parts.values())
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return parts
    twin = copy.copy(container)
    for key, part in parts.items():
        if isinstance(container, Mapping):
            twin[key] = part
        else:
            object.__setattr__(twin, key, part)  # it may be frozen
    return twin
