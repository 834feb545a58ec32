"""The objective of distillation."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from truestep.config.distillation import DistillationConfig
from truestep.losses.distillation import generalized_jsd
from truestep.objective import MicroBatch, Sums, Term, summed
from truestep.parallel.placing import between_steps, open_for_inference
from truestep.scoring.divergence_head import DivergenceHead, Divergences
from truestep.scoring.planner import SequenceBatch
from truestep.scoring.scorer import Routing, Scorer
from truestep.scoring.teacher import TeacherStates
from truestep.tasks.sequences.objective import MissingColumn, Scored, SequenceObjective
from truestep.tasks.teaching.samples import SplitterWithFigures


@dataclass(frozen=True)
class DistillationObjective(SequenceObjective[DistillationConfig]):
    """Runs the teacher on each micro-batch, and then the student."""

    teacher: Scorer | None = None
    taught: TeacherStates | None = None
    """The teacher's states, where it has read the sequences already."""

    def loss(self, batch: Scored[Divergences]) -> Sums:
        loss = Term(batch.scores.totals.sum(), "label_tokens")
        return Sums({"loss": loss}, {"entropy": summed(batch.scores.entropies)})

    @property
    def head(self) -> DivergenceHead:
        return DivergenceHead(self.scorer.head, self.taught, self.args.beta, self.args.temperature, generalized_jsd)

    @property
    def splitter(self) -> SplitterWithFigures:
        return SplitterWithFigures(**vars(replace(super().splitter, keeps_examples_whole=False)))

    @contextmanager
    def forward(self, batch: MicroBatch) -> Iterator[Sums]:
        assert self.teacher
        with between_steps(self.teacher.model):
            open_for_inference(self.teacher.model)  # its head runs beside the student's
            # The plan for memory is for the student's tokens, of which the teacher's layout may make many more.
            taught = self.taught or TeacherStates.of(self.teacher, batch.inputs.examples, batch.inputs.size)
            with SequenceObjective.forward(replace(self, taught=taught), batch) as sums:
                yield sums

    def score(self, batch: SequenceBatch, head: Any) -> tuple[Scored[Any], list[Routing]]:
        """Give the head the rows' weights, which it needs before it makes its gradient."""
        if (name := self.args.weight_column) and not batch.is_filler:
            if lacking := next((it for it in batch.examples if name not in it.fields), None):
                raise MissingColumn(name, lacking)
            head = replace(head, weights={it: row.fields[name] for row in batch.examples for it in row.sequences})
        return super().score(batch, head)
