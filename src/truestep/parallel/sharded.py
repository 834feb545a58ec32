"""A step on a sharded model. Every pass is a collective, so a rank with less work makes up for it with filler."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, distributed, nn

from truestep.distributed.base import Processes
from truestep.models.parts import stored_buffers
from truestep.objective import MicroBatch, Objective
from truestep.parallel.base import Backward, Forward, Parallel, Turn
from truestep.parallel.copying import broadcast_from_main
from truestep.parallel.routes import Routes
from truestep.parallel.shards import Shards
from truestep.parallel.tensors import is_sharded, local
from truestep.parallel.turns import in_lockstep, kind_of


class Sharded(Parallel):
    """Reduces gradients to shards after each pass, so that no rank ever holds them whole."""

    def __init__(self, processes: Processes, shards: Shards, outside: Sequence[Tensor] = ()) -> None:
        """Start from rank 0's weights. `outside` are trained weights that the model does not hold."""
        super().__init__(processes, can_give_up=False)
        self._shards = shards
        self._weights = shards.weights | {f"#{number}": weight for number, weight in enumerate(outside)}
        self._routes = Routes()
        self._coming: Iterator[Turn] = iter(())
        self._pauses = False
        self._used: set[str] = set()
        broadcast_from_main(outside, shards.device)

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
                shards.is_in_backward = True
                backward(scaled)
            if not turn.is_filler:
                self._used |= shards.used
        finally:
            shards.is_in_backward = False
            shards.reshard()

    def finish(self, backward: Backward) -> None:
        whole = {name: weight for name, weight in self._weights.items() if not is_sharded(weight)}
        used = self._used | {name for name, weight in whole.items() if weight.grad is not None}
        # Between the hosts, so that nothing waits for the device.
        bits = {name: 1 << number for number, name in enumerate(self._weights)}
        masks = self._shards.processes.gather("the end of a step's passes", sum(bits[name] for name in used))
        for name, weight in self._weights.items():
            if not any(mask & bits[name] for mask in masks):
                weight.grad = None  # not FSDP's zeros, with which the optimizer would still move it
            elif name in whole:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                distributed.all_reduce(weight.grad.div_(self._shards.processes.size))

    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        counted_here = [local(it) for it in gradients if is_sharded(it) or self._shards.processes.is_main]
        square = nn.utils.get_total_norm(counted_here).to(self._shards.device, torch.float32).square()
        distributed.all_reduce(square)
        return square.sqrt()

    def after_update(self) -> None:
        self._shards.reshard()  # a callback may have gathered weights that are now stale
        broadcast_from_main(stored_buffers(self._shards.root).values(), self._shards.device)
