"""Arranges the rewards of a dataset for `compute_metrics` and `predict`."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from truestep.config.reward import RewardConfig
from truestep.data.examples import IGNORED_LABEL, Example, sequences_of
from truestep.predictions.buffer import BatchResult, Prediction, Selection
from truestep.tasks.rewards.objective import comparisons_in, ranks_of, sums_of


def result_of(
    examples: Sequence[Example], rewards: Sequence[list[float]], prediction: Prediction, args: RewardConfig
) -> BatchResult:
    """Make the result of one batch: rewards as [row, answer], and the place of each row's best answer as its label."""
    by_row = list(map(torch.tensor, rewards))
    every = torch.cat(by_row)
    term = sums_of(every, comparisons_in(examples, every, args.weight_column), args).losses.get("loss")
    labels = torch.tensor([int(np.argmin(ranks_of(it))) for it in examples]) if term else None
    inputs = {}
    if "inputs" in prediction.included:
        tokens = _padded([torch.tensor(it.ids).long() for it in sequences_of(examples)])
        inputs["input_ids"] = _padded(tokens.split(list(map(len, by_row))))
    loss = term.total / len(examples) if term else None
    return prediction.keep(inputs, Selection(_padded(by_row), labels, {}), loss, len(examples))


def _padded(rows: Sequence[Tensor]) -> Tensor:
    return pad_sequence(list(rows), batch_first=True, padding_value=IGNORED_LABEL)
