"""A refusal or a warning names its cause, and the flag that it offers works."""

import re
import shlex

import pytest

from support.data import examples_of, marked, prepared
from support.text import assistant, tokenizer, user
from truestep import InputError

WHY, YES = user("why"), assistant("yes")
CHAT = {"messages": [WHY, YES]}
TREE = [{"id": 1, "parent_id": None} | WHY, {"id": 2, "parent_id": 1} | YES]


def refusal(data, method="sft", **settings):
    with pytest.raises(InputError) as caught:
        prepared(data, method=method, **settings)
    return str(caught.value)


def first_flag(message, *names):
    """The setting that a message offers first, as a shell would pass it, with each NAME filled in."""
    flag, value = shlex.split(re.search(r"`(--.+?)`|(--on_bad_row \w+)", message)[0].strip("`"))
    for name in names:
        value = value.replace("NAME", name, 1)
    return {flag.removeprefix("--"): int(value) if value.isdigit() else value}


@pytest.mark.parametrize(
    ("row", "method", "settings", "cause", "names"),
    [
        ({"Frage": "why", "Antwort": "yes"}, "sft", {}, "no known format", ["Frage", "Antwort"]),
        ({"t": {"en": "why", "ro": "yes"}}, "sft", {}, "no known format", ["t.en", "t.ro"]),
        ({"Frage": "why", "Antwort": "yes"}, "sft", {"columns": "prompt=Frage"}, "no answer", ["Antwort"]),
        ({"body": "why"}, "sft", {}, "no known format", []),
        ({"body": "why"}, "sft", {"dataset_text_field": "story"}, "no known format", ["body"]),
        ({"q": "why", "A": "no", "B": "yes", "key": "B"}, "sft", {}, "several options", ["key"]),
        ({"q": "why", "query": "why", "a": "yes", "answer": "yes"}, "sft", {}, "could each be", []),
        ({"F, 1": "why", "a": "yes", "Answer ": "yes"}, "sft", {"columns": {"prompt": "F, 1"}}, "could each be", []),
        (CHAT | {"System Prompt": "rain", "system": "rain"}, "sft", {}, "could each be", []),
        ({"messages": [{"role": "system", "content": "x"}, WHY, YES], "system": "y"}, "sft", {}, "differs", []),
        ({"q": "why", "a": "<think>x</think>yes", "cot": "the fox"}, "sft", {}, "differs", []),
        ({"prompt": "why", "chosen": "yes", "rejected": "no"}, "sft", {}, "pairs of answers", []),
        ({"messages": [WHY], "reference_answer": "the fox"}, "sft", {}, "no answer", []),
        (CHAT | {"label": False}, "sft", {}, "'label' rules out", []),
        (CHAT, "sft", {"max_length": 4}, "within max_length=4", []),
        ({"q": "why " * 9, "chosen": "yes", "rejected": "no"}, "dpo", {"max_length": 4}, "within max_length=4", []),
        ({"q": "why", "up": "yes", "down": "no"}, "dpo", {}, "'chosen' is missing", ["up", "down"]),
        (
            {"q": "why", "response_a": "yes", "response_b": "no", "best": "a"},
            "dpo",
            {},
            "'winner' is missing",
            ["best"],
        ),
        ({"q": "why", "left": "yes", "right": "no", "winner": "left"}, "dpo", {}, "'answer_a'", ["left", "right"]),
    ],
)
def test_following_a_refusals_advice_trains_the_row(row, method, settings, cause, names):
    message = refusal([row], method, **settings)
    assert cause in message
    assert prepared([row], method=method, **settings | first_flag(message, *names)).count == 1


def test_skipping_is_offered_only_where_rows_are_left():
    assert prepared([CHAT, {}], **first_flag(refusal([CHAT, {}]))).count == 1
    assert "--on_bad_row" not in refusal([{"messages": 5}])
    assert "--on_bad_row" not in refusal([CHAT | {"label": False}, {"messages": 5}])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [WHY]}, "no answer"),
        ({"messages": [user("why " * 50)]}, "no answer"),
        ({"messages": [WHY, YES | {"loss": False}]}, "a weight of 0"),
        ({"prompt": "why"}, "no answer"),
        ({"prompt": [WHY], "id": 3}, "no answer"),
        ({"text": " "}, "no text"),
        ({"input_ids": [5, 6], "labels": [-100, -100]}, "no token is marked"),
    ],
)
def test_the_length_is_not_blamed_for_a_row_with_no_answer(row, cause):
    message = refusal([row], max_length=20)
    assert (cause in message, "max_length" in message) == (True, False)


def test_each_cause_of_a_dropped_row_has_its_own_warning(said):
    data = [CHAT, {"messages": [WHY]}, {"messages": [user("why " * 50), YES]}]
    assert prepared(data, max_length=20).summary["dropped_rows"] == 2
    assert re.search(r"Dropped 1 row with no answer .*: rows, row 2", said())
    assert "Dropped 1 row with no token to train within max_length=20: rows, row 3" in said()


def test_columns_are_not_offered_where_none_could_help():
    assert "--columns" not in refusal([{"prompt": "why"}])
    assert refusal([CHAT], "dpo").endswith("only one answer each, sft trains them.")
    assert "dpo trains" in refusal([{"prompt": "why", "response_a": "yes", "response_b": "no", "winner": "a"}])
    assert "no format has all of these" in refusal([{"q": "why", "t": "x"}], columns="prompt=q,text=t")


def test_a_tree_is_refused_as_a_stream_and_can_be_had_as_text():
    assert "is a message tree" in refusal(type("Stream", (), {"__iter__": lambda _: iter(TREE)})(), max_steps=1)
    assert prepared(TREE, columns="text=content").count == 2


@pytest.mark.parametrize(
    "more", [{"explanation": "the fox"}, {"Model CoT (v2)": "the fox"}, {"thinking": "the fox", "rationale": "a hill"}]
)
def test_a_column_that_may_be_reasoning_is_named_and_can_be_trained(said, more):
    row = {"q": "why", "a": "yes"} | more
    assert marked(row) == marked(CHAT)
    assert all(f"{name!r} may hold reasoning" in said() for name in more)
    [example] = examples_of(prepared([row], **first_flag(said())))
    [sequence] = example.sequences
    assert tokenizer().decode(sequence.ids[sequence.targets]) == "<think>\nthe fox\n</think>\n\nyes<|close|>"


@pytest.mark.parametrize(
    "data",
    [
        [CHAT | {"rationale": "the fox"}],
        [{"q": "why", "a": "yes", "rationale": "the fox", "judgeScore": 4}],
        [{"q": "why", "a": "yes", "reasoning": it} for it in ("multi-hop", "Deductive")],
        [{"q": "why", "a": "yes", "reasoning": it} for it in ("common sense", "two steps") * 2],
    ],
)
def test_a_graders_rationale_or_a_category_is_not_trained_unless_named(said, data):
    def lengths(rows, **settings):
        return {len(it.sequences[0]) for it in examples_of(prepared(rows, **settings))}

    assert lengths(data) == lengths([CHAT])
    [warning] = {it for it in said().splitlines() if "may hold reasoning" in it}
    assert min(lengths(data, **first_flag(warning))) > max(lengths([CHAT]))


@pytest.mark.parametrize("row", [CHAT | {"CoT": "the fox"}, {"messages": [WHY, YES | {"thought": "the fox"}]}])
def test_reasoning_that_is_trained_is_named_and_can_be_left_out(said, row):
    assert marked(row) != marked(CHAT)
    [line] = {it for it in said().splitlines() if re.search("'(CoT|thought)' is trained as", it)}
    assert marked(row, **first_flag(line)) == marked(CHAT)
