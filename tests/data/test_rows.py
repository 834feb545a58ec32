import json
from pathlib import Path

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.data import examples_of, prepared
from support.runs import history, trainer
from support.text import assistant, rows, user
from truestep import InputError
from truestep.data.holdout import hold_out
from truestep.data.reading.tables import read_table
from truestep.data.sampling import StepOrder


def test_a_list_a_dataset_and_a_file_train_alike():
    data = rows("messages", 6)
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, data)))
    runs = [
        trainer("sft", source) for source in (data, datasets.Dataset.from_list(data), "rows.jsonl", Path("rows.jsonl"))
    ]
    assert len({run.train().training_loss for run in runs}) == 1


@pytest.mark.parametrize(
    ("objective", "bad_row", "message"),
    [
        ("sft", {"messages": "why"}, "field 'messages' must be a list of messages, not 'why'"),
        ("sft", {"messages": [user("why"), {"role": "assistant"}]}, r"field 'messages\[1\].content' must be text"),
        ("sft", {"messages": [{"speaker": "human", "value": "why"}]}, r"field 'messages\[0\]' must be a message"),
        ("sft", {"messages": [assistant("no") | {"weight": -1}]}, r"field 'messages\[0\].weight' must be a number"),
        ("sft", {"messages": [user([{"type": "image_url"}])]}, "field .* has a part of type 'image_url'"),
        ("sft", {"messages": [user("\ud83d"), assistant("no")]}, r"field 'messages\[0\].content' holds half of a"),
        ("sft", {"text": "why"}, "field 'messages' is missing"),
        ("dpo", {"prompt": "why", "chosen": "yes"}, "field 'rejected' is missing"),
        ("dpo", {"prompt": "why", "chosen": None, "rejected": "no"}, "field 'chosen' is null"),
        ("dpo", {"chosen": "the fox", "rejected": "the hill"}, "field 'prompt' is missing"),
        ("dpo", {"prompt": "why", "chosen": 5, "rejected": "no"}, "field 'chosen' must be text, not 5"),
        ("dpo", {"prompt": [user("why")], "chosen": "yes", "rejected": "no"}, "field 'chosen' must be a list of"),
    ],
)
def test_a_row_of_the_wrong_shape_is_named_with_its_file_and_field(objective, bad_row, message):
    good = rows("messages" if objective == "sft" else "pair", 2)
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, [*good, bad_row, *good])))
    with pytest.raises(InputError, match=rf"^rows.jsonl, row 3 \(line 3\): {message}"):
        trainer(objective, "rows.jsonl")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "train_dataset is empty"),
        ("missing.jsonl", "missing.jsonl does not exist"),
        ({"train": []}, "Pass one split"),
        (iter([{"text": "fox"}]), "must be a list of dicts"),
        ([{"riddle": "why"}], r"have the fields \['riddle'\], and need one of: input_ids; prompt \+ completion"),
        ([{"prompt": "why"}], "row 1 .*field 'completion' is missing"),
        ([{"text": 1}] * 9, "(?s)^9 rows cannot be read as text:.*row 5 .*and 4 more\nThat is every row"),
        ([{"input_ids": [4, 400]}], "token id 400 is outside the 400 tokens"),
        ([{"input_ids": [4, 5, 6], "labels": [5, 6, -100]}], "field 'labels' must hold the token"),
        ([{"input_ids": [4, 5], "labels": [4]}], "field 'labels' has 1 entries"),
        ([{"messages": [user("why")]}], "none of its 1 rows has a token to train"),
    ],
)
def test_unusable_data_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        trainer("sft", data)


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_cut_and_dropped_rows_are_counted_and_leave_no_nan(said, objective):
    def row(prompt_length, answer_length):
        prompt, answer = "the" + " fox" * (prompt_length - 1), " rain" * answer_length
        return {"prompt": prompt, "completion": answer, "chosen": answer, "rejected": " no"}

    run = trainer(objective, [row(4, 3), row(4, 40), row(20, 3)], max_length=16, per_device_train_batch_size=1)
    run.train()
    assert [0 < loss < 20 for loss in history(run)] == [True, True]
    assert "Cut 1 row to max_length=16: train_dataset, row 2" in said()
    assert "Dropped 1 row with no token to train within max_length=16: train_dataset, row 3" in said()


@given(st.integers(1, 40), st.integers(1, 9), st.integers(0, 2**32 - 1), st.integers(0, 5))
def test_an_epoch_holds_each_example_once(count, step_size, seed, epoch):
    order = StepOrder(count, step_size, seed)
    steps = [order.indices(epoch, position) for position in range(order.steps_per_epoch)]
    assert sorted(index for step in steps for index in step) == list(range(count))
    assert all(len(step) == step_size for step in steps[:-1])


def test_the_order_depends_on_seed_and_epoch_and_on_nothing_else():
    orders = [tuple(StepOrder(30, 30, seed).indices(epoch, 0)) for seed, epoch in [(0, 0), (0, 1), (1, 0), (0, 0)]]
    assert len(set(orders)) == 3
    assert orders[0] == orders[3]


def split_rows(data, fraction, seed):
    sides = hold_out(read_table(data, "rows"), fraction, seed)
    return [[data[example.row - 1] for example in examples_of(prepared(side))] for side in sides]


@pytest.mark.parametrize("names", [("prompt", "completion"), ("Question", "Answer")])
def test_held_out_rows_share_no_prompt_with_the_rest(names):
    data = [dict(zip(names, (f"q{n % 20}", f"a{n}"), strict=True)) for n in range(60)]
    kept, held = split_rows(data, 0.25, seed=0)
    assert (len(kept), len(held)) == (45, 15)
    assert not {row[names[0]] for row in kept} & {row[names[0]] for row in held}
    assert held != split_rows(data, 0.25, seed=1)[1]


@pytest.mark.parametrize("seed", range(4))
def test_a_prompt_that_most_rows_share_is_not_held_out(seed):
    data = [{"prompt": f"q{min(n, 5)}", "completion": f"a{n}"} for n in range(100)]
    assert 0 < len(split_rows(data, 0.1, seed)[1]) <= 10
