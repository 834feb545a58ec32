"""Measures a foreign loss: which weighting makes a batch's parts add up to the whole, and whether padding matters."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from truestep.data.sets import ExampleSet
from truestep.engine.comparison import Variant, compare
from truestep.engine.memory import OutOfMemory
from truestep.errors import InputError
from truestep.models.parts import Signature
from truestep.models.precision import Precision, split_tolerance
from truestep.objective import MicroBatch
from truestep.randomness import seeded
from truestep.scoring.fusing import fused_matrix_layers
from truestep.tasks.collated.objective import ModelLoss
from truestep.tasks.collated.trimming import Trimming, cost_of_a_pass

log = logging.getLogger(__name__)

_ROWS_SEARCHED = (64, 1024)  # the second only if the first are all alike
_ROWS_USED = 6
_WEIGHTS_COMPARED = 4  # the last ones: their gradient needs few activations
_ROWS_SEEN = 64


@dataclass(frozen=True)
class Averaging:
    unit: str
    exact: bool | None = None
    """None where it could not be measured."""
    gap: float | None = None
    collated_together: bool = False


def measure_averaging(objective: ModelLoss, examples: ExampleSet, batch_size: int, stated: str) -> Averaging:
    """Find the unit that a loss averages over. One that is `stated` is used in any case, with a warning if wrong."""
    objective = replace(objective, precision=Precision(objective.precision.device))
    first = _singles(objective, examples, 1)[0][0]
    expected = _expected_unit(objective, first) if stated == "auto" else stated
    if objective.needs_labels and objective.splitter.labels_of(first.inputs) is None:
        return Averaging(expected)

    rows, are_alike = _most_uneven(objective, examples, _ROWS_USED if batch_size > 1 else 2)
    together = False
    try:
        gaps = _gaps(objective, rows)
    except _Unmeasurable as reason:
        unit = "nothing" if reason.is_a_sum and stated == "auto" else expected
        log.warning(f"The loss is taken to average over {_words(unit)}, unchecked: {reason}.")
        return Averaging(unit)
    if expected not in gaps:
        raise InputError(f"loss_averages_over={expected!r}, but a batch has none. Check label_names.")

    tolerance = split_tolerance(objective.model)
    if min(gaps.values()) > tolerance:  # perhaps only because a row's loss depends on its padding
        with suppress(_Unmeasurable):
            padded_alike = _gaps(replace(objective, splitter=replace(objective.splitter, together=True)), rows)
            if min(padded_alike.values()) <= tolerance:
                gaps, together = padded_alike, True

    best = min(gaps, key=gaps.__getitem__)
    # Several units may fit these rows; and where none does, only a sum differs enough from a mean to be told apart.
    is_clearly_better = 5 * gaps[best] + 1e-6 < gaps[expected] and (gaps[best] <= tolerance or best == "nothing")
    unit = best if stated == "auto" and is_clearly_better else expected
    if are_alike and gaps[unit] <= tolerance:
        log.info(f"The loss is taken to average over {_words(unit)}; the rows' labels are too alike to check it fully.")
        return Averaging(unit, collated_together=together)
    averaging = Averaging(unit, gaps[unit] <= tolerance, gaps[unit], together)
    _announce(averaging, best if gaps[best] <= tolerance else None)
    return averaging


def _announce(averaging: Averaging, fitting_unit: str | None) -> None:
    unit, gap = averaging.unit, averaging.gap
    if averaging.exact:
        padding = " It depends on padding, so a step's rows are padded together." if averaging.collated_together else ""
        log.info(f"The loss averages over {_words(unit)}; on the rows tried, split equals whole.{padding}")
    elif fitting_unit:
        log.warning(f"loss_averages_over={unit!r} puts a split step off by {gap:.2%}; {fitting_unit!r} would be exact.")
    else:
        log.warning(
            "This loss depends on which examples share a micro-batch (as with class weights, BatchNorm, in-batch "
            f"negatives, or an ignore index other than -100): split, its gradient was off by {gap:.2%}. Your "
            f"micro-batches are kept as they are, and weighted as if it averaged over {_words(unit)}."
        )


def _expected_unit(objective: ModelLoss, batch: MicroBatch) -> str:
    """Guess the unit by the convention of transformers' task heads."""
    model, labels = Signature(objective.model).model, objective.splitter.labels_of(batch.inputs)
    if type(model).__name__.endswith("ForCTC"):
        return "nothing" if model.config.ctc_loss_reduction == "sum" else "examples"
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return "examples"
    return objective.items if objective.items in batch.counts else "label_tokens"


def _singles(objective: ModelLoss, examples: ExampleSet, count: int) -> list[tuple[MicroBatch, Any]]:
    with seeded(0):
        return [(objective.splitter.collate([example]), example) for example in examples.sample(count)]


def _most_uneven(objective: ModelLoss, examples: ExampleSet, size: int) -> tuple[list[Any], bool]:
    """Pick rows that range over the label counts or the classes. Also tell whether all rows are alike."""

    def kind(batch: MicroBatch) -> tuple[int, int] | None:
        labels = objective.splitter.labels_of(batch.inputs)
        if not isinstance(labels, Tensor) or labels.is_floating_point():
            return None
        return batch.counts["label_tokens"], int(labels) if labels.numel() == 1 else 0

    for count in _ROWS_SEARCHED:
        singles = sorted(_singles(objective, examples, count), key=lambda it: (kind(it[0]) or (), it[0].tokens))
        kinds = {kind(batch): place for place, (batch, _) in enumerate(singles)}
        if not (are_alike := len(kinds) == 1 and None not in kinds):
            break
    places = _spread(list(kinds.values()), size)
    places += _spread([place for place in range(len(singles)) if place not in places], size - len(places))
    return [singles[place][1] for place in sorted(places)], are_alike


def _spread(items: list[int], count: int) -> list[int]:
    return [items[place] for place in np.linspace(0, len(items) - 1, min(count, len(items)), dtype=int)]


class _Unmeasurable(Exception):
    def __init__(self, reason: str, *, is_a_sum: bool = False) -> None:
        super().__init__(reason)
        self.is_a_sum = is_a_sum


def _gaps(objective: ModelLoss, examples: list[Any]) -> dict[str, float]:
    """Measure, for each unit, how far the parts of a batch are from the whole."""
    if len(examples) < 2:
        raise _Unmeasurable("there is only one row")
    cuts = {len(examples) // 2, max(len(examples) - 2, len(examples) // 2)}  # BatchNorm needs two rows in a part
    first = None
    try:
        [whole], *cuttings = objective.splitter.cut_alike(examples, [[], *([cut] for cut in cuts)])
        units = [*whole.counts, "nothing"]
        variants = [Variant("whole", replace(objective, unit="examples"), [whole])]
        variants += [Variant(unit, replace(objective, unit=unit), parts) for unit in units for parts in cuttings]
        (first, *outcomes), is_random = compare(objective.model, variants, last_weights(objective.model))
    except InputError:
        raise
    except OutOfMemory:
        pass
    except Exception as error:  # the user's code, on a batch size that the user did not ask for
        raise _Unmeasurable(f"a batch of {len(examples)} rows or its parts raised {error!r:.200}") from None
    if first is None:  # out here, where the failed pass's activations are gone
        if len(examples) == 2:
            raise _Unmeasurable("two rows do not fit in memory")
        return _gaps(objective, [examples[0], examples[-1]])
    if not math.isfinite(first.loss):
        raise _Unmeasurable("on the rows tried, it has no labels or is not finite")
    if is_random:  # the parts of a sum still add up to about the whole, and those of a mean to about twice that
        raise _Unmeasurable("it is random", is_a_sum=min(outcomes, key=lambda it: it.loss_gap).name == "nothing")
    return {unit: max(max(it.loss_gap, it.gradient_gap) for it in outcomes if it.name == unit) for unit in units}


def last_weights(model: nn.Module) -> list[nn.Parameter]:
    """Pick the trained weights whose gradients a trial compares."""
    return [weight for weight in model.parameters() if weight.requires_grad][-_WEIGHTS_COMPARED:]


def _words(unit: str) -> str:
    return "nothing (it is a sum)" if unit == "nothing" else unit.replace("_", " ")


def has_transformers_loss(model: nn.Module) -> bool:
    """Tell whether the model's loss is that of one of transformers' classes, as it was written.

    Only such a loss is cut where the user did not ask for it. Any other may weight a rare class or a rare row, which
    no sample would show.
    """
    model = Signature(model).model
    is_replaced = {"forward", "_loss_function"} & vars(model).keys() or model._forward_hooks
    has_own_criterion = any(type(module).__name__.endswith("Loss") for module in model.modules())
    return type(model).forward.__module__.startswith("transformers.") and not is_replaced and not has_own_criterion


def trimmed(objective: ModelLoss, trimming: Trimming) -> ModelLoss:
    """Have the objective cut its micro-batches by length. Their parts add to one gradient, in place."""
    split = replace(objective.splitter, trimming=trimming)
    return replace(objective, splitter=split, fused=fused_matrix_layers(objective.model))


def measure_trimming(objective: ModelLoss, examples: ExampleSet, batch_size: int) -> Trimming | None:
    """Find how to cut this collator's batches, if that can pay and the loss does not depend on the padding."""
    split, cost = objective.splitter, cost_of_a_pass(objective.model, objective.precision)
    singles = sorted(_singles(objective, examples, _ROWS_SEEN), key=lambda it: it[0].tokens)
    (shortest, first), (longest, last) = singles[0], singles[-1]
    can_pay = (batch_size - 1) * (longest.tokens - shortest.tokens) > cost
    if not can_pay or (trimming := Trimming.of([batch.inputs for batch, _ in singles], cost)) is None:
        return None
    with seeded(0):
        whole = split.collate([first, last])
    if len(parts := replace(split, trimming=replace(trimming, pass_cost=0)).trimmed(whole)) < 2:
        return None
    objective = replace(objective, precision=Precision(objective.precision.device))
    variants = [Variant("padded", objective, [whole]), Variant("trimmed", trimmed(objective, trimming), parts)]
    (_, outcome), _ = compare(objective.model, variants, last_weights(objective.model))
    if max(outcome.loss_gap, outcome.gradient_gap) > split_tolerance(objective.model):
        return None
    log.info(f"A micro-batch is cut by length wherever one more pass saves over {cost:,} tokens of padding.")
    return trimming
