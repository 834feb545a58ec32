"""The one step: from a set of examples to one update of the weights."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.engine.callbacks import Callbacks
from truestep.engine.evaluation import non_finite_error, search
from truestep.engine.feed import Work
from truestep.engine.tally import Tally
from truestep.errors import NonFiniteError
from truestep.objectives.base import MicroBatch, Objective
from truestep.parallel.base import Backward, Parallel, Turn, local


def accumulate(
    objective: Objective,
    batches: list[MicroBatch],
    parallel: Parallel,
    backward: Backward,
    between: Callable[[], None] = lambda: None,
) -> Tally:
    """Add to the weights' gradients that of the loss over all processes' micro-batches. The tally is of this one's."""
    tally, batches = Tally(), objective.prepare(batches, parallel.processes)
    for batch in batches:
        tally.count(batch)
    step = Tally.total(tally.pooled(parallel.processes, "the start of a step"))

    def loss_of(turn: Turn, stack: ExitStack) -> Tensor | None:
        sums = stack.enter_context(objective.forward(turn.batch))
        if not turn.is_filler:
            tally.add(sums)
        terms = [step.divided(*term) for term in sums.losses.values()]
        return sum(terms[1:], terms[0]) * (not turn.is_filler) if terms else None

    turns = parallel.turns(batches)
    for number, turn in enumerate(turns, 1):
        with ExitStack() as stack:
            parallel.differentiate(partial(loss_of, turn, stack), backward, is_last=number == len(turns))
        if number < len(turns):
            between()
    parallel.finish(backward)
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
    parallel: Parallel
    optimizer: Optimizer
    loss_scaler: torch.amp.GradScaler
    callbacks: Callbacks
    max_grad_norm: float | None

    def take(self, work: Work, number: int) -> StepResult:
        learning_rate = float(self.optimizer.param_groups[0]["lr"])
        try:
            while True:
                tallies = self._accumulate(work.batches).pooled(self.parallel.processes, "the end of a step")
                if (tally := Tally.total(tallies)).loss is None:
                    return StepResult(tally, 0.0, learning_rate)
                self.loss_scaler.unscale_(self.optimizer)
                grad_norm = self.parallel.norm(self._gradients)
                if math.isfinite(tally.loss) and grad_norm.isfinite():
                    self._update(grad_norm)
                    return StepResult(tally, grad_norm.item(), learning_rate)
                if not (math.isfinite(tally.loss) and self._lower_loss_scale()):
                    raise self._non_finite_error(work, number, tallies)
        finally:
            self._drop_gradients()

    def _accumulate(self, batches: list[MicroBatch]) -> Tally:
        self._drop_gradients()
        return accumulate(
            self.objective,
            batches,
            self.parallel,
            backward=lambda loss: self.loss_scaler.scale(loss).backward(),
            between=lambda: self.callbacks.emit("on_substep_end"),
        )

    def _update(self, grad_norm: Tensor) -> None:
        if self.max_grad_norm and grad_norm > self.max_grad_norm:
            factor = self.max_grad_norm / (grad_norm + 1e-6)
            for gradient in self._gradients:
                local(gradient).mul_(factor.to(gradient.device))
        self.callbacks.emit("on_pre_optimizer_step")
        self.loss_scaler.step(self.optimizer)
        self.loss_scaler.update()
        self.parallel.after_update()
        self.callbacks.emit("on_optimizer_step")

    def _non_finite_error(self, work: Work, number: int, tallies: list[Tally]) -> NonFiniteError:
        processes = self.parallel.processes
        at_fault = [rank for rank, tally in enumerate(tallies) if not math.isfinite(tally.loss or 0)]
        examples = work.examples() if processes.rank in at_fault or not at_fault else []
        reports = processes.gather("a search for non-finite rows", search(self.model, self.objective, examples))
        subject = f"The {'loss' if at_fault else 'gradient'} of step {number}"
        if at_fault and processes.size > 1:
            subject += f", on process {' and '.join(map(str, at_fault))},"
        return non_finite_error(subject, reports)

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
    def _gradients(self) -> list[Tensor]:
        return [it.grad for group in self.optimizer.param_groups for it in group["params"] if it.grad is not None]
