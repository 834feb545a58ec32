"""Examples as the padded rows that collators, and losses that read logits, expect."""

from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from truestep.data.examples import IGNORED_LABEL, Example


def labelled_rows(example: Example) -> list[dict[str, Any]]:
    rows = []
    for sequence in example.sequences:
        labels = np.full(len(sequence), IGNORED_LABEL)
        labels[sequence.targets] = sequence.ids[sequence.targets]
        columns = {name: value for name, value in (example.source or {}).items() if name != "attention_mask"}
        rows.append(columns | {"input_ids": sequence.ids.tolist(), "labels": labels.tolist()})
    return rows


def pad_rows(rows: list[dict[str, Any]], pad_token_id: int) -> dict[str, torch.Tensor]:
    def padded(lists: list[list[int]], value: int) -> torch.Tensor:
        return pad_sequence([torch.tensor(values) for values in lists], batch_first=True, padding_value=value)

    return {
        "input_ids": padded([row["input_ids"] for row in rows], pad_token_id),
        "attention_mask": padded([[1] * len(row["input_ids"]) for row in rows], 0),
        "labels": padded([row["labels"] for row in rows], IGNORED_LABEL),
    }
