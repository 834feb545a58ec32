"""An objective's loss and metrics over a dataset, without gradients."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from truestep.engine.feed import Work
from truestep.engine.tally import Tally
from truestep.errors import NonFiniteError, first_few
from truestep.models.modes import in_mode
from truestep.objectives.base import MicroBatch, Objective, Sums
from truestep.parallel.shards import shards_of
from truestep.processes.base import ALONE, Processes


class Search(NamedTuple):
    """Origins of examples."""

    tried: list[str]
    non_finite: list[str]


def evaluate(
    model: nn.Module,
    objective: Objective,
    parts: Iterable[Work],
    processes: Processes,
    on_batch: Callable[[], None],
    on_part: Callable[[Work, list[Any]], None],
) -> Tally:
    """`on_part` is given the predictions of this process's micro-batches. The tally is of all processes."""
    tally = Tally(sums_per="examples")  # so that the loss does not grow with the dataset
    predictions: list[Any] = []

    def keep(sums: Sums) -> None:
        processes.check()
        predictions.append(sums.predictions)
        on_batch()

    for work in parts:
        if not _stays_finite(tally, model, objective, objective.prepare(work.batches, processes), keep):
            subject = f"The eval loss on process {processes.rank}" if processes.size > 1 else "The eval loss"
            raise non_finite_error(subject, [search(model, objective, work.examples())])
        on_part(work, predictions)
        predictions = []
    return Tally.total(processes.gather("the end of an evaluation", tally))


def predictions_for(model: nn.Module, objective: Objective, examples: Sequence[Any]) -> Any:
    """Of one batch, outside any evaluation."""
    seen: list[Sums] = []
    _stays_finite(Tally(), model, objective, objective.split(examples, len(examples)), seen.append)
    return seen[0].predictions


def search(model: nn.Module, objective: Objective, examples: Sequence[Any]) -> Search:
    """Tries each example alone, since in a micro-batch one NaN spreads to its neighbours."""
    culprits = [
        example.origin
        for example in examples
        if not _stays_finite(
            Tally(), model, objective, objective.prepare(objective.split([example], 1), ALONE), lambda _: None
        )
    ]
    return Search([example.origin for example in examples], culprits)


def non_finite_error(subject: str, searches: Sequence[Search]) -> NonFiniteError:
    culprits = [origin for it in searches for origin in it.non_finite]
    lead = "It comes from" if culprits else "No single row's loss is to blame among"
    return NonFiniteError(
        f"{subject} is not finite, so nothing was updated with it. {lead}: "
        f"{first_few(culprits or [origin for it in searches for origin in it.tried])}. "
        "Common causes are too high a learning_rate, fp16, and weights that are damaged already."
    )


def _stays_finite(
    tally: Tally, model: nn.Module, objective: Objective, batches: list[MicroBatch], on_batch: Callable[[Sums], None]
) -> bool:
    if batches and (shards := shards_of(model)):  # a user's loss may call the model's parts
        shards.open()
    with torch.no_grad(), in_mode(model, training=False):
        for batch in batches:
            tally.count(batch)
            with objective.forward(batch) as sums:
                tally.add(sums)
            on_batch(sums)
    return math.isfinite(tally.loss or 0)
