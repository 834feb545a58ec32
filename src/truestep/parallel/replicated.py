"""The whole model on every rank, under PyTorch's `DistributedDataParallel`."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from truestep.distributed.base import Processes
from truestep.models.parts import stored_buffers
from truestep.objective import MicroBatch, Splitter
from truestep.parallel.base import Backward, Forward, Parallel, Root, Turn
from truestep.parallel.tensors import broadcast_from_main
from truestep.versions import DDP_WITHOUT_BUFFER_SYNC


class Replicated(Parallel):
    """Lets ranks make any number of passes, and syncs their gradients in one backward pass each."""

    def __init__(self, processes: Processes, model: nn.Module, outside: Sequence[Tensor], device: torch.device) -> None:
        """Start from rank 0's weights. `outside` are trained weights that the model does not hold."""
        super().__init__(processes)
        embeddings = (it for it in model.modules() if isinstance(it, nn.Embedding | nn.EmbeddingBag))
        self._sparse = [it.weight for it in embeddings if it.sparse]
        self._device = device
        self._overlaps: bool | None = False if self._sparse else None
        """Whether the last real pass can sync as it runs. Unknown until a pass has been seen."""
        self._root = Root(model)
        self._root.outside = nn.ParameterList(outside)
        self._root.anchor = self._anchor = nn.Parameter(torch.zeros(1, device=device))
        self._trained: list[bool] = []
        self._sizes: list[int] = []
        self._largest_so_far: int | None = None
        """Of the passes that have fitted in memory beside the optimizer's state, which the first update makes."""
        broadcast_from_main([*self._root.parameters(), *stored_buffers(model).values()], device)

    def turns(self, batches: list[MicroBatch], split: Splitter, *, pauses: bool) -> list[Turn]:
        # DDP syncs only the weights that were trained when it was built, and a callback may unfreeze others.
        if (trained := [weight.requires_grad for weight in self._root.parameters()]) != self._trained:
            self._trained = trained
            options: dict[str, Any] = {"find_unused_parameters": True, "gradient_as_bucket_view": True}
            self._ddp = DistributedDataParallel(self._root, init_sync=False, **options, **DDP_WITHOUT_BUFFER_SYNC)
        self.can_give_up = True  # until a pass has synced
        self._sizes = [batch.tokens or batch.size for batch in batches]
        return super().turns(batches, split, pauses=pauses)

    def differentiate(self, forward: Forward, backward: Backward, *, is_last: bool) -> None:
        # A backward pass that syncs cannot be taken again, so it does so only at a size that is known to fit.
        *earlier, last = self._sizes
        is_proven = last <= max([self._largest_so_far or 0, *earlier])
        self._pass(forward, backward, syncs=is_last and is_proven and bool(self._overlaps))

    def finish(self, backward: Backward) -> None:
        for weight in self._sparse:  # DDP cannot do without these
            if weight.requires_grad and weight.grad is None:
                weight.grad = torch.zeros_like(weight).to_sparse(1)
        if self.can_give_up:
            self._pass(lambda: None, backward, syncs=True)

    def leave_room_to_give_up(self) -> None:
        self._overlaps = False

    def after_update(self) -> None:
        self._largest_so_far = 0 if self._largest_so_far is None else max([self._largest_so_far, *self._sizes])
        broadcast_from_main(stored_buffers(self._root).values(), self._device)

    def _pass(self, forward: Forward, backward: Backward, *, syncs: bool) -> None:
        def loss() -> Tensor:
            if (own := forward()) is None:  # DDP syncs only in a backward pass that reaches some weight
                return self._anchor.sum() * 0
            if self._overlaps is None:
                self._overlaps = not _is_reentrant(own)
            return own * self.processes.size  # DDP averages over them

        with nullcontext() if syncs else self._ddp.no_sync():
            scaled = self._ddp(loss)
            self.can_give_up = not syncs
            backward(scaled)


def _is_reentrant(loss: Tensor) -> bool:
    """Tell whether backward passes run inside the backward pass. DDP would take their weights for unused."""
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return any("Checkpoint" in node.name() for node in seen)
