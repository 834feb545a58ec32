"""What a loss may read in a row besides the model's input: its class, its weight, its number of boxes.

A loss that couples rows may do so only for some of those values, so trials need rows that range over them.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

Trait = tuple[str, float | str]
"""A field's name, and a value that it takes."""

_MOST_CLASSES = 256  # in labels with several a row; more are a vocabulary, in which every row is unusual
_VALUES_READ = 2**14


def traits_of(inputs: Mapping[str, Any], label_names: Collection[str]) -> set[Trait]:
    """Collect the traits of a collated batch's rows."""
    found: set[Trait] = set()
    for name, value in inputs.items():
        is_one_a_row = isinstance(value, Tensor) and value.shape[:1].numel() == value.numel()
        if name in label_names or "weight" in name or is_one_a_row or isinstance(value, list):
            found.update(_traits(name, value))
    return found


def _traits(name: str, value: object) -> Iterator[Trait]:
    if isinstance(value, list | tuple):
        for part in value[:_MOST_CLASSES]:
            if isinstance(part, list | tuple) or getattr(part, "ndim", 0) > 0:
                yield f"length of {name}", len(part)
            if not isinstance(part, list | tuple):
                yield from _traits(name, part)
    elif isinstance(value, Mapping):
        for key, part in value.items():
            yield from _traits(f"{name}.{key}", [part])
    elif isinstance(value, Tensor) and value.layout == torch.strided:
        if value.ndim > 1 and value.is_floating_point() and value.shape[-1] > 1 and "weight" not in name:
            return  # targets such as boxes, which differ in every row
        values = value.flatten()[:: value.numel() // _VALUES_READ + 1].unique()
        if value.ndim < 2 or not (values >= _MOST_CLASSES).any():
            yield from chain.from_iterable(_traits(name, it) for it in values.tolist())
    elif isinstance(value, float):
        yield from [(name, float(f"{value:.1e}"))] if math.isfinite(value) else ()
    elif isinstance(value, int | str):
        yield name, value[:32] if isinstance(value, str) else value


def varied_groups(rows: Sequence[set[Trait]], size: int, count: int) -> list[list[int]]:
    """Choose up to `count` groups of `size` rows, by their places. Each group ends with a row that is like its first.

    The rows with each field's least and greatest value come first, and then those with the rarest values.
    """
    holders = {trait: place for place, traits in reversed(list(enumerate(rows))) for trait in traits}
    ordered = sorted(holders, key=lambda it: (it[0], isinstance(it[1], str), it[1]))
    least, greatest = ({name: (name, value) for name, value in some} for some in (reversed(ordered), ordered))
    ends = [trait for name in greatest if least[name] != greatest[name] for trait in (greatest[name], least[name])]
    frequency = Counter(chain.from_iterable(rows))
    wanted = [holders[trait] for trait in (*ends, *sorted(ordered, key=frequency.__getitem__))]
    places = list(dict.fromkeys([*wanted, *range(len(rows))]))[: count * (size - 1)]
    groups = [(places * size)[start : start + size - 1] for start in range(0, len(places), size - 1)]
    return [[*group, _most_like(group[0], rows)] for group in groups]


def _most_like(place: int, rows: Sequence[set[Trait]]) -> int:
    """Find another row with the same traits apart from its size, or else take the row itself again."""
    own = {it for it in rows[place] if not it[0].startswith("#")}
    return next((other for other, theirs in enumerate(rows) if other != place and own <= theirs), place)


def size_traits(label_tokens: float, tokens: int) -> set[Trait]:
    """Describe a row's size, in traits that sort first."""
    return {("# label tokens", label_tokens), ("# tokens", tokens)}
