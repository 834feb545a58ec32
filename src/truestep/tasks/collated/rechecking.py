"""Checks a foreign loss on real steps, since the few rows of a probe prove nothing about the others."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from truestep.config.training import TrainingArguments
from truestep.distributed.base import Processes
from truestep.engine.loader import Work
from truestep.errors import InputError
from truestep.models.precision import is_coarse
from truestep.objective import MicroBatch
from truestep.randomness import seeded
from truestep.tasks.collated.collation import Collation, consecutive
from truestep.tasks.collated.measuring import COUPLED, Averaging, Mean, means_to_try
from truestep.tasks.collated.objective import ModelLoss
from truestep.tasks.collated.traits import Trait, traits_of
from truestep.tasks.collated.trials import Trials, Unmeasurable, attempt

log = logging.getLogger(__name__)

_PASSES_BETWEEN = 60  # of training, for each pass of a check, which keeps the cost under 2%
_FP32_IS_SLOWER = 8  # than autocast, allowing for the backward pass that a check mostly skips
_CHECKS_AHEAD = 2  # how many may be made early, for steps that hold something new
_LEAST_ROWS = 8
_FLOOR = 0.1  # of the first loss and gradient; near 0, rounding would be a large share of them


@dataclass
class Rechecks:
    """Decides which steps to check, alike on all ranks, and checks them before they are taken."""

    objective: ModelLoss
    averaging: Averaging
    args: TrainingArguments
    processes: Processes
    is_known: bool
    """A known loss is not checked, until the user alters the model."""
    seen: set[Trait]
    due: int = 1
    failure: str | None = None
    """The warning of a check that has failed, after which there are no more."""
    is_news: bool = False
    """Whether the objective has yet to follow that failure."""
    _trials: Trials | None = None

    @property
    def interval(self) -> int:
        """The steps between checks. It is worked out and not timed, so that a resumed run checks the same steps."""
        batches = math.ceil(self.args._step_size / self._batch_size)
        passes = 3 * self._batches_checked(batches) / math.ceil(batches / self.processes.size)
        return math.ceil(passes * _PASSES_BETWEEN * (_FP32_IS_SLOWER if self.objective.precision.autocast_dtype else 1))

    def is_wanted(self, number: int, work: Work, alterations: list[str]) -> bool:
        """Tell whether a check is due, or can be afforded early for a step or a model that has something new."""
        is_too_small = work.example_count < 4 and work.example_count <= self._batch_size
        if self.failure or is_too_small or self.due - number > _CHECKS_AHEAD * self.interval:
            return False
        news = set[Trait](("alteration", name) for name in alterations) - self.seen
        if not self.is_known:
            news = news.union(*map(self._news, work.batches))
        news = news.union(*self.processes.gather("the traits of a step", news))
        self.is_known &= not news
        self.seen |= {it for it in news if it[0] == "alteration"}
        return not self.is_known and (number >= self.due or bool(news))

    def check(self, number: int, rows: list[Any]) -> None:
        """Compare the user's micro-batches with other groupings of their rows. A mismatch changes `averaging`."""
        found, traits = None, set[Trait]()
        self.due = max(self.due, number) + self.interval
        with suppress(Unmeasurable, InputError):  # the step itself raises whatever is not the check's own doing
            rows, traits = attempt(partial(self._chosen, rows), self._batch_size)
            found = attempt(partial(self._mismatch, rows), self._batch_size)
        found, traits = self.processes.from_main("a check of the loss", lambda: (found, traits))
        self.seen |= traits
        if found:
            gap, mean = found
            earlier = " Earlier steps may have been affected." if number > 1 else ""
            cause = "This loss is a weighted mean, which the first trials did not show" if mean.weights else COUPLED
            warning = (
                f"{cause}: grouped in another way, step {number} was off by {gap:.2%}. From that step on, your "
                f"micro-batches are kept as they are, and weighted as if it averaged over {mean}.{earlier}"
            )
            self._go_back(warning, gap, mean)

    def state_dict(self) -> dict[str, Any]:
        verdict = {"failure": self.failure, "gap": self.averaging.gap, "mean": list(self.averaging.mean)}
        return {"due": self.due, "seen": list(self.seen), **verdict}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.due, self.seen = state["due"], set(state["seen"])
        if state["failure"]:
            self._go_back(state["failure"], state["gap"], Mean(*state["mean"]))

    def _go_back(self, warning: str, gap: float, mean: Mean) -> None:
        self.averaging = replace(self.averaging, mean=mean, exact=False, gap=gap, collated_together=False)
        self.failure, self.is_news = warning, True
        log.warning(warning)

    @property
    def _split(self) -> Collation:
        return self.objective.splitter

    @property
    def _batch_size(self) -> int:
        return self.args.per_device_train_batch_size

    def _news(self, batch: MicroBatch) -> set[Trait]:
        return traits_of(batch.inputs, self._split.label_names) - self.seen

    def _batches_checked(self, batches: int) -> int:
        """Count about one rank's share of a step, since all ranks check the same rows."""
        return min(batches, max(2, math.ceil(_LEAST_ROWS / self._batch_size), math.ceil(batches / self.processes.size)))

    def _chosen(self, rows: list[Any]) -> tuple[list[Any], set[Trait]]:
        """Pick some of the user's micro-batches, first those with new traits. Also return all the new traits."""
        batches = [[rows[place] for place in places] for places in consecutive(len(rows), self._batch_size)]
        with seeded(0):
            news = [self._news(self._split.collate(batch)) for batch in batches]
        picked = sorted(range(len(batches)), key=lambda it: not news[it])[: self._batches_checked(len(batches))]
        return [row for number in sorted(picked) for row in batches[number]], set().union(*news)

    def _mismatch(self, rows: list[Any]) -> tuple[float, Mean] | None:
        """Return the gap if the grouping matters, with the way of averaging to go on with."""
        # Half precision rounds differently under other padding, which is not what is looked for here.
        split = replace(self._split, together=self._split.together or is_coarse(self.objective.model))
        users, *others = split.grouped(rows, self._groupings(rows))
        if (trials := self._trials or Trials(self.objective).without_noise(users[0])) is None:
            return None
        self._trials, (loss, gradient) = trials, self.averaging.sizes or (0, 0)

        def gap_under(mean: Mean, groupings: list[list[MicroBatch]]) -> float:
            weighted, floors = trials.changed(**mean._asdict()), (_FLOOR * loss, _FLOOR * gradient)
            if not math.isfinite((expected := weighted.run(users)).loss):
                raise Unmeasurable("it is not finite")
            return max(trials.gap(weighted.run(batches), expected, floors) for batches in groupings)

        mean, tolerance = self.averaging.mean, trials.tolerance
        if (gap := gap_under(mean, others)) <= tolerance or gap <= 10 * gap_under(mean, [users]):
            return None  # the second, if the loss has turned random
        # The probe's rows may have had equal weights, and then could not tell a weighted mean from a plain one.
        weighted = [it for it in means_to_try(mean, users[0], split.weights) if it.weights]
        weighted = weighted if self.args.loss_averages_over == "auto" else []
        fitting = (it for it in weighted if it != mean and gap_under(it, others) <= min(tolerance, gap / 10))
        return gap, next(fitting, Mean(mean.unit))

    def _groupings(self, rows: list[Any]) -> list[list[list[int]]]:
        """List the user's micro-batches, rows that those keep apart, and rows of like length as training takes them."""
        count, size = len(rows), self._batch_size
        users = consecutive(count, size)
        if size == 1 or size >= count:  # there is no other grouping of that size
            return [users, consecutive(count, 2 if size == 1 else math.ceil(count / 2))]
        across = sorted(range(count), key=lambda place: place % size)
        orders = [across, *([order] if (order := self._split.by_length(rows)) != list(range(count)) else [])]
        return [users, *([[order[place] for place in places] for places in users] for order in orders)]
