"""The one step: from a set of examples to one update of the weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.engine.callbacks import Callbacks
from truestep.engine.evaluation import non_finite_error
from truestep.engine.tally import Tally, total_counts
from truestep.objectives.base import MicroBatch, Objective, Sums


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
    batch_size: int
    max_grad_norm: float | None

    def take(self, examples: Sequence[Any], number: int) -> StepResult:
        batches = self.objective.split(examples, self.batch_size)
        try:
            while True:
                tally, grad_norm = self._gradient(batches)
                if math.isfinite(tally.loss) and grad_norm.isfinite():
                    return StepResult(tally, grad_norm.item(), self._update(grad_norm))
                if not (math.isfinite(tally.loss) and self._lower_loss_scale()):
                    what = "gradient" if math.isfinite(tally.loss) else "loss"
                    raise non_finite_error(f"The {what} of step {number}", self.model, self.objective, examples)
        finally:
            self._drop_gradients()

    def _gradient(self, batches: list[MicroBatch]) -> tuple[Tally, Tensor]:
        self._drop_gradients()
        counts = total_counts(batches)
        results = []
        for batch in batches:
            with self.objective.forward(batch) as sums:
                # The only division of a loss: each term's sum, by its count over the whole step.
                share = sum(total / counts[name] for name, total in sums.losses.items() if counts[name])
                self.loss_scaler.scale(torch.as_tensor(share)).backward()
            results.append(Sums({name: total.detach() for name, total in sums.losses.items()}, sums.metrics))
            if batch is not batches[-1]:
                self.callbacks.emit("on_substep_end")

        self.loss_scaler.unscale_(self.optimizer)
        tally = Tally()
        tally.add(batches, results)
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        return tally, nn.utils.get_total_norm(gradients)

    def _update(self, grad_norm: Tensor) -> float:
        if self.max_grad_norm and grad_norm > self.max_grad_norm:
            nn.utils.clip_grads_with_norm_(self._weights, self.max_grad_norm, grad_norm)
        learning_rate = float(self.optimizer.param_groups[0]["lr"])
        self.callbacks.emit("on_pre_optimizer_step")
        self.loss_scaler.step(self.optimizer)
        self.loss_scaler.update()
        self.callbacks.emit("on_optimizer_step")
        return learning_rate

    def _lower_loss_scale(self) -> bool:
        """After an fp16 overflow the step is taken again, not skipped. At scale 1, the scale is not to blame."""
        scale = self.loss_scaler.get_scale()
        if scale > 1:
            self.loss_scaler.update(new_scale=scale / 2)
        return scale > 1

    def _drop_gradients(self) -> None:
        self.model.zero_grad(set_to_none=True)

    @property
    def _weights(self) -> list[Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]
