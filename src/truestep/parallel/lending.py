"""Gathers layers for passes without gradients, which the ranks need not make together.

A rank asks for the layer that it needs, and the others lend their shards, whether they are at another layer or done.
So generation, evaluation and scoring need no equal shapes or lengths. Where all who ask want the same block, that one
host collective also covers the blocks after it: every rank gathers them in order, whether or not it runs them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from truestep.distributed.base import Processes
from truestep.parallel.units import Unit


class _Request(NamedTuple):
    unit: str
    dtype: torch.dtype | None
    with_following: bool


class Lender:
    def __init__(self, processes: Processes, root: Unit, blocks: Sequence[Unit], on_exchange: Callable[[], None]):
        """Register with the ranks. `on_exchange` is called before each host collective."""
        self._processes, self._root, self._on_exchange = processes, root, on_exchange
        self._units = {unit.name: unit for unit in (root, *blocks)}
        self._owed: Unit | None = None
        """The next of the blocks that all ranks have agreed to gather."""
        self._owed_dtype: torch.dtype | None = None
        self._is_served = False
        self._number = processes.register(self)

    def gather(self, unit: Unit, dtype: torch.dtype | None = None, *, with_following: bool = False) -> None:
        """Gather a unit. A caller that allows `with_following` must call `settle` however its pass ends."""
        if unit is self._owed and dtype == self._owed_dtype:
            self._owed = unit.next
            unit.gather(dtype)
            return
        self._is_served = False
        while not self._is_served:
            self._processes.ask(self._number, _Request(unit.name, dtype, with_following))

    def settle(self) -> None:
        """Lend the blocks that were agreed on, and that this rank did not run."""
        block, self._owed = self._owed, None
        while block:
            block.lend(self._owed_dtype)
            block = block.next

    def before_exchange(self) -> None:
        self.settle()
        self._on_exchange()

    def run(self, requests: list[_Request], own: _Request | None, *, is_alone: bool) -> None:
        # A unit is in one dtype at a time, so a rank that wants another asks again.
        for name, dtype in {it.unit: it.dtype for it in requests}.items():
            unit = self._units[name]
            unit.gather(dtype)
            if own and (own.unit, own.dtype) == (name, dtype):
                self._is_served = True
            elif unit is not self._root:
                unit.release()
        if is_alone and len(requests) == 1 and requests[0].with_following:
            self._owed, self._owed_dtype = unit.next, dtype
            if not own:
                self.settle()
