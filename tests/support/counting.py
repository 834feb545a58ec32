"""Counting a computation's operations, traffic and memory, which needs no GPU and no clock."""

from dataclasses import dataclass

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_TOUCH_SOME_ENTRIES = ("aten::index", "aten::index_put_", "aten::index_select", "aten::embedding")


@dataclass
class Operation:
    name: str
    inputs: list
    outputs: list

    @property
    def traffic(self):
        """Bytes read and written, if each input is read once and each output written once."""
        if self.name in _TOUCH_SOME_ENTRIES:  # of their first input, as many as they pick or put
            moved = self.inputs[-1] if self.name.endswith("_") else self.outputs[0]
            return 2 * moved.nbytes + sum(it.nbytes for it in self.inputs[1:] if not it.is_floating_point())
        return sum(it.nbytes for it in self.inputs + self.outputs)


class Operations(TorchDispatchMode):
    """Records every operation that is no view, and so is a kernel launch on a GPU. It keeps their tensors alive."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **(kwargs or {}))
        if not operator.is_view and operator is not torch.ops.aten._unsafe_view.default:
            inputs, outputs = ([it for it in tree_leaves(part) if torch.is_tensor(it)] for part in (args, output))
            self.seen.append(Operation(operator._schema.name, inputs, outputs))
        return output

    def named(self, *names):
        return [it for it in self.seen if it.name in names]


def peak_bytes(work):
    """The most that torch's CPU allocator holds at once for the work."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]))
