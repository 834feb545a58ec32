"""Puts back what a user's objects have changed in themselves while they were called for a trial."""

import copy
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_OF_EVERY_MODULE = vars(nn.Module()).keys()  # weights, buffers and hooks, which a trial looks after itself
_MOST_PARTS = 64  # a longer container is data, and is not looked into
_MOST_ELEMENTS = 2**24


@contextmanager
def leaving_no_trace(owners: Iterable[object]) -> Iterator[None]:
    """Restore each owner's attributes, and the contents of those that are containers, tensors or random generators."""
    with ExitStack() as restore:
        for owner in owners:
            if isinstance(attributes := getattr(owner, "__dict__", None), dict):
                restore.callback(_refill, attributes, dict(attributes))
                for name in attributes.keys() - (_OF_EVERY_MODULE if isinstance(owner, nn.Module) else set()):
                    _keep(attributes[name], restore, depth=3)
        yield


def _keep(value: Any, restore: ExitStack, depth: int) -> None:
    if isinstance(value, dict | list | set | deque) and type(value).__module__ in ("builtins", "collections"):
        restore.callback(_refill, value, copy.copy(value))
        if depth and len(value) <= _MOST_PARTS:
            for part in value.values() if isinstance(value, dict) else value:
                _keep(part, restore, depth - 1)
    elif type(value) is Tensor and not (value.requires_grad or value.is_inference() or value.numel() > _MOST_ELEMENTS):
        before, version = value.clone(), value._version
        restore.callback(lambda: value._version != version and value.detach_().copy_(before))
    elif isinstance(value, torch.Generator | np.random.RandomState):
        restore.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
    elif isinstance(value, np.random.Generator):
        restore.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif type(value) is random.Random:
        restore.callback(value.setstate, value.getstate())


def _refill(container: Any, before: Any) -> None:
    if isinstance(container, dict):  # never emptied, since another thread may be reading an owner's attributes
        for key in container.keys() - before.keys():
            del container[key]
        for key, value in before.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(before)
