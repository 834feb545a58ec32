"""Measures whether a known loss's micro-batches may be cut by length, and has an objective do so."""

import logging
from dataclasses import replace

from truestep.data.sets import ExampleSet
from truestep.randomness import seeded
from truestep.scoring.fusing import fused_matrix_layers
from truestep.tasks.collated.objective import ModelLoss
from truestep.tasks.collated.trials import Trials
from truestep.tasks.collated.trimming import Trimming, cost_of_a_pass

log = logging.getLogger(__name__)

_ROWS_SEEN = 64


def trimmed(objective: ModelLoss, trimming: Trimming) -> ModelLoss:
    """Have the objective cut its micro-batches by length. Their parts add to one gradient, in place."""
    split = replace(objective.splitter, trimming=trimming)
    return replace(objective, splitter=split, fused=fused_matrix_layers(objective.model))


def measure_trimming(objective: ModelLoss, examples: ExampleSet, batch_size: int) -> Trimming | None:
    """Find how to cut this collator's batches, if that can pay and the loss does not depend on the padding."""
    split, cost = objective.splitter, cost_of_a_pass(objective.model, objective.precision)
    with seeded(0):
        singles = sorted(((split.collate([it]), it) for it in examples.sample(_ROWS_SEEN)), key=lambda it: it[0].tokens)
    (shortest, first), (longest, last) = singles[0], singles[-1]
    can_pay = (batch_size - 1) * (longest.tokens - shortest.tokens) > cost
    if not can_pay or (trimming := Trimming.of([batch.inputs for batch, _ in singles], cost)) is None:
        return None
    with seeded(0):
        whole = split.collate([first, last])
    parts = replace(split, trimming=replace(trimming, pass_cost=0)).trimmed(whole)
    if len(parts) < 2 or (trials := Trials(objective).without_noise(whole)) is None:
        return None
    cut = replace(trials, objective=trimmed(objective, trimming))
    if trials.gap(cut.run(parts), trials.run([whole])) > trials.tolerance:
        return None
    log.info(f"A micro-batch is cut by length wherever one more pass saves over {cost:,} tokens of padding.")
    return trimming
