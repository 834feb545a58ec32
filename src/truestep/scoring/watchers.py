"""Hooks that changed nothing when they were tried. That proves nothing of later calls, so each one is checked."""

import logging
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from truestep.scoring.hooks import Hook, calling_through, tensors_in

log = logging.getLogger(__name__)


@dataclass
class Watchers:
    hooks: Collection[Hook] = ()
    is_sharded: bool = False
    caught: set[Hook] = field(default_factory=set)
    """Those that have changed something since."""
    caught_in_lockstep: set[Hook] = field(default_factory=set)
    """Those that did so in a training pass under FSDP2, which a rank cannot take again."""
    need_another_trial: bool = False

    @property
    def need_plain_passes(self) -> bool:
        return bool(self.caught) and not (self.is_sharded and torch.is_grad_enabled())

    def checked(self) -> AbstractContextManager[None]:
        return calling_through(self.hooks, self._call)

    def _call(self, hook: Hook, *given: Any) -> Any:
        activations = [(it, set(it._backward_hooks or ())) for it in tensors_in(given) if it.grad_fn]
        result, acts = hook.call(*given)
        if acts:
            self._catch(hook, in_backward=hook.is_backward)
        for tensor, before in activations:  # on which it may have put hooks of their own
            for key in set(added := tensor._backward_hooks or {}) - before:
                added[key] = partial(self._call_on_gradient, hook, added[key])
        return result

    def _call_on_gradient(self, hook: Hook, function: Callable[..., Any], gradient: Any) -> Any:
        result, acts = replace(hook, kind="_backward_hooks", function=lambda _, it: function(it)).call(None, gradient)
        if acts:
            self._catch(hook, in_backward=True)
        return result

    def _catch(self, hook: Hook, *, in_backward: bool) -> None:
        is_in_lockstep = self.is_sharded and (in_backward or torch.is_grad_enabled())
        if hook in (self.caught_in_lockstep if is_in_lockstep else self.caught):
            return
        self.caught.add(hook)
        if is_in_lockstep:
            self.caught_in_lockstep.add(hook)
            self.need_another_trial = True
            result = "Under fsdp a step keeps its layout, so it may differ from the plain computation"
        else:
            result = f"From {'the next' if in_backward else 'this'} micro-batch on, each sequence runs alone"
        log.warning(f"{result}: {hook} has begun to change {'gradients' if in_backward else 'tensors'}.")
