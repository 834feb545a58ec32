"""Measuring what a foreign loss averages over: under which weighting do the parts of a batch add up to the whole?"""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from truestep.data.sets import ExampleSet
from truestep.engine.comparison import Way, compare
from truestep.errors import InputError
from truestep.models.precision import Precision, split_tolerance
from truestep.models.randomness import seeded
from truestep.objectives.base import MicroBatch
from truestep.objectives.default_loss import Signature
from truestep.objectives.model_loss import ModelLoss

log = logging.getLogger(__name__)

_ROWS_SEARCHED = 64
_ROWS_USED = 6
_WEIGHTS_COMPARED = 4  # the last ones: their gradient needs few activations


@dataclass(frozen=True)
class Averaging:
    unit: str
    exact: bool | None = None
    """None where it could not be measured."""
    gap: float | None = None
    collated_together: bool = False


def measure_averaging(objective: ModelLoss, examples: ExampleSet, batch_size: int, stated: str) -> Averaging:
    """`stated` is a unit or `auto`. A stated unit is used even where it does not fit, with a warning."""
    objective = replace(objective, precision=Precision(objective.precision.device))
    with seeded(0):
        singles = [(objective.split.collate([example]), example) for example in examples.sample(_ROWS_SEARCHED)]
    first = singles[0][0]
    expected = _expected_unit(objective, first) if stated == "auto" else stated
    if objective.needs_labels and objective.split.labels_of(first.inputs) is None:
        return Averaging(expected)

    rows = _most_uneven(objective, singles, _ROWS_USED if batch_size > 1 else 2)
    gaps, together = _gaps(objective, rows), False
    if isinstance(gaps, str) or expected not in gaps:
        reason = gaps if isinstance(gaps, str) else f"the rows have no {_words(expected)}"
        log.warning(f"The loss is taken to average over {_words(expected)}, unchecked: {reason}.")
        return Averaging(expected)

    tolerance = split_tolerance(objective.model)
    if min(gaps.values()) > tolerance:  # perhaps only because a row's loss depends on its padding
        padded_alike = _gaps(replace(objective, split=replace(objective.split, together=True)), rows)
        if not isinstance(padded_alike, str) and min(padded_alike.values()) <= tolerance:
            gaps, together = padded_alike, True

    best = min(gaps, key=gaps.__getitem__)
    # Several units may fit these rows; and where none does, only a sum differs enough from a mean to be told apart.
    is_clearly_better = 5 * gaps[best] + 1e-6 < gaps[expected] and (gaps[best] <= tolerance or best == "nothing")
    unit = best if stated == "auto" and is_clearly_better else expected
    averaging = Averaging(unit, gaps[unit] <= tolerance, gaps[unit], together)
    _announce(averaging, best if gaps[best] <= tolerance else None)
    return averaging


def _announce(averaging: Averaging, fitting_unit: str | None) -> None:
    unit, gap = averaging.unit, averaging.gap
    if averaging.exact:
        padding = " It depends on padding, so a step's rows are padded together." if averaging.collated_together else ""
        log.info(f"The loss averages over {_words(unit)}, and a step does not depend on its split.{padding}")
    elif fitting_unit:
        log.warning(f"loss_averages_over={unit!r} puts a split step off by {gap:.2%}; {fitting_unit!r} would be exact.")
    else:
        log.warning(
            "This loss depends on which examples share a micro-batch (as with class weights, BatchNorm or in-batch "
            f"negatives): split, its gradient was off by {gap:.2%}. Your micro-batches are kept as they are, and "
            f"weighted as if it averaged over {_words(unit)}."
        )


def _expected_unit(objective: ModelLoss, batch: MicroBatch) -> str:
    """The convention of transformers' task heads."""
    model, labels = Signature(objective.model).model, objective.split.labels_of(batch.inputs)
    if type(model).__name__.endswith("ForCTC"):
        return "nothing" if model.config.ctc_loss_reduction == "sum" else "examples"
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return "examples"
    return objective.items if objective.items in batch.counts else "label_tokens"


def _most_uneven(objective: ModelLoss, singles: list[tuple[MicroBatch, Any]], size: int) -> list[Any]:
    """From the fewest labels to the most, and from the first class to the last, so that the parts differ."""

    def rank(single: tuple[MicroBatch, Any]) -> tuple[float, ...]:
        batch, labels = single[0], objective.split.labels_of(single[0].inputs)
        return (
            batch.counts.get("label_tokens", 0),
            float(labels.sum()) if isinstance(labels, Tensor) else 0,
            batch.tokens,
        )

    ranked = sorted(singles, key=rank)
    size = min(size, len(ranked))
    return [ranked[round(number * (len(ranked) - 1) / max(size - 1, 1))][1] for number in range(size)]


def _gaps(objective: ModelLoss, examples: list[Any]) -> dict[str, float] | str:
    """For each unit, how far the parts are from the whole; or why that cannot be measured."""
    if len(examples) < 2:
        return "there is only one row"
    cuts = {len(examples) // 2, max(len(examples) - 2, len(examples) // 2)}  # BatchNorm needs two rows in a part
    try:
        [whole], *cuttings = objective.split.cut_alike(examples, [[], *([cut] for cut in cuts)])
        if whole.counts.get("label_tokens") == 0:
            return "the rows tried have no labels"
        gaps = {unit: 0.0 for unit, count in {**whole.counts, "nothing": 1}.items() if count}
        ways = [Way("whole", replace(objective, unit="examples"), [whole])]
        ways += [Way(unit, replace(objective, unit=unit), parts) for unit in gaps for parts in cuttings]
        first, *outcomes = compare(objective.model, ways, _last_weights(objective.model))
    except InputError:
        raise
    except Exception as error:  # the user's code, on a batch size that the user did not ask for
        return f"a batch of {len(examples)} rows or its parts raised {error!r:.200}"
    if not math.isfinite(first.loss):
        return "it is not finite on the rows tried"
    for outcome in outcomes:
        gaps[outcome.name] = max(gaps[outcome.name], outcome.loss_gap, outcome.gradient_gap)
    return gaps


def _last_weights(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad][-_WEIGHTS_COMPARED:]


def _words(unit: str) -> str:
    return "nothing (it is a sum)" if unit == "nothing" else unit.replace("_", " ")
