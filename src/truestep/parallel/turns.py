"""Orders a step's micro-batches under FSDP2, where each is a collective and lasts as long as its slowest rank."""

from collections.abc import Hashable
from typing import NamedTuple

from truestep.distributed.base import Processes
from truestep.objective import MicroBatch, Objective
from truestep.parallel.base import Turn


class _Load(NamedTuple):
    """What one rank has of one kind of micro-batch."""

    batches: int
    last_cost: int
    filler_cost: int


def in_lockstep(
    batches: list[MicroBatch], objective: Objective, processes: Processes, *, pauses: bool
) -> tuple[list[Turn], bool]:
    """Plan as many turns of each kind on every rank. Also return whether any rank `pauses` between them.

    The largest micro-batches go together, which makes the sum of the turns' longest passes least. A rank with too
    few adds filler. It borrows the smallest filler of any rank if it has none, or if its own would hold a turn up.
    """
    own: dict[Hashable, list[MicroBatch]] = {}
    for batch in batches:
        own.setdefault(kind_of(batch), []).append(batch)
    if processes.size > 1 and objective.split.is_separable:
        own = {kind: sorted(alike, key=_cost, reverse=True) for kind, alike in own.items()}
    fillers = {kind: objective.filler(min(alike, key=_cost)) for kind, alike in own.items()}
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
        fillers |= {
            kind: it for theirs in processes.gather("the filler of a step", lent) for kind, it in theirs.items()
        }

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
