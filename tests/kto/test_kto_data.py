"""KTO reads thumbs as people record them, takes pairs apart, and orders its rows by prompt."""

import csv
import json
from collections import Counter
from pathlib import Path

import datasets
import openpyxl
import pytest

from support.data import bracketed, examples_of, prepared
from support.kto import build
from support.text import assistant, rows, tokenizer, user
from truestep import InputError, KTOConfig
from truestep.data.holdout import hold_out
from truestep.data.reading.tables import read_table
from truestep.tasks.kto import tokenised
from truestep.tasks.sequences.tokenising import Tokenising

ASKED = "<|open|>user\nwhy<|close|>\n<|open|>assistant\n"
YES_AND_NO = [(f"{ASKED}⟦yes<|close|>\n⟧", 1), (f"{ASKED}⟦no<|close|>\n⟧", 0)]


def example_set(source, use="train", **settings):
    args = KTOConfig("out", **settings)
    return tokenised(Tokenising(tokenizer(), args, []), args, source, "rows", use)


def read(source, **settings):
    tok = tokenizer()
    return [(bracketed(*it.sequences, tok), it.fields["label"]) for it in examples_of(example_set(source, **settings))]


def thumbs(good=True, bad=False, column="label"):
    return [{"question": "why", "answer": "yes", column: good}, {"question": "why", "answer": "no", column: bad}]


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("label", True, False),
        ("label", 1, 0),
        ("Label", "TRUE", "False"),
        ("label", "Yes", " no "),
        ("rating", "GOOD", "bad"),
        ("rating", 1.0, -1.0),
        ("kto_tag", "1", "0"),
        ("Thumbs Up", "y", "n"),
        ("feedback", "👍", "👎🏽"),
        ("vote", "up", "down"),
        ("isGood", True, False),
        ("is_bad", False, True),
        ("thumbs_down", "good", "yes"),
        ("thumbsdown", 0, 1),
    ],
)
def test_a_label_is_read_however_it_is_spelt(column, good, bad):
    assert read(thumbs(good, bad, column)) == YES_AND_NO


def test_a_label_is_read_from_a_cell():
    table = [("Question", "Answer", "Thumbs"), ("why", "yes", True), ("why", "no", "No")]
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows(table)
    book = openpyxl.Workbook()
    for row in table:
        book.active.append(row)
    book.save("rows.xlsx")
    assert read("rows.csv") == read("rows.xlsx") == YES_AND_NO


ANSWERS = (("yes", True), ("no", False))
SHAPES = {
    "TRL's": [{"prompt": [user("why")], "completion": [assistant(it)], "label": good} for it, good in ANSWERS],
    "messages": [{"messages": [user("why"), assistant(it)], "label": good} for it, good in ANSWERS],
    "ShareGPT": [
        {"conversations": [{"from": "human", "value": "why"}, {"from": "gpt", "value": it}], "kto_tag": good}
        for it, good in ANSWERS
    ],
    "Alpaca": [{"instruction": "why", "input": "", "output": it, "kto_tag": good} for it, good in ANSWERS],
    "turns": [{"messages": [user("why"), assistant(it) | {"thumbs": good}]} for it, good in ANSWERS],
    "turns and a comment": [
        {"messages": [user("why"), assistant(it) | {"thumbs": good}], "feedback": "the fox runs"}
        for it, good in ANSWERS
    ],
    "a comment beside it": [row | {"feedback": "the fox runs"} for row in thumbs(column="thumbs")],
    "a second label": [row | {"liked": row["label"]} for row in thumbs()],
    "a flag": [row | {"skip": number > 1} for number, row in enumerate(thumbs() * 2)],
    "pair": [{"prompt": [user("why")], "chosen": [assistant("yes")], "rejected": [assistant("no")]}],
    "dialogues": [{"chosen": [user("why"), assistant("yes")], "rejected": [user("why"), assistant("no")]}],
    "question and pair": [{"instruction": "why", "output": "rain", "chosen": "yes", "rejected": "no"}],
    "vote": [{"prompt": "why", "response_a": "no", "response_b": "yes", "winner": "b"}],
    "scores": [{"prompt": "why", "answer_a": "yes", "answer_b": "no", "score_a": 5, "score_b": 2}],
}


@pytest.mark.parametrize("data", SHAPES.values(), ids=SHAPES)
def test_every_shape_gives_the_same_examples(data):
    assert read(data) == YES_AND_NO


def test_columns_names_the_label_and_says_which_way_round_it_is(said):
    assert read(thumbs(column="verdict of Ann"), columns="label=verdict of Ann") == YES_AND_NO
    assert read(thumbs({"up": 1}, {"up": 0}, "meta"), columns="label=meta.up") == YES_AND_NO
    assert read(thumbs(0, 1, "toxic"), columns="label=toxic") == YES_AND_NO
    assert "an answer is bad where 'toxic' is true" in said()


@pytest.mark.parametrize(
    ("column", "good"),
    [("Good/Bad", 1), ("like or dislike", 1), ("not_toxic", 1), ("no_hallucination", 1), ("is_not_helpful", 0)],
)
def test_a_name_with_a_negation_or_both_kinds_is_read_the_right_way_round(column, good):
    assert read(thumbs(good, 1 - good, column), columns={"label": column}) == YES_AND_NO


@pytest.mark.parametrize(("names", "good"), [(["desirable", "undesirable"], 0), (["neg", "pos"], 1)])
def test_a_class_label_is_read_by_its_names_if_they_tell(names, good):
    data = datasets.Dataset.from_list(thumbs(good, 1 - good)).cast_column("label", datasets.ClassLabel(names=names))
    data.to_parquet("rows.parquet")
    assert read(data) == read("rows.parquet") == YES_AND_NO


def test_the_turns_of_a_dialogue_are_held_out_together():
    later = [assistant("yes") | {"label": True}, user("rain"), assistant("no") | {"label": False}]
    table = read_table([{"messages": [user("why " * count), *later]} for count in range(1, 11)], "rows")
    kept, held = ([it.row for it in examples_of(example_set(side))] for side in hold_out(table, 0.3, seed=42))
    assert (len(kept), len(held), len(set(held))) == (14, 6, 3)


def test_dpo_sends_labelled_rows_to_kto():
    with pytest.raises(InputError, match="kto trains them"):
        prepared(thumbs(), method="dpo")


def test_a_label_is_about_the_last_answer_unless_turns_have_their_own():
    before = f"{ASKED}yes<|close|>\n<|open|>user\nrain<|close|>\n<|open|>assistant\n"
    turns = [user("why"), assistant("yes"), user("rain"), assistant("no")]
    assert read([{"messages": turns, "label": False}]) == [(f"{before}⟦no<|close|>\n⟧", 0)]
    turns[1]["label"], turns[3]["label"] = "good", "bad"
    assert read([{"messages": turns}]) == [YES_AND_NO[0], (f"{before}⟦no<|close|>\n⟧", 0)]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"thumbs": "maybe"}, "field 'thumbs' must be true or false.*not 'maybe'"),
        ({"thumbs": 2}, "field 'thumbs' must be true or false.*not 2"),
        ({"thumbs": None}, "field 'thumbs' is empty"),
        ({}, "field 'thumbs' is missing"),
        ({"thumbs": True, "answer": None}, "field 'answer' is null"),
    ],
)
def test_a_row_without_a_sure_label_is_named_or_skipped(said, change, problem):
    data = [*thumbs(column="thumbs"), {"question": "why", "answer": "rain"} | change]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, data)))
    with pytest.raises(InputError, match=rf"rows.jsonl\b.*3.*: {problem}"):
        read("rows.jsonl")
    assert read("rows.jsonl", on_bad_row="skip") == YES_AND_NO
    assert "Skipped 1 row" in said()


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (rows("completion", 2), "field 'label' is missing.*sft trains them"),
        (rows("messages", 2), "field 'label' is missing.*sft trains them"),
        (thumbs(column="mine"), "field 'label' is missing.*--columns label=NAME"),
        (thumbs(5, 1, "rating") * 2, r"'rating' holds grades \(1, 5\)"),
        ([{"messages": [user("why"), assistant("no") | {"rating": it}]} for it in (1, 4, 5)], r"grades \(1, 4, 5\)"),
        (thumbs("the fox", "runs", "feedback"), "field 'label' is missing.*--columns label=NAME"),
        (thumbs(1, 0) + thumbs(1, -1), r"'label' holds grades \(-1, 0, 1\)"),
        ([row | {"liked": True} for row in thumbs(column="thumbs")], "'thumbs' and 'liked' could each be the label"),
        ([{"messages": [user("why")], "label": True}], "must end with the answer"),
        ([{"messages": [assistant("yes")], "label": True}], "no question before the answer"),
    ],
)
def test_rows_that_cannot_be_kto_are_refused_even_where_bad_rows_are_skipped(data, problem):
    with pytest.raises(InputError, match=problem):
        read(data, on_bad_row="skip")


def test_sft_still_leaves_the_bad_answers_out_and_shares_no_tokens_with_kto():
    assert read(thumbs()) == YES_AND_NO
    assert prepared(thumbs()).count == 1
    pair = SHAPES["pair"]
    assert (prepared(pair, method="dpo").count, example_set(pair).count) == (1, 2)


@pytest.mark.parametrize(
    ("good", "bad", "settings", "warning"),
    [
        (9, 3, {}, "desirable_weight between 0.333 and 0.444, or else undesirable_weight between 2.25 and 3."),
        (
            2,
            8,
            {"undesirable_weight": 2},
            "desirable_weight between 8 and 10.7, or else undesirable_weight between 0.188",
        ),
        (9, 3, {"undesirable_weight": 2.5}, None),
        (49, 51, {}, None),
        (4, 0, {}, "KTO learns from both kinds"),
        (0, 4, {}, "KTO learns from both kinds"),
    ],
)
def test_it_says_when_the_classes_are_out_of_balance(said, good, bad, settings, warning):
    data = thumbs()[:1] * good + thumbs()[1:] * bad
    example_set(data, "eval", **settings)
    assert "good and" not in said()
    summary = example_set(data, **settings).summary
    assert (summary["desirable_rows"], summary["undesirable_rows"]) == (good, bad)
    assert f"{good} good and {bad} bad answers" in said()
    assert warning in said() if warning else "KTO" not in said()


@pytest.mark.parametrize("drops_last", [False, True])
def test_the_default_order_keeps_a_prompts_answers_together_and_leaves_a_step_other_prompts(drops_last):
    prompts = [9] * 12 + [*range(10, 30)] * 2 + [8]
    data = [{"prompt_ids": [it], "completion_ids": [5], "label": number % 2} for number, it in enumerate(prompts)]
    task = build(data, global_batch_size=6, train_sampling_strategy="random", dataloader_drop_last=drops_last)._task
    order = task.sampler(task.train_set)
    first, second = ([order.indices(epoch, it) for it in range(order.steps_per_epoch)] for epoch in (0, 1))
    assert first != second
    assert (sorted(first) == sorted(second)) != drops_last
    for steps in (first, second):
        drawn = [index for step in steps for index in step]
        assert len(set(drawn)) == len(drawn) == (48 if drops_last else 53)
        counts = [Counter(prompts[index] for index in step) for step in steps]
        assert min(map(len, counts)) > 1
        assert sum(count == 1 for it in counts for count in it.values()) <= 2 * len(steps)
