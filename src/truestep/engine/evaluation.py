"""An objective's loss and metrics over a dataset, without gradients."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from truestep.distributed.base import ALONE, Processes
from truestep.engine.loader import Work
from truestep.engine.memory import Memory
from truestep.engine.totals import Totals
from truestep.errors import NonFiniteError, first_few
from truestep.models.casts import keeping_casts
from truestep.models.modes import in_mode
from truestep.models.out_of_memory import fatal, unless_out_of_memory
from truestep.objective import MicroBatch, Objective, Sums
from truestep.parallel.placing import between_steps, needs_all_ranks, open_for_inference
from truestep.versions import is_checkpointing

log = logging.getLogger(__name__)


class Search(NamedTuple):
    """The origins of the examples that were tried alone, and of those whose loss is not finite."""

    tried: list[str]
    non_finite: list[str]


def evaluate(
    model: nn.Module,
    objective: Objective,
    parts: Iterable[Work],
    processes: Processes,
    on_batch: Callable[[], None],
    on_part: Callable[[Work, list[Any]], None],
) -> Totals:
    """Total the objective over all ranks. `on_part` gets this rank's micro-batches as run, and their predictions."""
    totals = Totals(sums_per="examples")  # so that the loss does not grow with the dataset
    memory = Memory(objective.splitter, start_checkpointing=lambda: False)
    batches: list[MicroBatch] = []
    predictions: list[Any] = []

    def keep(batch: MicroBatch, sums: Sums) -> None:
        processes.check()
        batches.append(batch)
        predictions.append(sums.predictions)
        on_batch()

    for work in parts:
        if not _stays_finite(totals, model, objective, objective.prepare(work.batches, processes), keep, memory):
            subject = f"The eval loss on rank {processes.rank}" if processes.size > 1 else "The eval loss"
            raise non_finite_error(subject, [search(model, objective, work.examples())])
        on_part(replace(work, batches=batches), predictions)
        batches, predictions = [], []
    return Totals.merged(processes.gather("the end of an evaluation", totals))


def predictions_for(model: nn.Module, objective: Objective, examples: Sequence[Any]) -> Any:
    """Predict one batch, outside any evaluation."""
    seen: list[Sums] = []
    batches = objective.splitter(examples, len(examples))
    with between_steps(model):
        _stays_finite(Totals(), model, objective, batches, lambda _, it: seen.append(it))
    return seen[0].predictions


def search(model: nn.Module, objective: Objective, examples: Sequence[Any]) -> Search:
    """Try each example alone, since in a micro-batch one NaN spreads to its neighbours."""
    alone = ((it.origin, objective.prepare(objective.splitter([it], 1), ALONE)) for it in examples)
    culprits = [origin for origin, batches in alone if not _stays_finite(Totals(), model, objective, batches)]
    return Search([example.origin for example in examples], culprits)


def non_finite_error(subject: str, searches: Sequence[Search]) -> NonFiniteError:
    culprits = [origin for it in searches for origin in it.non_finite]
    origins = list(dict.fromkeys(culprits or [origin for it in searches for origin in it.tried]))
    lead = "It comes from" if culprits else "No single row's loss is to blame among"
    return NonFiniteError(
        f"{subject} is not finite, so nothing was updated with it. {lead}: "
        f"{first_few(origins)}. "
        "Common causes are too high a learning_rate, fp16, damaged weights, and a mistake in a loss of your own."
    )


def _stays_finite(
    totals: Totals,
    model: nn.Module,
    objective: Objective,
    batches: list[MicroBatch],
    on_batch: Callable[[MicroBatch, Sums], None] = lambda *_: None,
    memory: Memory | None = None,
) -> bool:
    """Add the batches to `totals`, and say whether the loss is finite. With `memory`, one too large is halved."""
    if batches:  # a user's loss may call the model's parts
        open_for_inference(model)
    may_retry = not needs_all_ranks(model)
    waiting = memory.fitted(batches) if memory else list(batches)
    with torch.no_grad(), in_mode(model, training=False), keeping_casts(unless=is_checkpointing(model)):
        while waiting:
            batch = waiting[0]
            if (sums := unless_out_of_memory(partial(_sums_of, objective, batch))) is not None:
                totals.count(waiting.pop(0))
                totals.add(sums)
                on_batch(batch, sums)
            elif memory and may_retry and memory.splitter.halves(batch):
                memory.limit = (batch.size + 1) // 2
                size = f"{memory.limit:,} {memory.splitter.size_unit}"
                log.warning(f"Evaluation ran out of memory. It goes on with micro-batches of at most {size}.")
                waiting = memory.fitted(waiting)
            else:
                reason = "that micro-batch cannot be halved" if may_retry else "a pass under FSDP2 is not taken again"
                raise fatal("Evaluation", batch.origins, reason)
    return math.isfinite(totals.loss or 0)


def _sums_of(objective: Objective, batch: MicroBatch) -> Sums:
    with nullcontext(batch.known) if batch.known else objective.forward(batch) as sums:
        return sums
