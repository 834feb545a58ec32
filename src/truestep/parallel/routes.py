"""Checks that all ranks train through the same layers, without a host collective once their route is known.

The ranks compare each layer of a first pass before they gather it. In later passes a rank only compares its own layers
with that route. One that leaves the route lends its shards for the rest of it, and so comes to the all-reduce of one
flag with which every such forward pass ends, on the device. Only a rank that has left the route reads the result: if
all have, they go back to comparing each layer, and otherwise it raises.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import distributed

from truestep.distributed.base import Processes
from truestep.errors import TruestepError
from truestep.parallel.units import Unit


class Stop(NamedTuple):
    """A block that a forward pass runs, or its end."""

    topic: str
    block: Unit | None = None
    dtype: torch.dtype | None = None


Route = list[Stop]


class Routes:
    """The route that each kind of micro-batch took last. It is the same on all ranks."""

    def __init__(self) -> None:
        self._last: dict[Hashable, Route | None] = {}
        self._expected: dict[Hashable, Route | None] = {}

    def expected(self, kind: Hashable) -> Route | None:
        return self._expected.get(kind)

    def add(self, kind: Hashable, route: Route | None) -> None:
        """Record a route. Leaving one costs gathers, so one that has changed is expected only once it is repeated."""
        self._expected[kind] = route if self._last.get(kind, route) == route else None
        self._last[kind] = route


class TrainingPass:
    """One forward pass with gradients, which all ranks make."""

    def __init__(self, processes: Processes, device: torch.device, expected: Route | None) -> None:
        self._processes, self._device, self._expected = processes, device, expected
        self._route: Route = []
        self._is_comparing = self._was_interrupted = False

    def come_to(self, stop: Stop) -> None:
        self._follow(stop)
        if self._expected is None:
            self._compare(stop.topic)

    def end(self, *, has_loss: bool) -> Route | None:
        """End the pass and return its route, or None if that cannot be followed without host collectives."""
        self._follow(stop := Stop(f"the end of a training pass {'with' if has_loss else 'without'} a loss"))
        if self._expected is not None:
            self._count_leavers(has_left=False)
            return self._route
        return None if any(self._compare(stop.topic)) else self._route

    def interrupt(self) -> None:
        """Leave the route before a host collective, such as the request for a layer that runs without gradients."""
        if not self._is_comparing:
            self._was_interrupted = True
            self._leave("a pass without gradients or a call to the trainer, inside the loss")

    def _follow(self, stop: Stop) -> None:
        if self._expected is not None and self._expected[len(self._route)] != stop:
            self._leave(stop.topic)
        self._route.append(stop)

    def _leave(self, topic: str) -> None:
        if self._expected is None:
            return
        remaining, self._expected = self._expected[len(self._route) :], None
        for stop in remaining:
            if stop.block:
                stop.block.lend(stop.dtype)
        if self._count_leavers(has_left=True).item() < self._processes.size:
            raise TruestepError(
                f"The processes are out of step: rank {self._processes.rank} has come to {topic}, but another to "
                f"{remaining[0].topic}, as in earlier passes. Under fsdp all must train through the same layers."
            )
        self._compare(f"a change of route after {len(self._route)} layers")

    def _count_leavers(self, *, has_left: bool) -> torch.Tensor:
        count = torch.full((1,), int(has_left), dtype=torch.int32, device=self._device)
        distributed.all_reduce(count)
        return count

    def _compare(self, topic: str) -> list[bool]:
        """Raise unless all ranks have come to `topic`. Return for each whether its pass was interrupted."""
        self._is_comparing = True
        try:
            return self._processes.gather(topic, self._was_interrupted)
        finally:
            self._is_comparing = False
