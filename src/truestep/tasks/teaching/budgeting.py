"""The plan for memory, with a teacher."""

from dataclasses import replace
from functools import cached_property

from torch import nn

from truestep.engine.footprint import Growth
from truestep.parallel.placing import buffer_bytes, needs_all_ranks
from truestep.tasks.policy.budgeting import BudgetingWithCompletions
from truestep.tasks.sequences.budgeting import Budgeting
from truestep.tasks.teaching.objective import DistillationObjective


class BudgetingWithTeacher(Budgeting):
    """Adds the teacher's pass. Its weights are in place by now, so the free memory is what they leave."""

    objective: DistillationObjective

    def _bytes(self, tokens: int, plain: Growth, kept: Growth | None = None) -> float:
        teacher = self._of_the_teacher
        model, head = teacher.scorer.model, teacher.scorer.head
        width = head.vocabulary_size if isinstance(head.module, nn.Identity) else teacher._config.hidden_size
        held: float = 4 * width * tokens + (teacher._copies if kept in (None, plain) else 0)
        if needs_all_ranks(model):
            held += buffer_bytes(model, self.processes, teacher._tables, teacher._layers)
        # It runs before the student, and has one layer's activations at a time.
        its_pass = self._fixed + tokens * 16 * max([width, *map(max, teacher._matrices)])
        return held + max(super()._bytes(tokens, plain, kept), its_pass)

    @cached_property
    def _of_the_teacher(self) -> Budgeting:
        assert self.objective.teacher
        return replace(self, objective=replace(self.objective, scorer=self.objective.teacher))


class BudgetingWithSamples(BudgetingWithTeacher, BudgetingWithCompletions):
    """Also allows for what the student adds to each prompt."""

    @cached_property
    def _longest(self) -> int:
        return min(filter(None, [super()._longest, self.args._sampled_length]))
