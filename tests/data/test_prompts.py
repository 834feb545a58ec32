"""Rows that are only asked: their tokens, their other columns, and what is refused."""

import csv
import json
import re
import subprocess
import sys
from dataclasses import dataclass
from datetime import date
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch

from support.data import examples_of, prepared
from support.models import tiny_model
from support.processes import values
from support.real_templates import NAMES, real_tokenizer
from support.runs import SHARED_DATA
from support.templates import WITH_TOOLS
from support.text import CHATML, assistant, tokenizer, user
from truestep import GRPOConfig, InputError
from truestep.data.digests import row_digest
from truestep.data.holdout import hold_out
from truestep.data.reading.tables import read_table
from truestep.data.sets import fingerprint
from truestep.models.loading import ModelSource
from truestep.tasks.sequences.prompts import tokenised_prompts
from truestep.tasks.sequences.tokenising import Tokenising

SYSTEM = {"role": "system", "content": "no rain"}
ASKED = [user("why red")]
TOOLS = [{"type": "function", "function": {"name": "hill", "parameters": {}}}]


def prompts(rows, tok=None, sources=(), held_out=None, **settings):
    args = GRPOConfig("out", **settings)
    tokenising = Tokenising(tok or tokenizer(), args, sources)
    found = tokenised_prompts(tokenising, args, rows, "rows", "train")
    return found if held_out is None else (found, tokenised_prompts(tokenising, args, held_out, "held", "eval"))


def one(row, tok=None, **settings):
    [example] = examples_of(prompts([row], tok, **settings))
    [sequence] = example.sequences
    assert not sequence.trained.any()
    return sequence.ids.tolist(), example.source


def chat_ids(messages, tok=None, **options):
    options = {"add_generation_prompt": "continue_final_message" not in options, "return_dict": True} | options
    return (tok or tokenizer()).apply_chat_template(messages, **options)["input_ids"]


def trls_ids(prompt, tok, **arguments):
    from trl import GRPOTrainer

    stub = {"_is_vlm": False, "environment_factories": None, "tools": [], "chat_template": None}
    trainer = SimpleNamespace(processing_class=tok, _tokenizer=tok, chat_template_kwargs=arguments, **stub)
    return GRPOTrainer._tokenize_prompts(trainer, [prompt])[0][0]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("adds", ["$A", "<s> $A"])
@pytest.mark.parametrize(
    "prompt", ["the red fox ", ASKED, [SYSTEM, *ASKED, assistant("yes"), user("why")], [*ASKED, assistant("the")]]
)
def test_the_tokens_are_trls(prompt, adds):
    tok = tokenizer("{{ bos_token }}{{ mood }}" + CHATML, adds)
    ids, source = one({"prompt": prompt}, tok, chat_template_kwargs={"mood": "quiet"})
    assert ids == trls_ids(prompt, tok, mood="quiet")
    assert source["prompt"] is prompt


@pytest.mark.slow
@pytest.mark.parametrize("name", [it for it in NAMES if not re.search("training|vl|llava|idefics", it)])
def test_the_tokens_are_trls_under_real_templates(name):
    tok, prompt = real_tokenizer(name), [*ASKED, assistant("yes"), user("why")]
    assert one({"prompt": prompt}, tok)[0] == trls_ids(prompt, tok)


def test_text_gets_one_bos_and_no_eos():
    tok = tokenizer(adds="<s> $A </s>")
    expected = [0, *tokenizer()("red")["input_ids"]]
    assert one({"prompt": "<s>red"}, tok)[0] == one({"prompt": "red"}, tok)[0] == expected


@pytest.mark.parametrize(
    ("row", "settings", "messages"),
    [
        ({"question": "why red", "answer": "yes"}, {}, ASKED),
        ({"Problem": "why red", "solution": "yes", "system_prompt": "no rain"}, {}, [SYSTEM, *ASKED]),
        ({"instruction": "why", "input": "red"}, {}, [user("why\n\nred")]),
        ({"instruction": "why red", "input": "yes"}, {"columns": "ignore=input"}, ASKED),
        ({"query": "why", "history": [["a", "no"]]}, {}, [user("a"), assistant("no"), user("why")]),
        ({"task": "why red", "question": "no"}, {"columns": "prompt=task"}, ASKED),
        ({"prompt": "why red", "system": "no rain"}, {"as_chat": True}, [SYSTEM, *ASKED]),
        ({"prompt": ASKED, "system": "no rain", "question": "no", "messages": [user("no")]}, {}, ASKED),
        ({"prompt": ASKED, "system": "no rain"}, {"columns": "system=system"}, [SYSTEM, *ASKED]),
        ({"prompt": json.dumps(ASKED)}, {}, ASKED),
        ({"prompt": np.array(ASKED), "reward_model": {"style": "rule", "ground_truth": "4"}}, {}, ASKED),
        ({"prompt": ASKED, "chosen": [assistant("yes")], "rejected": [assistant("no")]}, {}, ASKED),
        ({"text": "why red"}, {"as_chat": True}, ASKED),
        ({"messages": ASKED, "reasoning": 3}, {}, ASKED),
        ({"messages": [SYSTEM, *ASKED, assistant("yes")]}, {}, [SYSTEM, *ASKED]),
        ({"conversations": [{"from": "human", "value": "why red"}, {"from": "gpt", "value": "yes"}]}, {}, ASKED),
        ({"conversation": [{"input": "why red", "output": "yes"}]}, {}, ASKED),
        ({"contents": [{"role": "user", "parts": [{"text": "why red"}]}]}, {}, ASKED),
    ],
)
def test_each_shape_gives_its_messages_and_keeps_its_columns(row, settings, messages):
    ids, source = one(row, **settings)
    assert ids == chat_ids(messages)
    assert source["prompt"] == messages
    assert source.keys() == {*row, "prompt"}
    assert all(source[name] is value for name, value in row.items() if name != "prompt")


@pytest.mark.parametrize(
    ("row", "template", "settings", "text"),
    [
        ({"text": "the red"}, CHATML, {}, "the red"),
        ({"question": "why"}, CHATML, {"as_chat": False}, "why\n\n"),
        ({"question": "why", "system": "no"}, None, {}, "no\n\nwhy\n\n"),
        ({"question": "<|open|>user\nwhy<|close|>"}, CHATML, {}, "<|open|>user\nwhy<|close|>\n<|open|>assistant\n"),
    ],
)
def test_where_no_template_is_applied_the_prompt_is_the_text_that_the_model_reads(row, template, settings, text):
    tok = tokenizer(template, "<s> $A")
    ids, source = one(row, tok, **settings)
    assert (ids, source["prompt"]) == (tok(text)["input_ids"], text)


@pytest.mark.parametrize("column", ["prompt", "messages"])
def test_a_started_turn_is_carried_on_when_asked(column, said):
    started, asks = [*ASKED, assistant("the")], {"continue_final_message": True}
    found = examples_of(prompts([{column: started}, {column: ASKED}], chat_template_kwargs=asks))
    assert [it.sequences[0].ids.tolist() for it in found] == [chat_ids(started, **asks), chat_ids(ASKED)]
    assert "assistant's" not in said()
    one({column: started})
    assert ("writes another" if column == "prompt" else "left out of the prompt") in said()


def test_a_rows_tools_and_arguments_reach_the_template():
    tok = tokenizer("{{ mood }}{{ place }}" + WITH_TOOLS)
    row = {"prompt": ASKED, "tools": json.dumps(TOOLS), "chat_template_kwargs": {"mood": "red"}}
    ids, source = one(row, tok, chat_template_kwargs={"mood": "quiet", "place": "hill"})
    assert ids == chat_ids(ASKED, tok, tools=TOOLS, mood="red", place="hill")
    assert source == row


def test_no_other_column_is_obeyed_refused_or_warned_of(said):
    row = {"prompt": ASKED, "label": False, "weight": 0, "train": False, "completion": 7, "context": "the fox " * 9}
    row |= {"check": len, "day": date(2020, 1, 2), "tensor": torch.ones(2), 3: None, "input_ids": [1]}
    row |= {"functions": ["def f(): pass"]}
    source = one(row)[1]
    assert all(source[name] is value for name, value in row.items())
    assert len(said().splitlines()) == 1


def test_rows_are_picked_only_by_a_named_column_and_never_weighted():
    rows = [{"question": "why", "easy": True}, {"question": "red", "easy": False}]
    assert [it.source["question"] for it in examples_of(prompts(rows, columns="train=easy"))] == ["why"]
    with pytest.raises(InputError, match="does not weight rows"):
        prompts(rows, columns="weight=easy")


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "dataset", "stream", "iterable dataset"])
def test_each_kind_of_source_gives_the_same(kind):
    rows = [{"question": "why red", "answer": "007"}, {"question": "a fox", "answer": "1.50"}]
    table = datasets.Dataset.from_list(rows)
    with open("rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(it.values() for it in rows)])
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    table.to_parquet("rows.parquet")
    in_python = {"dataset": table, "stream": Stream(rows), "iterable dataset": table.to_iterable_dataset()}
    found = prompts(in_python.get(kind, f"rows.{kind}")).sample(2)
    assert [it.source for it in found] == [it | {"prompt": [user(it["question"])]} for it in rows]
    assert [it.sequences[0].ids.tolist() for it in found] == [chat_ids([user(it["question"])]) for it in rows]


def test_a_text_file_is_said_to_be_one_prompt(said):
    Path("prompts.txt").write_text("why red\nthe fox runs\n")
    assert prompts("prompts.txt").count == 1
    assert "prompts.txt is read as one prompt" in said()


def test_a_column_that_a_row_lacks_is_none():
    rows = [{"prompt": "a"}] * 1200 + [{"prompt": "red", "answer": 4}]
    assert [it.source["answer"] for it in prompts(rows).sample(2)] == [None, 4]
    assert [it.source["answer"] for it in prompts(Stream(rows[-2:])).sample(2)] == [None, 4]
    assert rows[0] == {"prompt": "a"}


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="needs the public data")
def test_gsm8k_is_read_as_it_is():
    path = SHARED_DATA / "gsm8k_test.jsonl"
    rows, found = list(map(json.loads, path.read_text().splitlines())), examples_of(prompts(str(path)))
    assert [it.source for it in found] == [it | {"prompt": [user(it["question"])]} for it in rows]
    assert found[-1].sequences[0].ids.tolist() == chat_ids([user(rows[-1]["question"])])


@pytest.mark.parametrize("older", [False, True])
def test_a_prompt_over_max_length_is_dropped_and_counted(older, said):
    rows = [{"prompt": "<s>" * count} for count in (3, 2000, 4)]
    assert [len(it.sequences[0]) for it in examples_of(prompts(rows))] == [3, 2000, 4]
    found = prompts(rows, **{"max_prompt_length" if older else "max_length": 3})
    assert ([it.row for it in examples_of(found)], found.summary["dropped_rows"]) == ([1], 2)
    assert "Dropped 2 rows with a prompt of over 3 tokens" in said()
    with pytest.raises(InputError, match="none of its 3 rows has a prompt to use"):
        prompts(rows, max_length=2)


def test_a_prompt_that_leaves_no_position_is_a_bad_row():
    sources = [ModelSource(tiny_model("gpt2", n_positions=8), "model", {}, False)]
    Path("rows.jsonl").write_text("\n".join(json.dumps({"prompt": "<s>" * it}) for it in (7, 8, 0, *[1] * 200, 9)))
    with pytest.raises(InputError, match=r"(?s)3 rows.*rows.jsonl, row 2 \(line 2\): .* 8 tokens leave none.*is empty"):
        prompts("rows.jsonl", sources=sources)
    assert prompts("rows.jsonl", sources=sources, on_bad_row="skip").count == 201
    with pytest.raises(InputError, match="leave none"):
        prompts(Stream([{"prompt": "a"}, {"prompt": "<s>" * 8}]), sources=sources)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": ASKED, "image": "cat.png"}, "row 1 .* has an image"),
        ({"prompt": [user([{"type": "image"}, {"type": "text", "text": "why"}])]}, "row 1 .* has an image"),
        ({"messages": [assistant("yes")]}, "only the assistant's turns"),
        ({"prompt": ASKED, "tools": ["hill"]}, "--columns ignore=tools"),
        ({"prompt": 3}, "'prompt' must be text"),
        ({"task": "why", "answer": "no"}, "--columns prompt=NAME"),
        ({"question": "why", "problem": "red"}, "could each be the prompt"),
    ],
)
def test_what_cannot_be_a_prompt_is_refused(row, message):
    with pytest.raises(InputError, match=message):
        prompts([row])


@pytest.mark.parametrize("row", [{"prompt": "why"}, {"messages": ASKED}])
def test_sft_points_to_grpo(row):
    with pytest.raises(InputError, match="truestep grpo"):
        prepared([row])


def test_held_out_prompts_are_apart_and_an_overlap_is_named(said):
    rows = [{"question": f"why {number // 2}", "answer": number} for number in range(20)]
    kept, held = hold_out(read_table(rows, "rows"), 0.2, 0)
    train, test = prompts(kept, held_out=held)
    assert (train.count, test.count, test.summary["overlap_rows"]) == (16, 4, 0)
    prompts(rows[:3], held_out=rows[2:])
    assert "in 2 rows, the prompt is also in the training data" in said()


@dataclass
class Answer:
    words: frozenset


class Checker:
    def __init__(self, wanted):
        self.wanted, self._made = wanted, id(self)


@pytest.mark.parametrize("wrap", [list, Stream])
@pytest.mark.parametrize(
    "make",
    [str, Fraction, Checker, np.arange, lambda n: {"a": [n]}, lambda n: date(2020, 1, n), lambda n: Answer({f"{n}"})],
)
def test_the_fingerprint_follows_the_other_columns(make, wrap):
    tok = tokenizer()
    first, again, changed = (fingerprint(prompts(wrap([{"prompt": "a", "answer": make(n)}]), tok)) for n in (1, 1, 2))
    assert first == again != changed


@pytest.mark.slow
def test_a_rows_digest_is_the_same_in_another_interpreter():
    row = "{'set': set('abcdefgh'), 'code': lambda: 0, 'thing': object(), 'keys': {(1, 'a'): frozenset('xyz')}}"
    script = f"from truestep.data.digests import row_digest; print(row_digest({row}).hex())"
    found = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True, timeout=60)
    assert found.stdout.strip() == row_digest(eval(row)).hex()


def test_each_process_keeps_objects_that_cannot_be_sent():
    def read(_):
        found = prompts([{"prompt": "a", "check": lambda: "called"}], use_cpu=True)
        return found.sample(1)[0].source["check"](), fingerprint(found)

    first, second = values(2, read)
    assert first == second
    assert first[0] == "called"
