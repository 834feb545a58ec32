"""Runs a script's `training_step` as an objective, and keeps ranks in reach of the collectives in a script's code."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from truestep.calling import with_its_own_arguments
from truestep.compat.batches import as_given, as_inputs, micro_batch
from truestep.compat.overrides import overridden
from truestep.distributed.base import Processes
from truestep.distributed.exchange import Exchange
from truestep.engine.totals import Totals
from truestep.errors import InputError
from truestep.models.devices import sent_to
from truestep.models.modes import as_if_alone, overriding
from truestep.nested import map_tensors
from truestep.objective import MicroBatch, Splitter, Sums, Term
from truestep.parallel.base import Backward, Forward, Parallel, Turn
from truestep.parallel.placing import needs_all_ranks
from truestep.tasks.collated.objective import ModelLoss

log = logging.getLogger(__name__)

_ONE_PASS = (
    "Under fsdp, training_step must call `super().training_step` exactly once, and make no backward pass itself."
)


def counting_all_ranks(trainer: Any) -> AbstractContextManager[None]:
    """Tell a script's code that `num_items_in_batch` is the whole step's, as it is in transformers by default."""
    return overriding([(trainer.args, "average_tokens_across_devices", True)])


class Waiting:
    """Wraps a `Parallel`, so that a rank with fewer micro-batches waits where the others' gathers can reach it."""

    def __init__(self, inner: Parallel, exchange: Exchange) -> None:
        self.inner, self._exchange, self._waits = inner, exchange, False

    def turns(self, batches: list[MicroBatch], split: Splitter, *, pauses: bool) -> list[Turn]:
        counts = self.inner.processes.gather("the number of micro-batches", len(batches))
        self._waits = bool(self._exchange.calls) or len(set(counts)) > 1
        return self.inner.turns(batches, split, pauses=pauses)

    def differentiate(self, forward: Forward, backward: Backward, *, is_last: bool) -> None:
        self.inner.differentiate(forward, backward, is_last=is_last and not self._waits)

    def finish(self, backward: Backward) -> None:
        if self._waits:
            self.inner.processes.gather("the end of a rank's micro-batches")
        self.inner.finish(backward)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)


class OwnStep:
    """The objective of a trainer with its own `training_step`, which makes the backward pass too.

    As in transformers, what that differentiates and returns is added over micro-batches and averaged over ranks.
    """

    def __init__(self, trainer: Any, plain: ModelLoss) -> None:
        self._trainer, self._plain, self.splitter = trainer, plain, plain.splitter
        self.given_count: list[Any] = []
        """The step's `num_items_in_batch`, once `get_batch_samples` has returned one."""
        self.is_in_a_pass = False
        self._turn: Turn | None = None
        self._said: set[str] = set()

    def prepare(self, batches: list[MicroBatch], processes: Processes) -> list[MicroBatch]:
        return self._plain.prepare(batches, processes)

    def begin(self, batches: list[MicroBatch], parallel: Parallel) -> None:
        """Total the step's counts, which weight its micro-batches."""
        trainer, own, self._parallel = self._trainer, Totals(), parallel
        for batch in batches:
            own.count(batch)
        by_rank, numbers = zip(*parallel.processes.gather("the counts of a step", (own, len(batches))), strict=True)
        self._totals, self._micro_batches = Totals.merged(list(by_rank)), sum(numbers)
        inputs = [as_given(it.inputs) for it in batches]
        with counting_all_ranks(trainer):
            [self._count] = self.given_count or [trainer._get_num_items_in_batch(inputs, self._plain.precision.device)]

    def take(self, turn: Turn, forward: Forward, backward: Backward, *, is_last: bool) -> None:
        """Call the engine's `forward`, which comes back to this objective's, and so runs the override."""
        trainer, size = self._trainer, self._parallel.processes.size
        self._turn, self._backward, self._passes, self._noted = turn, backward, 0, Sums({})
        each = self._micro_batches / size if self._micro_batches % size else self._micro_batches // size
        seen = [
            (trainer, "_own_step", self),
            (trainer, "current_gradient_accumulation_steps", each),
            (trainer.accelerator, "sync_gradients", is_last),
        ]
        try:
            with overriding(seen), counting_all_ranks(trainer):
                forward()
        finally:
            self._turn = None

    @contextmanager
    def forward(self, batch: MicroBatch) -> Iterator[Sums]:
        if self._turn is None:  # the engine is looking for the cause of a NaN
            sums = Sums({})
            with suppress(Exception), self._plain.forward(batch) as found:  # the batch may need the override
                sums = found
            yield sums
            return
        precision, trainer = self._plain.precision, self._trainer
        inputs = map_tensors(partial(sent_to, precision.device), as_given(batch.inputs))
        with precision.autocast(caches=False), as_if_alone():
            loss = with_its_own_arguments(trainer.training_step)(self._plain.model, inputs, self._count)
        if not isinstance(loss, Tensor | float | int) or torch.as_tensor(loss).numel() != 1:
            raise InputError(f"training_step must return the micro-batch's loss, not {loss!r:.80}.")
        if not self._passes and self._is_sharded:
            raise InputError(_ONE_PASS)
        if not self._passes:
            advice = " With global_batch_size, divide by current_gradient_accumulation_steps, not by the setting."
            cause = "training_step makes its own backward pass, which is taken as it is written."
            self._say(cause, advice if trainer.args.global_batch_size else "")
        total = torch.as_tensor(loss).detach().float().reshape(()) / self._parallel.processes.size
        yield replace(self._noted, losses={"loss": Term(total, None)})

    def add_gradient(self, model: nn.Module, inputs: Any) -> Tensor:
        """Differentiate the loss of `inputs`, weighted as the share of the step that the micro-batch has."""
        assert self._turn
        original, size = self._turn.batch, self._parallel.processes.size
        counted = micro_batch(self.splitter, as_inputs(inputs), "", original.size)
        batch = replace(original, inputs=counted.inputs, counts={**original.counts, **counted.counts})
        objective = self._plain if model is self._plain.model else replace(self._plain, model=model)

        as_if_unsplit = [
            (self, "is_in_a_pass", True),
            (self._trainer, "current_gradient_accumulation_steps", 1),
            (self._trainer.args, "average_tokens_across_devices", None),
        ]

        def loss(stack: ExitStack) -> Tensor | None:
            with overriding(as_if_unsplit):
                sums = stack.enter_context(objective.forward(batch))
            self.note(sums.metrics, sums.extremes)
            terms = [self._share(it, original, batch) for it in sums.losses.values()]
            return size * sum(terms[1:], terms[0]) if terms else None

        with ExitStack() as stack:
            return self.differentiate(partial(loss, stack))

    def with_additions(
        self, compute: Callable[[], tuple[Tensor, Any]], inputs: Mapping[str, Any], *, is_a_share: bool
    ) -> tuple[Tensor, Any]:
        """Add the router's term and the metrics to a default loss that the override has called, as a pass does.

        With `is_a_share` the loss is the micro-batch's part of the step's, and otherwise its own mean.
        """
        assert self._turn
        if self.is_in_a_pass:
            return compute()
        plain, sums = self._plain, Sums({})
        with plain.watching(sums) as seen:
            loss, outputs = compute()
        self.note(sums.metrics | (plain.describe(inputs, seen[0]) if plain.describe and seen else {}))
        if (router := sums.losses.get("aux_loss")) is None:
            return loss, outputs
        share = self._totals.divided(self._turn.batch.counts["examples"], "examples") * self._parallel.processes.size
        return loss + router.total / sums.metrics["aux_loss"][1] * (share if is_a_share else 1), outputs

    def note(self, metrics: dict[str, Any], extremes: dict[str, Any] | None = None) -> None:
        """Keep a pass's metrics for the micro-batch, unless an earlier pass has given them."""
        self._noted = Sums({}, metrics | self._noted.metrics, extremes=(extremes or {}) | self._noted.extremes)

    def differentiate(self, compute: Callable[[], Tensor | None]) -> Tensor:
        """Make one pass as the engine would. The loss is one that is to be averaged over the ranks."""
        assert self._turn
        found, weight = [torch.zeros((), device=self._plain.precision.device)], float(not self._turn.is_filler)
        if self._passes and self._is_sharded:
            raise InputError(_ONE_PASS)
        self._passes += 1

        def forward() -> Tensor | None:
            if (loss := compute()) is None:
                return None
            found.append(loss.detach())
            return loss * (weight / self._parallel.processes.size)

        with torch.autocast(found[0].device.type, enabled=False):
            self._parallel.differentiate(forward, self._backward, is_last=False)
        return found[-1]

    def _share(self, term: Term, original: MicroBatch, batch: MicroBatch) -> Tensor:
        """Weight a term by the count that went into the step's total, though the override may have changed it."""
        if (unit := term.unit) is None or (then := original.counts.get(unit)) == batch.counts[unit]:
            return self._totals.divided(*term)
        self._say("training_step changes the labels, but a micro-batch is weighted by those that were collated.")
        mean = term.total / batch.counts[unit]
        return mean / self._micro_batches if not then else self._totals.divided(mean * then, unit)

    def _say(self, cause: str, advice: str = "") -> None:
        if self._micro_batches > 1 and cause not in self._said and overridden(self._trainer, "training_step"):
            self._said.add(cause)
            log.warning(f"{cause} So the step may depend on how it is split.{advice}")

    @cached_property
    def _is_sharded(self) -> bool:
        return needs_all_ranks(self._plain.model)


class Stepping(Waiting):
    """Wraps a `Parallel`, and leaves it to `OwnStep` to make a micro-batch's passes with that."""

    def __init__(self, inner: Parallel, exchange: Exchange, step: OwnStep) -> None:
        super().__init__(inner, exchange)
        self._step, self._waits = step, True

    def turns(self, batches: list[MicroBatch], split: Splitter, *, pauses: bool) -> list[Turn]:
        self._step.begin(batches, self.inner)
        turns = self.inner.turns(batches, split, pauses=True)
        self._coming = iter(turns)
        return turns

    def differentiate(self, forward: Forward, backward: Backward, *, is_last: bool) -> None:
        self._step.take(next(self._coming), forward, backward, is_last=is_last)
