"""A step on a model in shards. Every pass is a collective, so a process with less work makes up for it with filler."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, distributed, nn

from truestep.distributed.base import Processes
from truestep.objective import MicroBatch, Objective
from truestep.parallel.base import Backward, Forward, Parallel, Turn
from truestep.parallel.copying import copy_from_main, stored_buffers
from truestep.parallel.routes import Routes
from truestep.parallel.shards import Shards
from truestep.parallel.tensors import is_sharded, local
from truestep.parallel.turns import in_lockstep, kind_of


class Sharded(Parallel):
    """Gradients are reduced to shards after each pass, so no process ever holds them whole."""

    def __init__(self, processes: Processes, shards: Shards, outside: Sequence[Tensor] = ()) -> None:
        """`outside` are trained weights that the model does not hold."""
        super().__init__(processes)
        self._shards = shards
        self._weights = shards.weights | {f"#{number}": weight for number, weight in enumerate(outside)}
        self._routes = Routes()
        self._coming: Iterator[Turn] = iter(())
        self._pauses = False
        self._used: set[str] = set()
        copy_from_main(outside, shards.device)

    def turns(self, batches: list[MicroBatch], objective: Objective, *, pauses: bool) -> list[Turn]:
        turns, self._pauses = in_lockstep(batches, objective, self.processes, pauses=pauses)
        self._coming, self._used = iter(turns), set()
        return turns

    def differentiate(self, forward: Forward, backward: Backward, *, is_last: bool) -> None:
        def loss() -> Tensor | None:
            return None if (own := forward()) is None else own * self.processes.size  # FSDP averages over them

        shards, turn = self._shards, next(self._coming)
        is_a_trial = self.processes is not shards.processes  # its errors are caught, so it must leave none waiting
        expected = None if is_a_trial else self._routes.expected(kind_of(turn.batch))
        try:
            if expected is None or self._pauses:  # another rank may be in a callback, and need this one's shards
                shards.processes.gather("a training pass")
            scaled, route = shards.run(loss, expected)
            self._routes.add(kind_of(turn.batch), route)
            if scaled is not None:
                with shards.in_backward():
                    backward(scaled)
            if not turn.is_filler:
                self._used |= shards.used
        finally:
            shards.reshard()

    def finish(self, backward: Backward) -> None:
        whole = {name: weight for name, weight in self._weights.items() if not is_sharded(weight)}
        used = self._used | {name for name, weight in whole.items() if weight.grad is not None}
        # Between the hosts, so that nothing waits for the device.
        flags = np.packbits([name in used for name in self._weights]).tobytes()
        theirs = self._shards.processes.gather("the end of a step's passes", flags)
        anywhere = np.unpackbits(np.bitwise_or.reduce([np.frombuffer(it, np.uint8) for it in theirs]))
        for (name, weight), is_used in zip(self._weights.items(), anywhere, strict=False):
            if not is_used:
                weight.grad = None  # not FSDP's zeros, with which the optimizer would still move it
            elif name in whole:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                distributed.all_reduce(weight.grad.div_(self._shards.processes.size))

    @property
    def can_give_up(self) -> bool:
        return False

    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        counted_here = [local(it) for it in gradients if is_sharded(it) or self._shards.processes.is_main]
        square = nn.utils.get_total_norm(counted_here).to(self._shards.device, torch.float32).square()
        distributed.all_reduce(square)
        return square.sqrt()

    def after_update(self) -> None:
        self._shards.reshard()  # a callback may have gathered weights that are now stale
        copy_from_main(stored_buffers(self._shards.root), self._shards.device)
