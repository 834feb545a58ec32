"""Trying a user's loss function before step 1, and checking the columns that it reads."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from truestep.data.encoding.statistics import DataStatistics
from truestep.data.examples import Example, sequences_of
from truestep.data.sets import ExampleSet
from truestep.errors import InputError, suggestion
from truestep.losses.preference import Answers
from truestep.losses.tokens import Tokens
from truestep.randomness import isolated
from truestep.scoring.scores import TokenScores
from truestep.tasks.sequences.objective import MissingColumn, Scored, SequenceObjective

log = logging.getLogger(__name__)

_ROWS_TRIED = 4


def dry_run(objective: SequenceObjective[Any], examples: ExampleSet, *, warns: bool) -> set[str]:
    """Call the user's losses on made-up scores, with no pass of the model. Returns the columns that they read."""
    rows = [row for example in examples.sample(_ROWS_TRIED) for row in example.unpacked()][:_ROWS_TRIED]
    whole = _made_up(objective, rows)
    try:
        with isolated(objective.scorer.precision.device), torch.enable_grad():
            together = objective.user_losses(whole)
            alone = [objective.user_losses(_made_up(objective, [row])) for row in rows] if warns else []
    except MissingColumn as missing:  # `check_columns` can say more about it
        return {*whole.columns, missing.name}
    except Exception as error:
        if isinstance(error, InputError) or isinstance(getattr(error, "obj", None), Tokens | Answers):
            raise
        if warns:  # the made-up scores may be to blame; if not, step 1 raises it too
            log.warning(f"loss_type could not be checked before step 1: on made-up scores it raised {error!r:.200}.")
        return set(whole.columns)
    apart = map(torch.cat, zip(*alone, strict=True))
    if not all(
        torch.allclose(*pair, rtol=1e-4, atol=1e-5, equal_nan=True) for pair in zip(together, apart, strict=False)
    ):
        log.warning(
            "loss_type gives an example another loss alone than among others, or it is random. "
            "So a step depends on how it is split."
        )
    return set(whole.columns)


def check_columns(columns: Collection[str], name: str, statistics: DataStatistics | None) -> None:
    """Require a number in each of the columns, in every row of the dataset `name`, and name the numbers left unread."""
    if statistics is None:
        return
    for column in sorted(columns):
        if problem := statistics.not_numbers.get(column):
            raise InputError(f"{problem}. The loss reads that column.")
        if column not in statistics.numbers:
            hint = suggestion(str(column), [*statistics.numbers, *statistics.not_numbers])
            raise InputError(f"The loss reads the column {column!r}, which the first row of {name} lacks.{hint}")
    if statistics.defers_numbers:
        statistics.defers_numbers = False
        statistics.tell_unused(name, lambda column: column in statistics.numbers and column not in columns)


def _made_up(objective: SequenceObjective[Any], examples: Sequence[Example]) -> Scored[TokenScores]:
    """Derive scores from each token's id and position, so that they are the same in any company."""
    keys = np.concatenate([it.ids[it.targets] + 3 * it.targets for it in sequences_of(examples)])
    values = torch.tensor(0.1 + keys % 29 / 10, dtype=torch.float32, device=objective.scorer.precision.device)
    values.requires_grad_()
    scores = TokenScores(-values, values.cos() + 1.5, *values.new_zeros(3, len(keys)))
    return Scored(examples, scores, -values.detach().sqrt() if objective.reference else None)
