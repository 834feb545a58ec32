"""An objective's loss and metrics over a dataset, without gradients."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from truestep.engine.feed import Work
from truestep.engine.tally import Tally
from truestep.errors import NonFiniteError, first_few
from truestep.models.modes import in_mode
from truestep.objectives.base import MicroBatch, Objective, Sums


def evaluate(model: nn.Module, objective: Objective, parts: Iterable[Work], on_batch: Callable[[Sums], None]) -> Tally:
    tally = Tally(sums_per="examples")  # so that the loss does not grow with the dataset
    for work in parts:
        if not _stays_finite(tally, model, objective, work.batches, on_batch):
            raise non_finite_error("The eval loss", model, objective, work.examples())
    return tally


def non_finite_error(subject: str, model: nn.Module, objective: Objective, examples: Sequence[Any]) -> NonFiniteError:
    """Tries each example alone, since in a micro-batch one NaN spreads to its neighbours."""
    culprits = [
        example
        for example in examples
        if not _stays_finite(Tally(), model, objective, objective.split([example], 1), lambda _: None)
    ]
    lead = "It comes from" if culprits else "No single row's loss is to blame among"
    return NonFiniteError(
        f"{subject} is not finite, so nothing was updated with it. {lead}: "
        f"{first_few([example.origin for example in culprits or examples])}. "
        "Common causes are too high a learning_rate, fp16, and weights that are damaged already."
    )


def _stays_finite(
    tally: Tally, model: nn.Module, objective: Objective, batches: list[MicroBatch], on_batch: Callable[[Sums], None]
) -> bool:
    with torch.no_grad(), in_mode(model, training=False):
        for batch in batches:
            tally.count(batch)
            with objective.forward(batch) as sums:
                tally.add(sums)
            on_batch(sums)
    return math.isfinite(tally.loss or 0)
