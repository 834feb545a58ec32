"""Puts back what a user's objects have changed in themselves while they were called for a trial."""

import copy
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truestep.models.modes import keeping_buffers
from truestep.scoring.hooks import is_library, table_of, users_hooks
from truestep.tasks.collated.known import users_modules

_DEPTH = 4
_MOST_PARTS = 64  # a longer container is data, and is not looked into
_MOST_ELEMENTS = 2**24


@contextmanager
def leaving_no_trace(owners: Iterable[object]) -> Iterator[None]:
    """Restore the owners' attributes, and the containers, tensors, generators and user's objects that those hold."""
    with ExitStack() as restore:
        keeper = _Keeper(restore)
        for owner in owners:
            (keeper.keep if isinstance(owner, nn.Module) else keeper.keep_attributes)(owner, _DEPTH)
        yield


class _Keeper:
    def __init__(self, restore: ExitStack) -> None:
        self._restore, self._seen = restore, set[int]()

    def keep(self, value: Any, depth: int) -> None:
        if depth < 0 or id(value) in self._seen:
            return
        self._seen.add(id(value))
        later = self._restore.callback
        if isinstance(value, nn.Module):
            self._keep_module(value, depth)
        elif type(value).__module__ in ("builtins", "collections") and isinstance(value, dict | list | set | deque):
            later(_refill, value, copy.copy(value))
            for part in (value.values() if isinstance(value, dict) else value) if len(value) <= _MOST_PARTS else ():
                self.keep(part, depth - 1)
        elif type(value) is Tensor:
            if not (value.requires_grad or value.is_inference() or value.numel() > _MOST_ELEMENTS):
                before, version = value.clone(), value._version
                later(lambda: value._version != version and value.detach().copy_(before))
        elif isinstance(value, torch.Generator | np.random.RandomState):
            later(value.set_state, value.get_state())  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            later(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif type(value) is random.Random:
            later(value.setstate, value.getstate())
        elif _is_from_the_script(type(value)):
            self.keep_attributes(value, depth)

    def keep_attributes(self, owner: object, depth: int) -> None:
        if not isinstance(attributes := getattr(owner, "__dict__", None), dict):
            return
        # A module's private ones are the libraries', such as a note that they have added hooks, which stay.
        private = "_" if isinstance(owner, nn.Module) else None
        before = {name: it for name, it in attributes.items() if name[0] != private}

        def restore() -> None:
            _refill(attributes, {name: it for name, it in attributes.items() if name[0] == private} | before)

        self._restore.callback(restore)
        for value in before.values():
            self.keep(value, depth - 1)

    def _keep_module(self, module: nn.Module, depth: int) -> None:
        def remove_new_hooks() -> None:  # since a flag that says that they have been added is put back too
            for hook in set(users_hooks(module)) - hooks:
                table_of(hook.module, hook.kind).pop(hook.key, None)

        hooks = set(users_hooks(module))
        self._restore.callback(remove_new_hooks)
        self._restore.enter_context(keeping_buffers(module))
        for part in users_modules(module):
            self.keep_attributes(part, depth)


def _is_from_the_script(kind: type) -> bool:
    """Tell the user's classes from installed ones, whose objects may stand for files, threads or connections."""
    name = kind.__module__
    is_installed = "-packages" in (getattr(sys.modules.get(name), "__file__", None) or "")
    return not (is_installed or is_library(name) or name.partition(".")[0] in sys.stdlib_module_names)


def _refill(container: Any, before: Any) -> None:
    if isinstance(container, dict):  # never emptied, since another thread may be reading an owner's attributes
        for key in container.keys() - before.keys():
            del container[key]
        for key, value in before.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(before)
