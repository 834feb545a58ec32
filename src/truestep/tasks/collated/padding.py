"""Deciding whether a micro-batch of uneven rows may be cut by length, to save its padding."""

import logging
from dataclasses import replace
from typing import Any

from truestep.data.sets import ExampleSet
from truestep.engine.comparison import Way, compare
from truestep.models.parts import Signature
from truestep.models.precision import Precision, split_tolerance
from truestep.randomness import seeded
from truestep.scoring.fusing import fused_matrix_layers
from truestep.tasks.collated.averaging import last_weights
from truestep.tasks.collated.objective import ModelLoss
from truestep.tasks.collated.trimming import Trimming, cost_of_a_pass

log = logging.getLogger(__name__)

_ROWS_SEEN = 64


def has_transformers_loss(model: Any) -> bool:
    """Whether the model's loss is that of one of transformers' classes, as it was written.

    Only such a loss is cut where the user did not ask for it. Any other may weight a rare class or a rare row, which
    no sample would show.
    """
    model = Signature(model).model
    is_replaced = {"forward", "_loss_function"} & vars(model).keys() or model._forward_hooks
    has_own_criterion = any(type(module).__name__.endswith("Loss") for module in model.modules())
    return type(model).forward.__module__.startswith("transformers.") and not is_replaced and not has_own_criterion


def trimmed(objective: ModelLoss, trimming: Trimming) -> ModelLoss:
    """The objective with its micro-batches cut by length. Their parts add to one gradient, in place."""
    split = replace(objective.split, trimming=trimming)
    return replace(objective, split=split, fused=fused_matrix_layers(objective.model))


def measure_trimming(objective: ModelLoss, examples: ExampleSet, batch_size: int) -> Trimming | None:
    """How to cut this collator's batches, if that can pay and the loss does not depend on the padding."""
    split, cost = objective.split, cost_of_a_pass(objective.model, objective.precision)
    with seeded(0):
        singles = sorted(((split.collate([it]), it) for it in examples.sample(_ROWS_SEEN)), key=lambda it: it[0].tokens)
        (shortest, first), (longest, last) = singles[0], singles[-1]
        if (batch_size - 1) * (longest.tokens - shortest.tokens) <= cost:
            return None
        if (trimming := Trimming.of([batch.inputs for batch, _ in singles], cost)) is None:
            return None
        whole = split.collate([first, last])
    if len(parts := replace(split, trimming=replace(trimming, pass_cost=0)).trimmed(whole)) < 2:
        return None
    objective = replace(objective, precision=Precision(objective.precision.device))
    ways = [Way("padded", objective, [whole]), Way("trimmed", trimmed(objective, trimming), parts)]
    (_, outcome), _ = compare(objective.model, ways, last_weights(objective.model))
    if max(outcome.loss_gap, outcome.gradient_gap) > split_tolerance(objective.model):
        return None
    log.info(f"A micro-batch is cut by length wherever one more pass saves over {cost:,} tokens of padding.")
    return trimming
