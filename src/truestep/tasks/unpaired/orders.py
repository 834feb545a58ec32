"""Which rows share a step in KTO. The steps are formed once, so the reference scores their mismatched rows once."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from truestep.data.sampling import StepOrder, permutation
from truestep.tasks.unpaired.mismatching import occurrences

_MOST_TOGETHER = 8  # answers to one prompt: more would save little, and leave a step few prompts
_ROWS_UNPAIRED_TOGETHER = 1000  # by TRL, which lists their chosen answers and then their rejected ones


@dataclass(frozen=True, eq=False)
class ByPrompt(StepOrder):
    """Shuffles prompts, each with its answers. Later epochs only reorder the steps, unless `is_redrawn`."""

    prompts: NDArray[np.int64] = field(kw_only=True)
    """A key for each example, equal for those with the same prompt."""
    is_redrawn: bool = field(kw_only=True)
    _rows: dict[int, NDArray[np.int64]] = field(default_factory=dict, kw_only=True)

    def indices(self, epoch: int, position: int) -> list[int]:
        whole_steps, draw = len(self.prompts) // self.step_size, epoch if self.is_redrawn else 0
        if epoch != draw and position < whole_steps:
            position = permutation(whole_steps, self.seed, epoch)[position]
        if draw not in self._rows:
            self._rows.clear()
            self._rows[draw] = self._shuffled(draw)
        return self._rows[draw][position * self.step_size :][: self.step_size].tolist()

    def _shuffled(self, draw: int) -> NDArray[np.int64]:
        rows = permutation(len(self.prompts), self.seed, draw)
        prompts = self.prompts[rows].tolist()
        most = max(1, min(_MOST_TOGETHER, self.step_size // 2))  # so that there is another prompt to mismatch with
        groups: dict[tuple[int, int], int] = {}
        keys = zip(prompts, (count // most for count in occurrences(prompts)), strict=True)
        numbers = [groups.setdefault(key, len(groups)) for key in keys]
        # In the order of their first rows, large groups would come early.
        return rows[np.argsort(permutation(len(groups), self.seed, draw, 1)[numbers], kind="stable")]


@dataclass(frozen=True, eq=False)
class ShuffledOnce(StepOrder):
    """TRL's order: pairs are taken apart, the rows are shuffled as `datasets` does, and every epoch is the same."""

    row_numbers: list[int] = field(kw_only=True)
    """That of each example, which the two of a pair share."""

    def indices(self, epoch: int, position: int) -> list[int]:
        return self.rows[position * self.step_size :][: self.step_size].tolist()

    @cached_property
    def rows(self) -> NDArray[np.int64]:
        blocks = (np.array(self.row_numbers) - 1) // _ROWS_UNPAIRED_TOGETHER
        return np.random.default_rng(self.seed).permutation(np.lexsort([occurrences(self.row_numbers), blocks]))
