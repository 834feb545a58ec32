"""A step on a sharded model. Every pass is a collective, so a rank with less work makes up for it with filler."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, distributed, nn

from truestep.distributed.base import Processes
from truestep.models.parts import stored_buffers
from truestep.objective import MicroBatch, Splitter
from truestep.parallel.base import Backward, Forward, Parallel, Turn
from truestep.parallel.routes import Routes
from truestep.parallel.shards import Shards
from truestep.parallel.tensors import broadcast_from_main, is_sharded, local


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

    def turns(self, batches: list[MicroBatch], split: Splitter, *, pauses: bool) -> list[Turn]:
        turns, self._pauses = in_lockstep(batches, split, self.processes, pauses=pauses)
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


class _Load(NamedTuple):
    """What one rank has of one kind of micro-batch."""

    batches: int
    last_cost: int
    filler_cost: int


def in_lockstep(
    batches: list[MicroBatch], split: Splitter, processes: Processes, *, pauses: bool
) -> tuple[list[Turn], bool]:
    """Plan as many turns of each kind on every rank. Also return whether any rank `pauses` between them.

    The largest micro-batches go together, which makes the sum of the turns' longest passes least. A rank with too
    few adds filler. It borrows the smallest filler of any rank if it has none, or if its own would hold a turn up.
    """
    own: dict[Hashable, list[MicroBatch]] = {}
    for batch in batches:
        own.setdefault(kind_of(batch), []).append(batch)
    if processes.size > 1 and split.is_separable:
        own = {kind: sorted(alike, key=_cost, reverse=True) for kind, alike in own.items()}
    fillers = {kind: split.filler(min(alike, key=_cost)) for kind, alike in own.items()}
    loads = {kind: _Load(len(alike), _cost(alike[-1]), _cost(fillers[kind])) for kind, alike in own.items()}
    plans, all_pauses = zip(*processes.gather("the plan of a step", (loads, pauses)), strict=True)

    counts, lenders = {}, {}
    for kind in dict.fromkeys(kind for plan in plans for kind in plan):
        having = {rank: plan[kind] for rank, plan in enumerate(plans) if kind in plan}
        counts[kind] = max(it.batches for it in having.values())
        last_turn = max(it.last_cost for it in having.values() if it.batches == counts[kind])
        least, lender = min((it.filler_cost, rank) for rank, it in having.items())
        is_slow = any(it.batches < counts[kind] and it.filler_cost > max(last_turn, least) for it in having.values())
        if is_slow or len(having) < len(plans):
            lenders[kind] = lender
    if lenders:
        lent = {kind: fillers[kind] for kind, rank in lenders.items() if rank == processes.rank}
        for theirs in processes.gather("the filler of a step", lent):
            fillers |= theirs

    turns = []
    for kind, count in counts.items():
        real = own.get(kind, [])
        turns += [*map(Turn, real), *[Turn(fillers[kind], is_filler=True)] * (count - len(real))]
    return turns, any(all_pauses)


def kind_of(batch: MicroBatch) -> Hashable:
    """Return what micro-batches have in common if they run the same layers and have the same loss terms."""
    return batch.route, frozenset(unit for unit, count in batch.counts.items() if count)


def _cost(batch: MicroBatch) -> int:
    return batch.tokens or batch.size
