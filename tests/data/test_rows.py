import json
from pathlib import Path

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.runs import history, trainer
from support.text import assistant, rows, user
from truestep import InputError
from truestep.data.holdout import hold_out
from truestep.data.order import StepOrder
from truestep.data.rows import read_table

RECORDS = [{"text": "42"}, {"text": "null"}, {"text": "2024-01-02"}, {"text": "café \u2028 naïve", "extra": [1]}]
JSON_LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)


def read(content):
    Path("rows.json").write_bytes(content)
    return [row.fields for row in read_table("rows.json", "data").rows]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        JSON_LINES,
        JSON_LINES.replace("\n", "\r\n\r\n") + "\r\n",
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    ],
)
def test_json_reads_back_as_written(text, encoding):
    assert read(text.encode(encoding)) == RECORDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "rows.json is empty"),
        (b"[]", "rows.json is empty"),
        (b'{"text": "a"}\n\n{"text": b}\n', r"rows.json, line 3, column 10: not valid JSON"),
        (b'{"text": "a"}\n{"text": "b"\n{"text": "c"}\n', "in the row that starts on line 2"),
        (b'{"text": "a"}\n\n"b"\n', r"rows.json, row 2 \(line 3\): a row must have named fields"),
        (b'{"text": "a"}\n{"text": "b", "text": "c"}', "line 2: field 'text' appears twice"),
        (b'{"text": "a"}\n{"text": "caf\xe9"}', "line 2: this is not utf-8"),
        (b"[" * 100_000, "starts on line 1"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_with_its_place(content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@given(st.binary(max_size=40) | st.text('{}[]":,a1 \n', max_size=30).map(str.encode))
def test_any_bytes_give_rows_or_a_clean_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_bytes(content)
    try:
        table = read_table(path, "data")
    except InputError as error:
        table, message = None, str(error)
    assert table.rows if table else str(path) in message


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
        ("sft", {"messages": [{"from": "human", "value": "why"}]}, r"field 'messages\[0\]' must be a message"),
        (
            "sft",
            {"messages": [{"role": "Assistant", "content": "no"}]},
            r"field 'messages\[0\].role' must be 'assistant'",
        ),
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
    with pytest.raises(InputError, match=f"^rows.jsonl, row 3: {message}"):
        trainer(objective, "rows.jsonl")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "train_dataset is empty"),
        ("missing.jsonl", "missing.jsonl does not exist"),
        ({"train": []}, "Pass one split"),
        (iter([{"text": "fox"}]), "must be a list of dicts"),
        ([{"question": "why"}], r"have the fields \['question'\], and need one of: input_ids; prompt \+ completion"),
        ([{"prompt": "why"}], "row 1 .*field 'completion' is missing"),
        ([{"text": 1}] * 9, "(?s)^9 rows cannot be read as text:.*row 5 .*and 4 more$"),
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


def test_held_out_rows_share_no_prompt_with_the_rest():
    table = read_table([{"prompt": f"q{n % 20}", "completion": f"a{n}"} for n in range(60)], "rows")
    kept, held = ([row.fields for row in part.rows] for part in hold_out(table, 0.25, seed=0))
    assert (len(kept), len(held)) == (45, 15)
    assert not {row["prompt"] for row in kept} & {row["prompt"] for row in held}
    assert held != [row.fields for row in hold_out(table, 0.25, seed=1)[1].rows]


@pytest.mark.parametrize("seed", range(4))
def test_a_prompt_that_most_rows_share_is_not_held_out(seed):
    table = read_table([{"prompt": f"q{min(n, 5)}", "completion": f"a{n}"} for n in range(100)], "rows")
    assert len(hold_out(table, 0.1, seed)[1].rows) <= 10
