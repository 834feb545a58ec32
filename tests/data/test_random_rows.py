"""Rows that are random are drawn anew each epoch, or the user is told."""

import copy
import random

import pytest
from datasets import Dataset

from support.runs import ForwardWatcher, trainer
from support.tasks import pad
from support.text import rows, token_rows, tokenizer

SAME_DRAW = "is random, but the rows are tokenised once"


def shuffled(text, rng=random):
    return " ".join(rng.sample(words := text.split(), len(words)))


def transformed(kind="text", column="text", change=shuffled):
    return Dataset.from_list(rows(kind, 4)).with_transform(
        lambda batch: batch | {column: list(map(change, batch[column]))}
    )


class OwnGenerator:
    rng = random.Random(0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"text": shuffled(rows("text", 4)[index]["text"], self.rng)}


def with_dropout():
    it = copy.deepcopy(tokenizer())
    it.backend_tokenizer.model.dropout = 0.2
    return it


@pytest.mark.parametrize(
    ("objective", "make", "source"),
    [
        ("sft", lambda: (transformed(), {}), "its transform"),
        ("dpo", lambda: (transformed("pair", "chosen"), {}), "its transform"),
        ("sft", lambda: (OwnGenerator(), {}), "its transform"),
        ("sft", lambda: (rows("text", 4), {"formatting_func": lambda row: shuffled(row["text"])}), "formatting_func"),
        ("sft", lambda: (rows("text", 4), {"processing_class": with_dropout()}), "the tokenizer's dropout"),
    ],
)
def test_one_draw_for_several_epochs_is_named(said, objective, make, source):
    data, options = make()
    trainer(objective, data, num_train_epochs=2, **options)
    assert f"{source} {SAME_DRAW}" in said()


def test_a_fixed_transform_and_a_single_epoch_are_not(said):
    trainer("sft", transformed(change=str.upper), num_train_epochs=2)
    trainer("sft", rows("text", 4), formatting_func=lambda row: row["text"], max_steps=9)
    trainer("sft", transformed(), max_steps=1)
    assert SAME_DRAW not in said()


@pytest.mark.parametrize("objective", ["sft", "any"])
def test_a_stream_in_sft_and_any_dataset_in_trainer_are_drawn_anew(said, objective):
    def draw(batch):
        return batch | {"input_ids": [random.sample(it, len(it)) for it in batch["input_ids"]]}

    data = Dataset.from_list(token_rows("sft", 1))
    data = data.select_columns("input_ids") if objective == "sft" else data
    if objective == "sft":
        run = trainer("sft", data.to_iterable_dataset().map(draw, batched=True), max_steps=2)
    else:
        run = trainer("any", data.with_transform(draw), max_steps=2, data_collator=pad)
    forwards = ForwardWatcher(run.model)
    run.train()
    first, second = (it["input_ids"].tolist() for it in forwards.calls[-2:])
    assert first != second
    assert SAME_DRAW not in said()
