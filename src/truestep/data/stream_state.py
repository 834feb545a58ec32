"""Finds what a stream of `datasets` remembers that its `state_dict` leaves out."""

import inspect
import random
from collections.abc import Iterator, MutableMapping, MutableSequence, MutableSet
from functools import partial
from typing import Any

import numpy as np
import torch

_CONTAINERS = (MutableSet, MutableMapping, MutableSequence)
_SURELY_STATE = (MutableSet, Iterator, random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def remembers_more(stage: Any) -> bool:
    """Look through a stream's stages for a shuffle buffer, or a function whose result may follow from earlier rows.

    A filter with any container may be removing duplicates. A map's lists and dicts are taken for tables to look in.
    """
    if type(stage).__name__ == "BufferShuffledExamplesIterable":
        return True
    if function := getattr(stage, "mask_function", None):
        kinds: tuple[type, ...] = (*_CONTAINERS, *_SURELY_STATE)
    else:
        function, kinds = getattr(stage, "function", None), _SURELY_STATE
    held = [*_held_by(function), *(getattr(stage, "fn_kwargs", None) or {}).values()]
    inner = [*getattr(stage, "ex_iterables", ()), *filter(None, [getattr(stage, "ex_iterable", None)])]
    return any(isinstance(it, kinds) for it in held) or any(map(remembers_more, inner))


def _held_by(function: Any) -> list[object]:
    """List the values that a function reaches without being given them."""
    if isinstance(function, partial):
        return [*_held_by(function.func), *function.args, *function.keywords.values()]
    if inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        return [*variables.nonlocals.values(), *variables.globals.values(), *(function.__defaults__ or ())]
    return list(getattr(getattr(function, "__self__", function), "__dict__", {}).values())
