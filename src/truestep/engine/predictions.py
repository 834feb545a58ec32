"""Joining the predictions of batches into what `compute_metrics` and `predict` give."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from truestep.errors import InputError


def to_numpy(value: Any) -> Any:
    """Off the device at once, so that its memory does not grow with the dataset."""
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
    if isinstance(value, Mapping):
        return {name: to_numpy(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(to_numpy, value))
    return value


def joined(batches: Sequence[Any], padding: int) -> Any:
    """Arrays are padded and concatenated, containers of them are joined part by part, and other lists chained."""
    first = batches[0]
    if first is None:
        return None
    if isinstance(first, dict):
        return {name: joined([batch[name] for batch in batches], padding) for name in first}
    if isinstance(first, tuple) or (isinstance(first, list) and _are_lists_of_outputs(batches)):
        return type(first)(joined(parts, padding) for parts in zip(*batches, strict=True))
    if isinstance(first, list):
        return [item for batch in batches for item in batch]
    arrays = [np.atleast_1d(batch) for batch in batches]
    if len({array.ndim for array in arrays}) > 1:  # a model that squeezes its output does so to a batch of one too
        arrays = [array if array.ndim == max(a.ndim for a in arrays) else array[None] for array in arrays]
    if len({array.ndim for array in arrays}) > 1:
        raise InputError("The batches' predictions differ in their number of axes. Set eval_do_concat_batches=False.")
    shape = np.max([array.shape for array in arrays], axis=0)
    return np.concatenate([_padded(array, shape, padding) for array in arrays])


def _are_lists_of_outputs(batches: Sequence[list[Any]]) -> bool:
    """As opposed to lists with an entry for each example."""
    return len({len(batch) for batch in batches}) == 1 and all(
        all(isinstance(part, np.ndarray) and part.ndim for part in batch) and len({len(part) for part in batch}) == 1
        for batch in batches
    )


def _padded(array: Any, shape: Any, padding: int) -> Any:
    widths = [(0, 0), *((0, wanted - size) for wanted, size in zip(shape[1:], array.shape[1:], strict=True))]
    if not np.any(widths):
        return array
    return np.pad(array.astype(np.result_type(array, np.int8)), widths, constant_values=padding)
