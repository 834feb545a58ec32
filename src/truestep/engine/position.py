"""Where a run is, and its running totals: what the loop needs in order to go on."""

from dataclasses import dataclass, field
from typing import Any

from truestep.engine.step import StepResult
from truestep.engine.totals import Means


@dataclass
class Position:
    """A run's place in its data, and its running totals. The fields' names are part of the checkpoint format."""

    epoch: int = 0
    steps_in_epoch: int = 0
    is_in_epoch: bool = False
    """Whether the end of the epoch, with what is due then, is still to come."""
    owed: list[str] = field(default_factory=list)
    """Control flags that were set but not yet acted on."""
    has_changed: bool = False
    """Whether the run was ever resumed with other data or another batch."""
    examples_seen: int = 0
    skipped_steps: int = 0
    seconds: float = 0.0
    latest: dict[str, float] = field(default_factory=dict)
    since_log: Means = field(default_factory=Means)
    whole_run: Means = field(default_factory=Means)

    def count(self, result: StepResult, examples: int) -> None:
        self.steps_in_epoch += 1
        self.examples_seen += examples
        self.skipped_steps += result.is_skipped
        self.latest = {"grad_norm": result.grad_norm, "learning_rate": result.learning_rate}
        if (loss := result.totals.loss) is not None:
            self.since_log.add("loss", loss, 1)
            self.whole_run.add("loss", loss, 1)
        self.since_log.merge(result.totals.metrics)

    def as_plain(self) -> dict[str, Any]:
        return {name: it.as_plain() if isinstance(it, Means) else it for name, it in vars(self).items()}

    @staticmethod
    def of(plain: dict[str, Any]) -> "Position":
        means: dict[str, Any] = {name: Means.of(plain[name]) for name in ("since_log", "whole_run")}
        return Position(**plain | means)
