"""Trying a user's loss function before step 1, and checking the columns that it reads."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from truestep.data.encoding.statistics import DataStatistics
from truestep.data.examples import Example, sequences_of
from truestep.errors import InputError, suggestion
from truestep.randomness import isolated
from truestep.scoring.scores import TokenScores
from truestep.tasks.sequences.objective import MissingColumn, Scored, SequenceObjective

log = logging.getLogger(__name__)


def rehearse(objective: SequenceObjective[Any], examples: Sequence[Example], *, warns: bool) -> set[str]:
    """Call the user's losses on made-up scores, with no pass of the model. Returns the columns that they read."""
    rows = [row for example in examples for row in example.unpacked()][: len(examples)]
    whole = _made_up(objective, rows)
    try:
        with isolated(objective.scorer.precision.device), torch.enable_grad():
            together = objective.own_losses(whole)
            alone = [objective.own_losses(_made_up(objective, [row])) for row in rows] if warns and together else []
    except MissingColumn as missing:  # `check_columns` can say more about it
        return {*whole.columns, missing.name}
    except InputError:
        raise
    except Exception:  # the made-up scores may be to blame; if not, step 1 raises it too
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


def check_columns(columns: Collection[str], name: str, statistics: DataStatistics) -> None:
    """Require a number in each of the columns, in every row of the dataset `name`."""
    for column in sorted(columns):
        if problem := statistics.not_numbers.get(column):
            raise InputError(f"{problem}. loss_type reads that column.")
        if column not in statistics.numbers:
            hint = suggestion(str(column), [*statistics.numbers, *statistics.not_numbers])
            raise InputError(f"loss_type reads the column {column!r}, which the first row of {name} lacks.{hint}")


def _made_up(objective: SequenceObjective[Any], examples: Sequence[Example]) -> Scored[TokenScores]:
    """Derive scores from each token's id and position, so that they are the same in any company."""
    keys = np.concatenate([it.ids[it.targets] + 3 * it.targets for it in sequences_of(examples)])
    values = torch.tensor(0.1 + keys % 29 / 10, dtype=torch.float32, device=objective.scorer.precision.device)
    values.requires_grad_()
    scores = TokenScores(-values, values.cos() + 1.5, *values.new_zeros(3, len(keys)))
    return Scored(examples, scores, -values.detach().sqrt() if objective.reference else None)
