"""A step on a model in shards. Every pass is a collective, so a process with less work makes up for it with filler."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from truestep.errors import InputError
from truestep.models.devices import is_sharded, local
from truestep.objectives.base import MicroBatch
from truestep.parallel.base import Backward, Forward, Parallel, Turn
from truestep.parallel.copying import copy_from_main, stored_buffers
from truestep.parallel.shards import Shards, shards_of
from truestep.processes.base import ALONE, Processes


class Sharded(Parallel):
    """Gradients are reduced to shards after each pass, so no process ever holds them whole."""

    def __init__(self, processes: Processes, shards: Shards, outside: Sequence[Tensor] = ()) -> None:
        """`outside` are trained weights that the model does not hold."""
        super().__init__(processes)
        self._shards = shards
        self._weights = shards.weights | {f"#{number}": weight for number, weight in enumerate(outside)}
        copy_from_main(outside, shards.device)

    def turns(self, batches: list[MicroBatch]) -> list[Turn]:
        """Filler is a real micro-batch of this step, so it is finite whenever the step is."""
        self._shards.used.clear()
        own: dict[Hashable, list[MicroBatch]] = {}
        for batch in batches:
            own.setdefault(_kind(batch), []).append(batch)
        counts = self.processes.gather("the plan of a step", {kind: len(alike) for kind, alike in own.items()})
        lenders = {kind: rank for rank, theirs in enumerate(counts) for kind in theirs}
        wanted = [kind for kind in lenders if not all(kind in theirs for theirs in counts)]
        lent = {kind: own[kind][0] for kind in wanted if lenders[kind] == self.processes.rank}
        borrowed = self.processes.gather("the filler of a step", lent) if wanted else []

        turns = []
        for kind, lender in lenders.items():
            real = own.get(kind, [])
            filler = Turn(min(real, key=lambda it: it.tokens) if real else borrowed[lender][kind], is_filler=True)
            turns += [*map(Turn, real), *[filler] * (max(theirs.get(kind, 0) for theirs in counts) - len(real))]
        return turns

    def differentiate(self, forward: Forward, backward: Backward, *, is_last: bool) -> None:
        def loss() -> Tensor | None:
            return None if (own := forward()) is None else own * self.processes.size  # FSDP averages over them

        try:
            if (scaled := self._shards.run(loss)) is not None:
                with self._shards.in_backward():
                    backward(scaled)
        finally:
            self._shards.rest()

    def finish(self, backward: Backward) -> None:
        whole = {name: weight for name, weight in self._weights.items() if not is_sharded(weight)}
        used_here = self._shards.used | {name for name, weight in whole.items() if weight.grad is not None}
        flags = torch.tensor([name in used_here for name in self._weights], device=self._shards.device).int()
        distributed.all_reduce(flags)
        for (name, weight), is_used in zip(self._weights.items(), flags.tolist(), strict=True):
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
        self._shards.rest()  # a callback may have gathered weights that are now stale
        copy_from_main(stored_buffers(self._shards.root), self._shards.device)


def for_trials(model: nn.Module) -> Parallel:
    """For passes that every process makes on the same data, as if it were alone."""
    shards = shards_of(model)
    return Sharded(ALONE, shards) if shards else Parallel()


def point_at_shards(optimizer: Optimizer, model: nn.Module) -> None:
    """A user's optimizer was built on the whole weights."""
    if (shards := shards_of(model)) is None:
        return
    for group in optimizer.param_groups:
        weights = [shards.replacements.get(weight, weight) for weight in group["params"]]
        if any(old is not new and old in optimizer.state for old, new in zip(group["params"], weights, strict=True)):
            raise InputError("optimizers: an optimizer that has taken steps cannot follow its weights into shards.")
        group["params"] = weights
        if len(set(map(is_sharded, weights))) > 1:  # kernels for many tensors take only one kind
            group |= {name: False for name in ("foreach", "fused") if name in group}


def _kind(batch: MicroBatch) -> Hashable:
    """Micro-batches of one kind run the same layers, and have the same loss terms."""
    return batch.route, frozenset(unit for unit, count in batch.counts.items() if count)
