"""The logits that `compute_metrics` and `predict` get in KTO. As in TRL, they take a pass of their own."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from truestep.data.examples import Example
from truestep.data.sets import ExampleSet
from truestep.predictions.buffer import Prediction
from truestep.tasks.base import Options
from truestep.tasks.collated.collation import Collation
from truestep.tasks.collated.objective import ModelLoss
from truestep.tasks.collated.task import CollatedTask


class Logits(CollatedTask):
    """Runs the model on padded rows with no loss. Their labels are their tokens."""

    def collation(self) -> Collation:
        return Collation(partial(_padded, self.pad_token_id), _rows_of, ())

    def prediction(self, ignore_keys: Sequence[str] | None, options: Options) -> Prediction:
        return replace(super().prediction(ignore_keys, options), label_names=["input_ids"])

    def _eval_objective(self, examples: ExampleSet, needs_labels: bool) -> ModelLoss:
        return self.unmeasured(needs_labels=True)  # which the batches lack, so that only the model runs


def _rows_of(example: Example) -> list[Any]:
    return [{"input_ids": example.sequences[0].ids}]


def _padded(pad_token_id: int, rows: list[Any]) -> dict[str, Tensor]:
    ids = [torch.tensor(row["input_ids"]).long() for row in rows]
    return {
        "input_ids": pad_sequence(ids, batch_first=True, padding_value=pad_token_id),
        "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
    }
