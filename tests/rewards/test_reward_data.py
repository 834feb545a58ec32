"""The rows that a reward model reads, and those that it drops or refuses."""

import json
from pathlib import Path

import pytest

import truestep
from support.rewards import texts_of
from support.text import assistant, tokenizer, user
from truestep.config.reward import RewardConfig
from truestep.data.formats.rankings import MARGIN
from truestep.tasks.reward import tokenised
from truestep.tasks.rewards.objective import ranks_of
from truestep.tasks.sequences.tokenising import Tokenising

TOKENIZER = tokenizer()
ANSWERS = ["red fox", "a hill", "rain"]
IDS = texts_of({"prompt": "why", "answers": ANSWERS}, TOKENIZER)
WHOLE = [[user("why"), assistant(it)] for it in ANSWERS]


def read(data, tok=TOKENIZER, **settings):
    args = RewardConfig("out", **settings)
    examples = tokenised(Tokenising(tok, args, []), args, data, "train_dataset", "train")
    return examples.fetch(list(range(examples.count)))


def ids_of(example):
    return [it.ids.tolist() for it in example.sequences]


def with_each(key, name, numbers):
    return [{key: answer, name: it, "model": "m"} for answer, it in zip(ANSWERS, numbers, strict=True)]


@pytest.mark.parametrize(
    ("row", "ranks"),
    [
        ({"prompt": "why", "answers": ANSWERS}, [0, 1, 2]),
        ({"prompt": [user("why")], "responses": WHOLE, "ranks": [2, 1, 2]}, [1, 0, 1]),
        ({"messages": [user("why")], "responses": list(map(assistant, ANSWERS)), "scores": [1, 2, 3]}, [2, 1, 0]),
        ({"instruction": "why", "generations": json.dumps(ANSWERS), "ratings": "[3, 3, 1]"}, [0, 0, 2]),
        ({"instruction": "why", "completions": with_each("response", "overall_score", [4, 7.5, 6])}, [2, 0, 1]),
        ({"prompt": "\n\nHuman: why\n\nAssistant: ", "answers": with_each("answer", "rank", [3, 1, 2])}, [2, 0, 1]),
        ({"question": "why", "answers": with_each("text", "pm_score", [-1, 2, 2])}, [2, 0, 0]),
    ],
    ids=["best first", "ranks", "scores", "distilabel", "UltraFeedback", "Nectar", "Stack Exchange"],
)
def test_each_layout_of_a_ranking_gives_the_same_tokens(row, ranks):
    [example] = read([row])
    assert (ids_of(example), list(ranks_of(example))) == (IDS, ranks)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("why")], "chosen": WHOLE[0][1:], "rejected": WHOLE[1][1:]},
        {"chosen": WHOLE[0], "rejected": WHOLE[1]},
        {"prompt": "why", "chosen": WHOLE[0], "rejected": WHOLE[1]},
        {"instruction": "why", "chosen": ANSWERS[0], "rejected": ANSWERS[1]},
        {"prompt": "why", "response_a": ANSWERS[1], "response_b": ANSWERS[0], "winner": "b"},
        {"prompt": "why", "answers": ANSWERS[:2]},
        {"chosen_ids": IDS[0], "rejected_ids": IDS[1]},
        {"prompt_ids": IDS[0][:3], "chosen_ids": IDS[0][3:], "rejected_ids": IDS[1][3:]},
        {"input_ids_chosen": [*IDS[0], 0], "attention_mask_chosen": [1] * len(IDS[0]) + [0]}
        | {"input_ids_rejected": IDS[1]},
    ],
)
def test_each_shape_of_pair_gives_the_same_tokens_and_takes_a_margin(row):
    [example] = read([row | {"margin": 0.5}])
    assert (ids_of(example), list(ranks_of(example)), example.fields[MARGIN]) == (IDS[:2], [0, 1], 0.5)


@pytest.mark.parametrize(
    "row",
    [{"chosen": "yes", "rejected": "no"}, {"chosen": WHOLE[0], "rejected": [user("today"), assistant("no")]}],
    ids=["texts", "dialogues"],
)
def test_two_sides_need_no_prompt_in_common(row):
    assert ids_of(read([row])[0]) == texts_of(row, TOKENIZER)


def test_columns_of_other_names_can_be_named():
    row = {"Frage": "why", "Antworten": ANSWERS, "Noten": [3, 1, 2], "Abstand": 2}
    [example] = read([row], columns="prompt=Frage,answers=Antworten,ranks=Noten,margin=Abstand")
    assert (ids_of(example), list(ranks_of(example)), example.fields[MARGIN]) == (IDS, [2, 0, 1], 2)


@pytest.mark.parametrize(
    "other",
    [
        {"winner": 1},
        {"label": 0},
        {"best_response_idx": 2},
        {"chosen": "rain"},
        {"ranking": [2, 0, 1]},
        {"rm": "[1, 3, 2]"},
    ],
    ids=str,
)
def test_a_list_is_not_taken_as_best_first_beside_a_column_that_may_order_it(other):
    row, [name] = {"prompt": "why", "answers": ANSWERS, "id": 1, "models": ["a", "b", "c"]} | other, other
    with pytest.raises(truestep.InputError, match=f"'{name}' may say which answers are better"):
        read([row])
    assert list(ranks_of(read([row], columns=f"ignore={name}")[0])) == [0, 1, 2]
    for ordered in ({"scores": [1, 2, 3]}, {"answers": with_each("text", "score", [1, 2, 3])}):
        assert list(ranks_of(read([row | ordered])[0])) == [2, 1, 0]


def test_the_scores_that_are_named_come_before_any_ranks():
    row = {"prompt": "why", "answers": ANSWERS, "ranks": [1, 2, 3], "judge": [1, 3, 2]}
    assert list(ranks_of(read([row], columns="scores=judge")[0])) == [2, 0, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "'ratings' is missing"),
        ({"ratings": [1, 2]}, "a number for each of the 3 answers"),
        ({"ratings": [1, None, 2]}, r"'ratings\[1\]' is null"),
    ],
)
def test_a_row_needs_its_scores_where_others_have_theirs(change, message):
    row = {"prompt": "why", "answers": ANSWERS}
    with pytest.raises(truestep.InputError, match=f"row 2.*{message}"):
        read([row | {"ratings": [1, 2, 3]}, row | change])


def test_a_message_with_a_score_keeps_its_other_keys():
    template = "{% for m in messages %}{{ m.reasoning_content }} {{ m.content }}</s>{% endfor %}"
    answers = [assistant(it) | {"reasoning_content": "today"} for it in ANSWERS]
    row = {"prompt": "why", "answers": [it | {"score": score} for score, it in enumerate(answers)]}
    [example] = read([row], tok := tokenizer(template))
    assert ids_of(example) == [tok.apply_chat_template([user("why"), it])["input_ids"] for it in answers]
    assert list(ranks_of(example)) == [2, 1, 0]


def test_long_rows_and_ties_are_dropped_and_counted(said):
    row = {"prompt": "why", "answers": ANSWERS, "scores": [1, 2, 3]}
    data = [row, row | {"answers": [*ANSWERS[:2], "red fox fox"]}, row | {"scores": [2, 2, 2]}]
    assert [it.row for it in read(data, max_length=max(map(len, IDS)))] == [1]
    assert "Dropped 1 row with a text of over max_length" in said()
    assert "Dropped 1 row in which all answers tie" in said()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"margin": "wide"}, "'margin' must be a number"),
        ({"margin": None}, "'margin' is null"),
        ({"margin": float("inf")}, "'margin' must be a number"),
        ({"answers": "rain"}, "'answers' must be a list"),
        ({"answers": ["rain", 3, "no"]}, r"'answers\[1\]' must be text"),
        ({"answers": with_each("text", "votes", [1, 2, 3])}, "no order is known"),
        ({"answers": [{"text": "a", "score": 1}, {"text": "b"}]}, r"'answers\[1\].score' is null"),
    ],
)
def test_a_bad_row_is_named_with_its_file_and_line(change, message):
    row = {"prompt": "why", "answers": ANSWERS}
    Path("ranked.jsonl").write_text("\n".join(map(json.dumps, [row, row | change])))
    with pytest.raises(truestep.InputError, match=rf"ranked.jsonl.*line 2.*{message}"):
        read("ranked.jsonl")
    assert len(read("ranked.jsonl", on_bad_row="skip")) == 1


@pytest.mark.parametrize(
    "setting", [{"truncation_mode": "keep_end"}, {"sample_prompts": ["why"]}, {"label_smoothing_factor": 0.1}]
)
def test_settings_that_a_reward_model_cannot_honour_are_refused(setting):
    with pytest.raises(truestep.InputError, match=f"{next(iter(setting))} is not supported"):
        RewardConfig("out", **setting).validate()
