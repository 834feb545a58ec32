"""Joins the results of batches for `compute_metrics` and `predict`: into arrays, or an object for each example.

Each function sees one part of the results across all batches. A list or a first axis counts as one entry an example
only if it has that length in every batch, so two boxes in a batch of two images are not taken for one box each.
Witnesses are further batches, of another size, which count for that judgement and for nothing else.
"""

from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

from truestep.nested import parts_of, rebuilt
from truestep.predictions.buffer import BatchResult

Counts = Sequence[int]


class NotArrays(Exception):
    """Raised where results cannot be joined into arrays. Its message says what they hold instead."""


def as_arrays(
    results: Sequence[BatchResult], padding: Mapping[str, int], witnesses_for: Callable[[Any], list[BatchResult]]
) -> dict[str, Any]:
    """Pad and concatenate the results. Containers of arrays are joined part by part."""

    def joined(judged: Sequence[BatchResult]) -> dict[str, Any]:
        counts = [result.rows for result in judged]
        return {
            name: _joined(batches, counts, len(results), padding[name], are_outputs=name in results[0].names)
            for name, batches in _by_field(judged).items()
        }

    try:
        return joined(results)
    except NotArrays:
        return joined([*results, *witnesses_for(results)])


def as_batches(results: Sequence[BatchResult]) -> dict[str, Any]:
    return {name: None if it[0] is None else list(map(_to_numpy, it)) for name, it in _by_field(results).items()}


def as_objects(
    results: Sequence[BatchResult], witnesses: Sequence[BatchResult], on_undivided: Callable[[str], None]
) -> dict[str, Any]:
    """Split the results by example. `on_undivided` is told of an array that cannot be, which each gets whole."""
    total, results = sum(result.rows for result in results), [*results, *witnesses]
    counts, objects = [result.rows for result in results], {}
    for name, batches in _by_field(results).items():
        named = [
            dict(zip(result.names[name], batch, strict=True)) if name in result.names else batch
            for result, batch in zip(results, batches, strict=True)
        ]
        is_absent = all(batch is None for batch in batches)
        objects[name] = None if is_absent else _entries(named, counts, name, on_undivided)[:total]
    return objects


def _by_field(results: Sequence[BatchResult]) -> dict[str, list[Any]]:
    return {name: [result.fields.get(name) for result in results] for name in results[0].fields}


def _joined(batches: Sequence[Any], counts: Counts, kept: int, padding: int, are_outputs: bool = False) -> Any:
    """Join one part of the results across the batches. Those after the first `kept` are witnesses."""
    if all(batch is None for batch in batches):
        return None
    if all(map(_is_numeric, batches)):
        arrays = _unsqueezed([np.atleast_1d(_to_numpy(batch)) for batch in batches], counts)[:kept]
        if len({array.ndim for array in arrays}) > 1:
            raise NotArrays("tensors with differing numbers of axes")
        shape = np.max([array.shape for array in arrays], axis=0)
        return np.concatenate([_padded(array, shape, padding) for array in arrays])
    if not are_outputs and _are_lists_of_examples(batches, counts):
        raise NotArrays("a list with an entry for each example")
    if (columns := _columns(batches)) is None or not isinstance(batches[0], Mapping | list | tuple):
        raise NotArrays(f"a {type(batches[0]).__name__}")
    joined = {key: _joined(column, counts, kept, padding) for key, column in columns.items()}
    return joined if isinstance(batches[0], Mapping) else rebuilt(batches[0], joined)


def _entries(batches: Sequence[Any], counts: Counts, path: str, on_undivided: Callable[[str], None]) -> list[Any]:
    if all(map(_is_array, batches)):
        arrays = _unsqueezed(batches, counts)
        if all(array.shape[:1] == (count,) for array, count in zip(arrays, counts, strict=True)):
            return [row for array in arrays for row in array]
        if max(counts) > 1 and any(array.ndim for array in arrays):
            on_undivided(path)
    elif _are_lists_of_examples(batches, counts):
        return [entry for batch in batches for entry in batch]
    elif columns := _columns(batches):
        split = {key: _entries(column, counts, f"{path}[{key!r}]", on_undivided) for key, column in columns.items()}
        return [rebuilt(batches[0], dict(zip(split, row, strict=True))) for row in zip(*split.values(), strict=True)]
    elif len(batches) > 1 and not all(isinstance(batch, list | tuple) for batch in batches):  # as if one has no labels
        pairs = zip(batches, counts, strict=True)
        return [entry for batch, count in pairs for entry in _entries([batch], [count], path, on_undivided)]
    return [batch for batch, count in zip(batches, counts, strict=True) for _ in range(count)]


def _columns(batches: Sequence[Any]) -> dict[Any, list[Any]] | None:
    """List each part across the batches, or return None unless they are containers of one form."""
    first, *others = every = [parts_of(batch) for batch in batches]
    if first is None or any(other is None or other.keys() != first.keys() for other in others):
        return None
    return {key: [parts[key] for parts in every if parts is not None] for key in first}


def _are_lists_of_examples(batches: Sequence[Any], counts: Counts) -> bool:
    """Tell whether each batch lists its examples. A tuple is rather several outputs, if its parts suit a batch."""
    pairs = list(zip(batches, counts, strict=True))
    if not all(isinstance(batch, list | tuple) and len(batch) == count for batch, count in pairs):
        return False
    is_one_form = isinstance(batches[0], tuple) and len(set(counts)) == 1
    return not (is_one_form and all(_is_of_a_batch(part, count) for batch, count in pairs for part in batch))


def _is_of_a_batch(value: Any, count: int) -> bool:
    if _is_array(value):
        return value.shape[:1] in ((), (count,))
    if isinstance(value, list) and len(value) == count:
        return True
    parts = parts_of(value)
    return value is None or bool(parts and all(_is_of_a_batch(part, count) for part in parts.values()))


def _unsqueezed(arrays: Sequence[Any], counts: Counts) -> list[Any]:
    """Restore the first axis of a batch of one, which a model that squeezes its output has dropped."""
    most = max(array.ndim for array in arrays)
    return [it[None] if it.ndim < most and count == 1 else it for it, count in zip(arrays, counts, strict=True)]


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def _is_numeric(value: object) -> bool:
    is_a_list_of_numbers = isinstance(value, list) and all(isinstance(item, Number) for item in value)
    return _is_array(value) or isinstance(value, Number) or is_a_list_of_numbers


def _to_numpy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
    if (parts := parts_of(value)) is None:
        return value
    converted = {key: _to_numpy(part) for key, part in parts.items()}
    return converted if isinstance(value, Mapping) else rebuilt(value, converted)


def _padded(array: np.ndarray, shape: np.ndarray, padding: int) -> np.ndarray:
    widths = [(0, 0), *((0, wanted - size) for wanted, size in zip(shape[1:], array.shape[1:], strict=True))]
    if not np.any(widths):
        return array
    return np.pad(array.astype(np.result_type(array, np.int8)), widths, constant_values=padding)
