"""The plan for memory of a method whose examples are prompts, and grow by what is sampled."""

from dataclasses import dataclass
from functools import cached_property

from truestep.tasks.sequences.budgeting import Budgeting

_WITHOUT_A_LIMIT = 1024


@dataclass
class BudgetingWithCompletions(Budgeting):
    @cached_property
    def _longest(self) -> int:
        limit = (self.args.generation_kwargs or {}).get("max_new_tokens", self.args.max_completion_length)
        return super()._longest + (limit or _WITHOUT_A_LIMIT)
