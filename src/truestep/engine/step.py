"""The one step: from a set of examples to one update of the weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.engine.callbacks import Callbacks
from truestep.engine.evaluation import non_finite_error
from truestep.engine.feed import Work
from truestep.engine.tally import Tally
from truestep.objectives.base import MicroBatch, Objective


def accumulate(
    objective: Objective,
    batches: list[MicroBatch],
    backward: Callable[[Any], object],
    between: Callable[[], None] = lambda: None,
) -> Tally:
    """Add to the weights' gradients that of the loss over all the micro-batches."""
    tally = Tally()
    for batch in batches:
        tally.count(batch)
    for batch in batches:
        with objective.forward(batch) as sums:
            if sums.losses:
                backward(sum(tally.divided(*term) for term in sums.losses.values()))
        tally.add(sums)
        if batch is not batches[-1]:
            between()
    return tally


@dataclass(frozen=True)
class StepResult:
    tally: Tally
    grad_norm: float
    learning_rate: float


@dataclass
class Stepper:
    model: nn.Module
    objective: Objective
    optimizer: Optimizer
    loss_scaler: torch.amp.GradScaler
    callbacks: Callbacks
    max_grad_norm: float | None

    def take(self, work: Work, number: int) -> StepResult:
        learning_rate = float(self.optimizer.param_groups[0]["lr"])
        try:
            while True:
                tally, grad_norm = self._gradient(work.batches)
                if tally.loss is None:
                    return StepResult(tally, 0.0, learning_rate)
                if math.isfinite(tally.loss) and grad_norm.isfinite():
                    self._update(grad_norm)
                    return StepResult(tally, grad_norm.item(), learning_rate)
                if not (math.isfinite(tally.loss) and self._lower_loss_scale()):
                    what = "gradient" if math.isfinite(tally.loss) else "loss"
                    raise non_finite_error(f"The {what} of step {number}", self.model, self.objective, work.examples())
        finally:
            self._drop_gradients()

    def _gradient(self, batches: list[MicroBatch]) -> tuple[Tally, Tensor]:
        self._drop_gradients()
        tally = accumulate(
            self.objective,
            batches,
            backward=lambda loss: self.loss_scaler.scale(loss).backward(),
            between=lambda: self.callbacks.emit("on_substep_end"),
        )
        if tally.loss is not None:
            self.loss_scaler.unscale_(self.optimizer)
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        return tally, nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in gradients])

    def _update(self, grad_norm: Tensor) -> None:
        if self.max_grad_norm and grad_norm > self.max_grad_norm:
            nn.utils.clip_grads_with_norm_(self._weights, self.max_grad_norm, grad_norm)
        self.callbacks.emit("on_pre_optimizer_step")
        self.loss_scaler.step(self.optimizer)
        self.loss_scaler.update()
        self.callbacks.emit("on_optimizer_step")

    def _lower_loss_scale(self) -> bool:
        """After an fp16 overflow the step is taken again, not skipped. At scale 1, the scale is not to blame."""
        scale = self.loss_scaler.get_scale()
        if scale > 1:
            self.loss_scaler.update(new_scale=scale / 2)
        return scale > 1

    def _drop_gradients(self) -> None:
        self.model.zero_grad(set_to_none=True)
        self.optimizer.zero_grad(set_to_none=True)

    @property
    def _weights(self) -> list[Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]
