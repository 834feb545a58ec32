"""A frozen teacher's pass over some examples, of which only the input of its head is kept."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from truestep.data.examples import Example, TokenSequence
from truestep.models.casts import cast, compute_dtype
from truestep.models.devices import sent_to
from truestep.models.modes import in_mode
from truestep.scoring.in_place import is_plain
from truestep.scoring.planner import Budget
from truestep.scoring.products import linear
from truestep.scoring.scorer import Scorer
from truestep.scoring.scores import joined


@dataclass(frozen=True)
class TeacherStates:
    """The teacher's hidden states before the trained tokens. A place that sequences share has one row."""

    teacher: Scorer
    states: Tensor
    rows: dict[TokenSequence, NDArray[np.int64]]
    """For each sequence, the row of each trained token."""

    @staticmethod
    def of(teacher: Scorer, examples: Sequence[Example], most: int) -> "TeacherStates":
        """Run the teacher in its own layout, without gradients or dropout, on at `most` so many tokens at a time."""
        batches, parts = teacher.planner.plan(examples, Budget(most)), []
        with torch.no_grad(), in_mode(teacher.model, training=False):
            for batch in batches:
                with teacher.ready_for(batch):
                    parts.append(teacher(batch, _StatesHead())[0])
        states, rows_in_pass, row_counts, token_counts = joined(parts)
        rows = rows_in_pass + (row_counts.cumsum(0) - row_counts).repeat_interleave(token_counts)
        sequences = [sequence for batch in batches for sequence in batch.sequences]
        by_sequence = zip(sequences, rows.split([it.trained_count for it in sequences]), strict=True)
        return TeacherStates(teacher, states, {sequence: its.numpy() for sequence, its in by_sequence})

    def head(self, width: int, students_dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """Make the function from some rows' numbers to the first `width` of the head's outputs."""
        module: Any = self.teacher.head.module
        if is_plain(module, nn.Linear):
            dtype = torch.promote_types(compute_dtype(module.weight), students_dtype)
            weights = [cast(it, dtype)[:width] for it in (module.weight, module.bias) if it is not None]
            return torch.no_grad()(lambda rows: linear(self.states[rows].to(dtype), *weights))

        def called(rows: Tensor) -> Tensor:
            with torch.no_grad(), in_mode(module, training=False), self.teacher.precision.autocast():
                return module(self.states[rows][None])[0, :, :width]

        return called


class _Picked(NamedTuple):
    """The states of some passes. The rest is on the host."""

    states: Tensor
    rows: Tensor
    """For each trained token, its row among those of its pass."""
    row_counts: Tensor
    token_counts: Tensor


class _StatesHead:
    reads_every_token = False

    def __call__(
        self, states: Tensor, sequences: Sequence[TokenSequence], places: Sequence[NDArray[np.int64]]
    ) -> _Picked:
        needed, rows = np.unique(places_before_targets(sequences, places), return_inverse=True)
        picked = states.index_select(0, sent_to(states.device, needed))
        return _Picked(picked, torch.from_numpy(rows), *torch.tensor([[len(needed)], [len(rows)]], device="cpu"))


def places_before_targets(sequences: Sequence[TokenSequence], places: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    """List, for each trained token, the place of the state that predicts it."""
    return np.concatenate([at[sequence.targets - 1] for sequence, at in zip(sequences, places, strict=True)])
