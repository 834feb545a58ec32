"""The one step: from a set of examples to one update of the weights."""

import logging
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
from truestep.engine.loader import Work
from truestep.engine.memory import Memory, OutOfMemory, Shortage
from truestep.engine.optimizers import at_training_point
from truestep.engine.totals import Totals
from truestep.engine.trained_weights import TrainedWeights
from truestep.errors import NonFiniteError
from truestep.models.casts import keeping_casts
from truestep.models.out_of_memory import fatal, if_out_of_memory
from truestep.models.parts import weights_of
from truestep.objective import MicroBatch, Objective
from truestep.parallel.base import Backward, Parallel, Turn
from truestep.randomness import random_state, set_random_state
from truestep.versions import is_checkpointing

log = logging.getLogger(__name__)


def accumulate(
    objective: Objective,
    batches: list[MicroBatch],
    parallel: Parallel,
    backward: Backward,
    between: Callable[[], None] | None = None,
) -> Totals:
    """Add the gradient of the loss over all ranks' micro-batches to the weights. Returns this rank's totals."""
    with if_out_of_memory(partial(fatal, "Preparing a step", (), "that is not taken again")):
        totals, batches = Totals(), objective.prepare(batches, parallel.processes)
    for batch in batches:
        totals.count(batch)
        if batch.known:
            totals.add(batch.known)
    step = Totals.merged(parallel.processes.gather("the start of a step", totals))

    def loss_of(turn: Turn, stack: ExitStack) -> Tensor | None:
        sums = stack.enter_context(objective.forward(turn.batch))
        if not turn.is_filler:
            totals.add(sums)
        terms = [step.divided(*term) for term in sums.losses.values()]
        return sum(terms[1:], terms[0]) * (not turn.is_filler) if terms else None

    turns = parallel.turns([it for it in batches if not it.known], objective.splitter, pauses=between is not None)
    for number, turn in enumerate(turns, 1):
        with if_out_of_memory(partial(OutOfMemory, turn.batch)), ExitStack() as stack:
            parallel.differentiate(partial(loss_of, turn, stack), backward, is_last=number == len(turns))
        if between and number < len(turns) and not turns[number].batch.continues:
            between()
    parallel.finish(backward)
    return totals


@dataclass(frozen=True)
class StepResult:
    totals: Totals
    grad_norm: float
    learning_rate: float
    is_skipped: bool = False


@dataclass
class Stepper:
    model: nn.Module
    objective: Objective
    parallel: Parallel
    optimizer: Optimizer
    loss_scaler: torch.amp.GradScaler
    callbacks: Callbacks
    memory: Memory
    device: torch.device
    trained: TrainedWeights
    max_grad_norm: float | None
    skips_non_finite: bool
    learning_rate: Callable[[], float]
    """Read after the update, since an optimizer may work its own rate out."""

    def take(self, work: Work, number: int, meanwhile: Callable[[], None]) -> StepResult:
        """Take one step. It is tried again, with the same random draws, if memory runs out or fp16 overflows.

        `meanwhile` is called once the device has all the passes, and before anything waits for their results.
        """
        trained = self.trained.follow()
        with at_training_point(self.optimizer):
            return self._take(work, number, meanwhile, trained)

    def _take(self, work: Work, number: int, meanwhile: Callable[[], None], trained: list[Tensor]) -> StepResult:
        draws, event = random_state(self.device), "on_substep_end"
        outcome: Totals | Shortage
        try:
            while True:
                self._drop_gradients(trained)
                batches = self.memory.fitted(work.batches)
                between = partial(self.callbacks.emit, event) if self.callbacks.listen_for(event) else None
                try:
                    with keeping_casts(unless=is_checkpointing(self.model)):  # which is on where memory is short
                        outcome = accumulate(self.objective, batches, self.parallel, self._backward, between)
                except OutOfMemory as failure:
                    outcome = self._shortage(failure, batches, number)
                if isinstance(outcome, Shortage):
                    self.parallel.finish(self._backward)  # out here, where the failed pass's activations are gone
                meanwhile()
                by_rank = self.parallel.processes.gather("the end of a step", outcome)
                if shortages := [it for it in by_rank if isinstance(it, Shortage)]:
                    self.memory.make_room(number, shortages)
                    self.parallel.leave_room_to_give_up()
                elif result := self._conclude(work, number, by_rank):
                    return result
                set_random_state(draws, self.device)
        finally:
            self._drop_gradients(trained)

    def _shortage(self, failure: OutOfMemory, batches: list[MicroBatch], number: int) -> Shortage:
        if not self.parallel.can_give_up:
            where = f"Rank {self.parallel.processes.rank}, in step {number},"
            raise fatal(where, failure.origins, "the others were waiting for it") from failure.__cause__
        return self.memory.shortage(failure, batches)

    def _conclude(self, work: Work, number: int, by_rank: list[Totals]) -> StepResult | None:
        """Clip and update if all is finite. Returns None if the step is to be tried at a lower loss scale."""
        if (totals := Totals.merged(by_rank)).loss is None:
            return StepResult(totals, 0.0, self.learning_rate())
        self.loss_scaler.unscale_(self.optimizer)
        gradients = {it: it.grad for it in weights_of(self.optimizer) if it.grad is not None}
        norm = self.parallel.norm(list(gradients.values()))
        grad_norm = norm.item()
        if math.isfinite(totals.loss) and math.isfinite(grad_norm):
            if self.max_grad_norm and grad_norm > self.max_grad_norm:
                is_mixed = len({(type(it), it.layout) for it in gradients.values()}) > 1  # foreach takes one kind
                nn.utils.clip_grads_with_norm_(list(gradients), self.max_grad_norm, norm, False if is_mixed else None)
            self._update(number)
            return StepResult(totals, grad_norm, self.learning_rate())
        if math.isfinite(totals.loss) and self._lower_loss_scale():
            return None
        self._refuse(self._non_finite_error(work, number, by_rank))
        return StepResult(Totals(), 0.0, self.learning_rate(), is_skipped=True)

    def _backward(self, loss: Tensor) -> None:
        self.loss_scaler.scale(loss).backward()

    def _update(self, number: int) -> None:
        self.callbacks.emit("on_pre_optimizer_step")
        with if_out_of_memory(partial(fatal, f"The optimizer, in step {number},", (), "no micro-batch is to blame")):
            self.loss_scaler.step(self.optimizer)
        self.loss_scaler.update()
        self.parallel.after_update()
        self.callbacks.emit("on_optimizer_step")

    def _refuse(self, error: NonFiniteError) -> None:
        if not self.skips_non_finite:
            raise error
        if self.loss_scaler.is_enabled():
            self.loss_scaler.update(new_scale=self.loss_scaler.get_scale())  # ends its step
        log.warning(f"Skipping a step. {error}")

    def _non_finite_error(self, work: Work, number: int, by_rank: list[Totals]) -> NonFiniteError:
        processes = self.parallel.processes
        at_fault = [rank for rank, totals in enumerate(by_rank) if not math.isfinite(totals.loss or 0)]
        examples = work.examples() if processes.rank in at_fault or not at_fault else []
        reports = processes.gather("a search for non-finite rows", search(self.model, self.objective, examples))
        self.parallel.after_update()
        subject = f"The {'loss' if at_fault else 'gradient'} of step {number}"
        if at_fault and processes.size > 1:
            subject += f", on rank {' and '.join(map(str, at_fault))},"
        return non_finite_error(subject, reports)

    def _lower_loss_scale(self) -> bool:
        """Halve the loss scale after an fp16 overflow. Returns False at scale 1, where the scale is not to blame."""
        scale = self.loss_scaler.get_scale()
        if scale > 1:
            self.loss_scaler.update(new_scale=scale / 2)
        return scale > 1

    def _drop_gradients(self, trained: list[Tensor]) -> None:
        for weight in (*trained, *weights_of(self.optimizer)):
            weight.grad = None
