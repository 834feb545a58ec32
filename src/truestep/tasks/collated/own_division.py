"""Notices a foreign loss that scales itself for the split, which the engine does already."""

import logging
import math
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from truestep.config.training import TrainingArguments
from truestep.losses.report import LossReport
from truestep.models.modes import overriding
from truestep.objective import MicroBatch
from truestep.tasks.collated.trials import Trials, Unmeasurable, attempt

log = logging.getLogger(__name__)


def warn_of_own_division(trials: Trials, batches: list[MicroBatch], args: TrainingArguments) -> None:
    """Warn if the loss follows a setting of the split. `batches` are one, or several of unequal sizes."""
    steps, is_a_sum = args.gradient_accumulation_steps, trials.objective.unit == "nothing"
    is_split = args._step_size > args.per_device_train_batch_size
    with suppress(Unmeasurable):
        if is_split and is_a_sum and _halves_with("per_device_train_batch_size", trials, batches[0], args):
            log.warning(
                "The loss divides by per_device_train_batch_size, so it grows with the number of micro-batches in a "
                "step. Divide by the rows that it is given, or by num_items_in_batch."
            )
        if steps > 1 and not is_a_sum:
            is_certain = _halves_with("gradient_accumulation_steps", trials, batches[0], args)
            # Many losses are halved, and a single batch may have as many rows or tokens as there are steps.
            if is_certain or (steps > 2 and len(batches) > 1 and _ends_by_dividing(steps, trials, batches)):
                subject = "divides by" if is_certain else f"ends with a division by {steps}, which may be meant as"
                log.warning(
                    f"The loss {subject} gradient_accumulation_steps. truestep averages a step's micro-batches itself, "
                    f"so that division makes the loss and the gradient {steps} times too small."
                )


def _halves_with(setting: str, trials: Trials, batch: MicroBatch, args: TrainingArguments) -> bool:
    """Tell whether the loss shrinks when the setting is multiplied by far more than any noise in the loss."""
    loss = partial(attempt, lambda: abs(trials.run([batch]).loss), batch.size)
    before = loss()
    with overriding([(args, setting, 100 * getattr(args, setting))]):
        return loss() < before / 10


def _ends_by_dividing(number: int, trials: Trials, batches: list[MicroBatch]) -> bool:
    """Look at the loss's last operation, since a script may have the accumulation in a constant of its own."""
    found: list[bool] = []

    def watched(*args: Any, **kwargs: Any) -> Any:
        loss = trials.objective.compute_loss(*args, **kwargs)
        last = loss[0] if isinstance(loss, tuple) else loss
        node: Any = getattr(last.loss if isinstance(last, LossReport) else last, "grad_fn", None)
        name = node.name() if node else ""
        other = node._saved_other if name.startswith(("DivBackward", "MulBackward")) else None
        # A Python number is saved as a tensor on the CPU.
        is_number = not isinstance(other, Tensor) or other.is_cpu
        found.append(
            other is not None
            and is_number
            and math.isclose(float(other), number if "Div" in name else 1 / number, rel_tol=1e-6)
        )
        return loss

    attempt(partial(trials.changed(compute_loss=watched).run, batches), batches[0].size)
    return bool(found) and all(found)
