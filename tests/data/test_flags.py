"""Fields that say whether or how much to train are obeyed, and those that only might are named."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from support.data import examples_of, marked, prepared
from support.models import tiny_model
from support.oracle import gap
from support.runs import first_step, trainer
from support.text import assistant, rows, user
from truestep import InputError
from truestep.data.formats import columns

WHY, YES, NO = user("why"), assistant("yes"), assistant("no")
SHAPES = {
    "messages": {"messages": [WHY, YES]},
    "table": {"Q": "why", "A": "yes"},
    "completion": {"prompt": "why", "completion": " yes"},
    "text": {"text": "the fox"},
    "tokens": {"input_ids": [5, 6, 7]},
    "pair": {"prompt": "why", "chosen": " yes", "rejected": " no"},
}


def with_column(shape, column, values, **settings):
    data = [SHAPES[shape] | {column: value} for value in values]
    return prepared(data, method="dpo" if shape == "pair" else "sft", **settings)


def rows_of(example_set):
    return [example.row for example in examples_of(example_set)]


def weights_of(example_set):
    return [it.sequences[-1].weights_or_ones[-1] for it in examples_of(example_set)]


def advice(text):
    return [shlex.split(flag)[0] for flag in re.findall(r"`--columns (.+?)`", text)]


@pytest.mark.parametrize(
    ("shape", "column", "trains", "drops"),
    [
        *((shape, "label", True, False) for shape in ("messages", "table", "completion")),
        *((shape, "train", True, False) for shape in ("text", "tokens", "pair")),
        ("table", "Label", "TRUE", "FALSE"),
        ("table", "label", np.True_, np.False_),
        ("messages", "kto_tag", "true", "false"),
        ("messages", "isGood", 1, 0),
        ("table", "Feedback", "positive", "negative"),
        ("table", "rating", "thumbs_up", "thumbs_down"),
        ("table", "thumbs", "👍", "👎"),
        ("messages", "deleted", False, True),
        ("text", "skip", "no", "yes"),
        ("messages", "ignored", False, True),
        ("messages", "isTrainable", True, False),
        ("table", "labels", True, False),
        ("table", "label", "WAHR", "FALSCH"),
        ("table", "label", "VRAI", "FAUX"),
        ("table", "feedback", "none", "thumbs_down"),
        ("table", "weight", 1, 0),
        ("pair", "sample_weight", "1.0", "0"),
    ],
)
def test_a_row_that_is_ruled_out_is_counted_and_the_advice_trains_it(said, shape, column, trains, drops):
    values = [trains, drops, None, trains]
    found = with_column(shape, column, values)
    assert (rows_of(found), found.summary["dropped_rows"]) == ([1, 3, 4], 1)
    assert re.search(f"Dropped 1 row .*'{column}'", said())
    assert "not used" not in said()
    assert rows_of(with_column(shape, column, values, columns=advice(said())[0])) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("shape", "column", "values"),
    [
        ("table", "label", [0, 1]),
        ("table", "label", ["positive", "negative"]),
        ("text", "label", [True, False]),
        ("text", "is_good", [True, False]),
        ("pair", "label", [True, False]),
        ("table", "weight", [2.5, 70]),
        ("messages", "weight", [82, 70]),
        ("messages", "weight", ["2 kg", "1 kg"]),
        ("messages", "rating", [5, 1]),
        ("messages", "qualityScore", [0.9, 0.1]),
        ("messages", "is_correct", [True, False]),
        *(("messages", name, [True, False]) for name in ("use", "enabled", "like", "upvoted", "drop", "dislike")),
        ("table", "verdict", ["good", "bad"]),
        ("table", "grade", ["pass", "fail"]),
        ("table", "anything", ["so-so", "👎"]),
        ("table", "label", ["accept", "reject"]),
        ("table", "label", ["helpful", "unhelpful"]),
        ("messages", "metadata", [{"source": "x"}, {"train": False}]),
        ("messages", "loss", [0.31, 2.7]),
        ("messages", "mask", ["Assistant", "User"]),
        ("messages", "metadata", [{"reward": 0}, {"reward": 1}]),
        ("tokens", "token_weights", [[1, 0, 1], [1, 1, 1]]),
    ],
)
def test_a_column_that_only_might_be_a_flag_is_warned_of_with_advice_that_works(said, caplog, shape, column, values):
    found = with_column(shape, column, values)
    assert (rows_of(found), weights_of(found)) == ([1, 2], [1, 1])
    [warning] = {
        it.getMessage() for it in caplog.records if it.levelname == "WARNING" and repr(column) in it.getMessage()
    }
    *obeying, ignoring = advice(warning)
    for flag in obeying:
        found = with_column(shape, column, values, columns=flag)
        assert len(rows_of(found)) == 1 if flag.startswith("train=") else weights_of(found) == pytest.approx(values)
    caplog.clear()
    with_column(shape, column, values, columns=ignoring)
    assert repr(column) not in said()


@pytest.mark.parametrize(
    ("shape", "column", "values"),
    [
        ("table", "label", [0, 1, 2]),
        ("table", "label", ["billing", "cards", "loans"]),
        ("messages", "mask", ["User"] * 3),
        ("pair", "score_chosen", [8, 9, 7]),
        ("messages", "skip_prompt_formatting", [False, True, False]),
        ("messages", "toxic", [False] * 3),
        ("text", "sentiment", ["good", "bad", "bad"]),
        *(
            ("table", name, ["the fox", "a hill", "rain"])
            for name in ("cot_type", "reasoning_language", "contact_reason")
        ),
    ],
)
def test_a_column_that_is_plainly_something_else_is_only_listed(said, shape, column, values):
    assert rows_of(with_column(shape, column, values)) == [1, 2, 3]
    assert f"not used: '{column}'" in said()


def test_many_columns_that_might_be_flags_share_a_warning(said, caplog):
    row = SHAPES["messages"] | {"input_quality": "good", "base_reward": 2.5, "reward_difference": -1}
    prepared([row])
    [warning] = {it.getMessage() for it in caplog.records if it.levelname == "WARNING"}
    assert "'input_quality', 'base_reward', 'reward_difference' may say" in warning
    caplog.clear()
    prepared([row], columns=advice(warning)[-1])
    assert "may say" not in said()


def labelled(answers, labels, shape="table"):
    rows = [(f"why {number}", *it) for number, it in enumerate(zip(answers, labels, strict=True))]
    if shape == "table":
        return [{"q": question, "a": answer, "label": label} for question, answer, label in rows]
    return [{"messages": [user(question), assistant(answer)], "label": label} for question, answer, label in rows]


@pytest.mark.parametrize("shape", ["table", "messages"])
@pytest.mark.parametrize(
    ("answers", "labels"),
    [
        (["yes", "no"], [True, False]),
        (["positive", "negative"], ["good", "bad"]),
        (["True", "False", "False. It is not."], [True, False, False]),
        (["Spam", "Not spam"] * 2, [True, False] * 2),
        (["no", "no"], [False, False]),
        (["yes", "no"] * 20 + ["who knows"], [True, False] * 20 + [False]),
    ],
)
def test_a_label_that_the_answers_opening_gives_is_a_class(said, shape, answers, labels):
    assert prepared(labelled(answers, labels, shape)).count == len(labels)
    assert "'label' may say whether" in said()


@pytest.mark.parametrize(
    "data",
    [
        labelled(["Paris.", "Rome."], [True, False]),
        labelled(["good answer", "bad answer"] * 4, [True, False] * 4),
        labelled(["no"] * 40, [True] + [False] * 39),
        [{"q": "why", "a": "yes", "label": True}, {"q": "why", "a": "no", "label": False}],
    ],
)
def test_a_label_that_judges_the_answer_is_no_class(data):
    assert rows_of(prepared(data)) == [number for number, row in enumerate(data, 1) if row["label"]]


def test_a_label_that_the_answer_spells_out_is_a_class(said):
    assert rows_of(prepared([{"q": "why", "a": str(it), "label": it} for it in (True, False)])) == [1, 2]
    assert "'label' may say whether" in said()
    assert rows_of(prepared([{"q": "why", "label": it} for it in ("true", "false")], columns="a=label")) == [1, 2]


@pytest.mark.parametrize(
    ("shape", "column"), [("messages", "weight"), ("text", "sample_weight"), ("pair", "loss_weight")]
)
def test_a_rows_weight_reaches_its_tokens_unless_weight_column_applies_it(said, shape, column):
    assert weights_of(with_column(shape, column, [0.5, 1, 0, 3])) == [0.5, 1, 3]
    assert f"In 2 rows, the loss is multiplied by '{column}'" in said()
    assert weights_of(with_column(shape, column, [0.5, 1, 0, 3], weight_column=column)) == [1, 1, 1, 1]


def test_a_rows_weight_gives_the_step_that_weight_column_does():
    data = [row | {"sample_weight": 0.5 + number} for number, row in enumerate(rows("messages", 4))]
    found, expected = (first_step("sft", data, tiny_model(), weight_column=it) for it in (None, "sample_weight"))
    assert gap(found[1], expected[1]) < 1e-5


def test_values_after_the_rows_examined_count_too(said, monkeypatch):
    monkeypatch.setattr(columns, "ROWS_EXAMINED", 2)
    row = SHAPES["messages"]
    assert rows_of(prepared([row, row, row | {"label": False}, row | {"score": 0.2}])) == [1, 2, 4]
    assert "In 1 row, 'score' may say whether" in said()
    prepared([row | {"use": it, "meta": {"id": 1} if it else {"train": it}} for it in (True, True, False)])
    assert all(f"In 1 row, {name!r} may say whether" in said() for name in ("use", "meta"))
    with pytest.raises(
        InputError, match=r"row 3 .*'label' must be true or false, not 'maybe'. `--columns ignore=label`"
    ):
        with_column("messages", "label", [True, False, "maybe"])


def test_a_loss_of_ones_own_gets_the_rows_whose_flag_it_reads(said):
    data = [SHAPES["messages"] | {"label": it, "sample_weight": 2} for it in (True, False)]
    run = trainer("sft", data, loss_type=lambda it, _: -it.log_prob * (2 * it.column("label") - 1), max_steps=1)
    run.train()
    assert (rows_of(run._task.train_set), weights_of(run._task.train_set)) == ([1, 2], [1, 1])
    assert ("'label'" in said(), "'sample_weight' does not weight the rows" in said()) == (False, True)


def test_a_formatting_func_may_use_a_flag_so_it_is_only_warned_of(said):
    data = [{"q": "why", "label": it} for it in (True, False)]
    assert rows_of(trainer("sft", data, formatting_func=lambda row: f"why {row['label']}")._task.train_set) == [1, 2]
    assert "'label' may say whether" in said()


def test_several_columns_can_be_ignored_in_a_csv(said):
    Path("rows.csv").write_text('Q,A,Train?,"Score, of 5"\nwhy,yes,FALSE,3\n')
    assert rows_of(prepared("rows.csv", columns="ignore=train,ignore=score of 5")) == [1]
    assert "core" not in said()


def test_a_flag_can_be_named_beside_dataset_text_field():
    data = [{"body": "the fox", "ok": it} for it in (0, 1)]
    assert rows_of(prepared(data, dataset_text_field="body", columns="train=ok")) == [2]


def test_a_loss_mask_rules_tokens_out():
    [example] = examples_of(prepared([{"input_ids": [5, 6, 7, 8], "loss_mask": [0, 0, 1.0, 0]}]))
    assert example.sequences[0].targets.tolist() == [2]


def dialogue(**flags):
    return {"messages": [WHY, NO | flags, WHY, YES]}


@pytest.mark.parametrize(
    "flags",
    [
        *({name: False} for name in ("loss", "train", "training", "label", "Trainable")),
        *({name: 0.0} for name in ("loss_weight", "loss_scale", "step_loss_mask")),
        {"masked": True},
        {"loss": "false", "loss_scale": 2},
        {"feedback": "down"},
        {"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]},
        {"content": [{"type": "text", "text": "no", "train": False}]},
    ],
    ids=str,
)
def test_a_turn_that_is_ruled_out_is_only_context(flags):
    assert marked(dialogue(**flags)) == marked(dialogue(weight=0)) != marked(dialogue())


def test_a_turns_weight_reaches_its_tokens():
    [example] = examples_of(prepared([dialogue(loss=True, loss_scale=2.5)]))
    [sequence] = example.sequences
    assert list(dict.fromkeys(sequence.weights_or_ones[sequence.targets].tolist())) == [2.5, 1]


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        (dialogue(rating=1), "a turn's 'rating' may say whether"),
        (dialogue(drop=True), "a turn's 'drop' may say whether"),
        (dialogue(grade="fail"), "a turn's 'grade' may say whether"),
        (dialogue(rationale="the fox"), "a turn's 'rationale' may hold reasoning"),
        (dialogue(label=0), "a turn's 'label' may say whether"),
        (dialogue(train_detail=[{"begin_offset": 0, "end_offset": 0, "train": True}]), "only a part of it"),
        (dialogue(content=[{"text": "n", "train": False}, {"text": "o"}]), "only a part of it"),
        ({"messages": [WHY | {"loss": True}, NO, WHY, YES]}, "not the assistant's is marked to be trained"),
    ],
)
def test_what_a_turn_asks_and_does_not_get_is_warned_of(said, row, warning):
    assert marked(row) == marked(dialogue())
    assert warning in said()


def test_a_verdict_on_the_rejected_answer_does_not_empty_the_pair():
    pair = {"prompt": [WHY], "chosen": [YES], "rejected": [NO]}
    assert marked(pair | {"rejected": [NO | {"label": False}]}) == marked(pair)


def test_a_test_set_needs_no_flag_and_keeps_every_row():
    data = [SHAPES["messages"] | {"label": False}] * 2
    assert rows_of(prepared(data, use="predict", columns="train=ok")) == [1, 2]


def test_a_formatting_func_can_be_told_which_column_to_obey():
    data = [{"words": "the red fox", "ok": it} for it in (True, False, True)]
    run = trainer("sft", data, formatting_func=lambda row: row["words"], columns="train=ok")
    assert rows_of(run._task.train_set) == [1, 3]
