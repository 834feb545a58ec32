"""The objective of every method that scores token sequences. A method adds its loss, and may change the head."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from truestep.config.losses import name_of
from truestep.data.examples import Example, sequences_of
from truestep.distributed.base import Processes
from truestep.errors import InputError
from truestep.models.devices import sent_to
from truestep.models.modes import DropoutSwitch, without_functional_dropout
from truestep.objective import MicroBatch, Sums, Term
from truestep.scoring.head import Head
from truestep.scoring.planner import SequenceBatch
from truestep.scoring.reference.scores import Reference
from truestep.scoring.scorer import Routing, Scorer
from truestep.scoring.scores import Scores
from truestep.tasks.base import Args
from truestep.tasks.router_loss import RouterLoss
from truestep.tasks.sequences.splitter import SequenceSplitter


@dataclass(frozen=True)
class Scored(Generic[Scores]):
    """What a loss reads: whole examples, and the head's scores of their sequences, in order."""

    examples: Sequence[Example]
    scores: Scores
    ref_log_probs: Tensor | None = None
    """One for each trained token, if the task has a reference."""
    columns: dict[str, Tensor] = field(default_factory=dict)
    """The columns that `column` has returned so far."""

    @cached_property
    def lengths(self) -> list[int]:
        """The trained tokens of each sequence."""
        return [sequence.trained_count for sequence in sequences_of(self.examples)]

    def by_sequence(self, token_values: Tensor) -> Tensor:
        """Arrange one value a trained token as [sequence, token], padded with zeros."""
        return pad_sequence(list(token_values.split(self.lengths)), batch_first=True)

    def column(self, name: str) -> Tensor:
        """Read a field of every example."""
        if name not in self.columns:
            if lacking := next((it for it in self.examples if name not in it.fields), None):
                raise MissingColumn(name, lacking)
            like = self.scores[0]
            self.columns[name] = sent_to(like.device, [it.fields[name] for it in self.examples], like.dtype)
        return self.columns[name]


class MissingColumn(InputError):
    def __init__(self, name: str, example: Example) -> None:
        super().__init__(f"{example.origin}: the loss reads the column {name!r}, which has no number here.")
        self.name = name


def checked_losses(losses: object, like: Tensor, function: object, noun: str, *, is_trained: bool = True) -> Tensor:
    """Require that a user's `function` returned one loss a `noun`, as `like` has, with a gradient."""
    subject = f"loss_type: {name_of(function)}"
    if not isinstance(losses, Tensor) or losses.shape != like.shape:
        found = f"one of shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
        raise InputError(
            f"{subject} must return a tensor with one loss a {noun}, of shape {tuple(like.shape)} here, not {found}. "
            "The trainer takes the mean."
        )
    if is_trained and like.requires_grad and not losses.requires_grad:
        raise InputError(f"{subject} has no gradient: it must use the model's scores without detaching them.")
    return losses


@dataclass(frozen=True)
class SequenceObjective(Generic[Args]):
    """Scores a micro-batch of sequences with the model and the head, and hands the result to `loss`."""

    scorer: Scorer
    args: Args
    token_budget: int | None = None
    reference: Reference | None = None
    router_loss: RouterLoss | None = None
    dropout: DropoutSwitch | None = None

    def loss(self, batch: Scored[Any]) -> Sums:
        """Sum each term of the loss over a micro-batch. By default it is the negative log-likelihood."""
        return Sums({"nll": Term(-batch.scores[0].sum(), "label_tokens")})

    def user_losses(self, batch: Scored[Any]) -> list[Tensor]:
        """Call just the loss functions that the user gave, so that they can be tried before step 1."""
        return []

    @property
    def head(self) -> Head[Any]:
        return self.scorer.head

    @property
    def splitter(self) -> SequenceSplitter:
        planner, device = self.scorer.planner, self.scorer.precision.device
        has_workers = bool(getattr(self.args, "dataloader_num_workers", 0))
        images = self.scorer.images if planner.images and has_workers else None
        reading = bool(self.router_loss), self.head.reads_every_token
        return SequenceSplitter(planner, device, self.token_budget, *reading, images=images)

    @property
    def couples_a_step(self) -> bool:
        """Whether `prepare` relates a step's examples to each other, so that an eval set must be one step."""
        return False

    def prepare(self, batches: list[MicroBatch], processes: Processes) -> list[MicroBatch]:
        if self.reference:
            self.reference.ensure([example for batch in batches for example in batch.inputs.examples], processes)
        return batches

    @contextmanager
    def forward(self, batch: MicroBatch) -> Iterator[Sums]:
        with self.scorer.ready_for(batch.inputs), self._without_dropout() if self.dropout else nullcontext():
            scored, routings = self.score(batch.inputs, self.head)
            # A filler has no fields, and a loss need not be finite on it.
            sums = Sums({"filler": Term(scored.scores[0].sum(), None)}) if batch.inputs.is_filler else self.loss(scored)
            if self.router_loss:
                self.router_loss.add_to(sums, routings, "sequences")
            yield sums

    def score(self, batch: SequenceBatch, head: Head[Any]) -> tuple[Scored[Any], list[Routing]]:
        """Run the model and the head, and look up the reference's log-probs."""
        scores, routings = self.scorer(batch, head)
        theirs = None
        if self.reference and not batch.is_filler:
            theirs = sent_to(scores[0].device, self.reference.log_probs(batch.sequences))
        return Scored(batch.examples, scores, theirs), routings

    @contextmanager
    def _without_dropout(self) -> Iterator[None]:
        assert self.dropout
        with self.dropout.off(), without_functional_dropout() if self.scorer.runs_users_code else nullcontext():
            yield
