"""An objective's loss and metrics over a dataset, without gradients."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from truestep.engine.tally import Tally
from truestep.errors import NonFiniteError, first_few
from truestep.models.modes import in_mode
from truestep.objectives.base import Objective

# Several batches are planned together, so that more prefixes are shared; memory follows the batch size all the same.
_BATCHES_PLANNED_TOGETHER = 8


def evaluate(
    model: nn.Module, objective: Objective, examples: Sequence[Any], batch_size: int, on_progress: Callable[[int], None]
) -> Tally:
    tally = Tally()
    stride = batch_size * _BATCHES_PLANNED_TOGETHER
    for start in range(0, len(examples), stride):
        part = examples[start : start + stride]
        _add(tally, model, objective, part, batch_size)
        if not math.isfinite(tally.loss):
            raise non_finite_error("The eval loss", model, objective, part)
        on_progress(len(part))
    return tally


def non_finite_error(subject: str, model: nn.Module, objective: Objective, examples: Sequence[Any]) -> NonFiniteError:
    """Tries each example alone, since in a micro-batch one NaN spreads to its neighbours."""
    culprits = [
        example for example in examples if not math.isfinite(_add(Tally(), model, objective, [example], 1).loss)
    ]
    lead = "It comes from" if culprits else "No single row's loss is to blame among"
    return NonFiniteError(
        f"{subject} is not finite, so nothing was updated with it. {lead}: "
        f"{first_few([example.origin for example in culprits or examples])}. "
        "Common causes are too high a learning_rate, fp16, and weights that are damaged already."
    )


def _add(tally: Tally, model: nn.Module, objective: Objective, examples: Sequence[Any], batch_size: int) -> Tally:
    batches, results = objective.split(examples, batch_size), []
    with torch.no_grad(), in_mode(model, training=False):
        for batch in batches:
            with objective.forward(batch) as sums:
                results.append(sums)
    tally.add(batches, results)
    return tally
