"""Distillation on the student's own answers: which rows are sampled for, and the step that they give."""

import copy
import json
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch

from support.distilling import distiller, plain_step, tiny_teacher
from support.models import tiny_model
from support.oracle import flat_weights
from support.processes import values
from support.runs import GradientWatcher, StopAt, history
from support.text import assistant, rows, tokenizer, user
from truestep import InputError
from truestep.engine.memory import MemoryPlan
from truestep.rollout.sampler import PolicySampler

PROMPTS = [{"prompt": it["prompt"]} for it in rows("chat completion", 6)]
STOPS = list(range(100, 150))  # so that some completions stop, and others are cut off
SAMPLING = {"max_completion_length": 6, "generation_kwargs": {"eos_token_id": STOPS}, "global_batch_size": 6}


def sampling(student=None, teacher=None, data=PROMPTS, **options):
    return distiller(student, teacher, data, **SAMPLING | {"overwrite_output_dir": True} | options)


@pytest.fixture
def drawn(monkeypatch):
    """For each call of the sampler, its keys and what it wrote, as rows of tokens."""
    calls, sample = [], PolicySampler.sample

    def watched(self, scorer, prompts, keys, *others, **named):
        completions = sample(self, scorer, prompts, keys, *others, **named)
        pairs = [(prompt.tolist(), it.ids.tolist()) for prompt, it in zip(prompts, completions, strict=True)]
        calls.append((keys, [{"input_ids": a + b, "labels": [-100] * len(a) + b} for a, b in pairs]))
        return completions

    monkeypatch.setattr(PolicySampler, "sample", watched)
    return calls


def assert_close(found, expected):
    assert (found - expected).norm() / expected.norm() < 1e-5


def test_the_step_is_the_plain_one_on_the_completions_under_any_split(drawn):
    for split in ({}, {"max_tokens_per_micro_batch": 1}, {"layout": "padded", "per_device_train_batch_size": 2}):
        run = sampling(beta=0.3, temperature=1.5, callbacks=[watcher := GradientWatcher()], **split)
        run.train()
        keys, written = drawn[-1]
        assert (keys, written) == ([(42, 0, place, 0) for place in range(6)], drawn[0][1])
        loss, entropy, gradient = plain_step(tiny_model(), tiny_teacher(), written, 0.3, 1.5)
        assert (history(run)[0], history(run, "entropy")[0]) == pytest.approx((loss, entropy), rel=1e-5)
        assert_close(watcher.gradients[0], gradient)

    asked = [tokenizer().apply_chat_template(it["prompt"], add_generation_prompt=True)["input_ids"] for it in PROMPTS]
    assert [it["input_ids"][: it["labels"].count(-100)] for it in written] == asked
    lengths = [len(it["labels"]) - it["labels"].count(-100) for it in written]
    ended = [length for length, it in zip(lengths, written, strict=True) if it["input_ids"][-1] in (1, *STOPS)]
    assert 0 < len(ended) < 6
    expected = {"mean_length": np.mean(lengths), "min_length": min(lengths), "clipped_ratio": 1 - len(ended) / 6}
    expected |= {"mean_terminated_length": np.mean(ended), "max_terminated_length": max(ended)}
    assert {it: history(run, f"completions/{it}")[0] for it in expected} == pytest.approx(expected)


def test_none_and_minus_one_turn_an_option_off(drawn):
    for options in {}, {"top_k": -1, "top_p": None, "repetition_penalty": None}:
        sampling(max_steps=1, **options).train()
    assert drawn[0] == drawn[1]


def test_each_step_samples_anew_from_the_student_as_it_then_is(drawn):
    student, settings = tiny_model(), {"top_k": 1, "generation_kwargs": None, "learning_rate": 1.0}
    for _ in range(2):
        before = copy.deepcopy(student).eval()
        sampling(student, max_steps=1, **settings).train()
        for row in drawn[-1][1]:
            start = row["labels"].count(-100)
            likeliest = before(torch.tensor([row["input_ids"]])).logits[0, start - 1 : -1].argmax(-1)
            assert likeliest.tolist() == row["labels"][start:]
    sampling(max_steps=2, **settings).train()
    assert [it[1] for it in drawn[2:]] == [it[1] for it in drawn[:2]]
    assert drawn[0][1] != drawn[1][1]
    assert [keys[1] for keys, _ in drawn[2:]] == [(42, 0, 1, 0), (42, 1, 1, 0)]


@pytest.mark.parametrize(
    ("row", "settings", "is_sampled"),
    [
        ({"prompt": "why"}, {}, True),
        ({"messages": [user("why")]}, {}, True),
        ({"question": "why", "id": 3}, {}, True),
        ({"prompt": [user("why")], "chosen": [assistant("a")], "rejected": [assistant("no")]}, {}, True),
        ({"prompt": "why"}, {"completion_only_loss": False}, True),
        ({"prompt": "why", "solution": "rain"}, {}, False),
        ({"text": "why"}, {}, False),
        ({"messages": [user("why"), assistant("a"), user("no")]}, {}, False),
        ({"messages": [user("why")]}, {"assistant_only_loss": False}, False),
        ({"prompt": "why", "solution": "rain"}, {"on_policy": True}, True),
        ({"Q1": "why", "A1": "rain"}, {"on_policy": True, "columns": "prompt=Q1,completion=A1"}, True),
        ({"body": "why"}, {"on_policy": True, "dataset_text_field": "body"}, True),
    ],
)
def test_it_samples_for_bare_prompts_or_when_told_to(row, settings, is_sampled, said):
    run = distiller(rows=[row], **settings)
    for data in ([row], datasets.Dataset.from_list([row]).to_iterable_dataset()):
        [example] = run._task.examples(data, "rows", "train").sample(1)
        assert example.sequences[0].trained.any() != is_sampled
    assert ("samples an answer" in said(), "samples no answers" in said()) == (is_sampled, not is_sampled)


def test_one_late_answer_keeps_a_file_on_its_text_and_bare_prompts_can_be_refused():
    data = [{"messages": [user("why")]}] * 1100 + [{"messages": [user("why"), assistant("a")]}]
    assert distiller(rows=data)._task.train_set.count == 1
    with pytest.raises(InputError, match="no answer to train"):
        distiller(rows=PROMPTS, on_policy=False)
    with pytest.raises(InputError, match="'completion' is null"):
        distiller(rows=[{"prompt": "why", "completion": None}])


class Endless(torch.utils.data.IterableDataset):
    """Goes on from where it was last read."""

    def __init__(self, make):
        self.make, self.place = make, 0

    def __iter__(self):
        while True:
            self.place += 1
            yield self.make(f"why {self.place}")

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.mark.parametrize("make", [lambda it: {"question": it}, lambda it: {"messages": [user(it)]}])
def test_a_stream_of_prompts_loses_no_row_to_being_recognised(make):
    [example] = distiller(rows=Endless(make), max_steps=1)._task.train_set.sample(1)
    assert example.source["prompt"] == [user("why 1")]


def test_options_of_sampling_are_checked_only_where_it_samples():
    distiller(generation_kwargs={"num_beams": 4})
    with pytest.raises(InputError, match="num_beams"):
        sampling(generation_kwargs={"num_beams": 4})


@pytest.mark.parametrize("by", ["max_length", "teacher"])
def test_a_prompt_with_its_completion_keeps_within_a_limit(by, drawn, said):
    data = [{"prompt": "<s>" * count} for count in (2, 6, 8)]
    teacher = tiny_teacher("gpt2", n_positions=8) if by == "teacher" else tiny_teacher()
    settings = {"max_length": 8} if by == "max_length" else {"on_bad_row": "skip"}
    run = sampling(None, teacher, data, generation_kwargs={"min_new_tokens": 9}, max_completion_length=9, **settings)
    run.train()
    written = [{name: it[:8] for name, it in row.items()} for row in drawn[0][1]]
    assert [it["labels"].count(-100) for it in written] == [2, 6]
    assert history(run)[0] == pytest.approx(plain_step(tiny_model(), teacher, written)[0], rel=1e-5)
    assert [history(run, f"completions/{it}")[0] for it in ("mean_length", "clipped_ratio")] == [4, 1]
    assert "row 3" in said()


def test_the_default_max_length_leaves_long_prompts_alone_and_memory_allows_for_completions(monkeypatch):
    models = (make(max_position_embeddings=2048) for make in (tiny_model, tiny_teacher))
    run = sampling(*models, [{"prompt": "<s>" * 1200}], max_completion_length=300)
    assert run._task.train_set.count == 1
    monkeypatch.setattr(
        "truestep.tasks.sequences.budgeting.Budgeting.plan", lambda it: MemoryPlan(it._longest, False, 0)
    )
    assert run._task.plan_memory(None, None).room == 1500


@pytest.mark.parametrize("setting", [{"weight_column": "w"}, {"columns": "weight=w"}])
def test_rows_are_weighted(setting, drawn):
    run = sampling(data=[it | {"w": 1 + at} for at, it in enumerate(PROMPTS)], **setting)
    run.train()
    written = [it | {"w": 1 + at} for at, it in enumerate(drawn[0][1])]
    assert history(run)[0] == pytest.approx(plain_step(tiny_model(), tiny_teacher(), written)[0], rel=1e-5)


def test_evaluation_has_the_same_draws_at_any_batch_size_and_verify_agrees(drawn):
    run, data = sampling(), PROMPTS * 2
    for run.args.per_device_eval_batch_size in (1, 64):
        metrics = run.evaluate(data)
        assert drawn[-1] == drawn[0]
        assert metrics["eval_loss"] == pytest.approx(plain_step(tiny_model(), tiny_teacher(), drawn[0][1])[0], rel=1e-5)
    assert drawn[0][1][:6] != drawn[0][1][6:]
    assert "eval_completions/mean_length" in metrics
    assert "eval_completions/mean_length" not in run.evaluate(rows("messages", 2))
    assert [it["same"] for it in run.verify()] == [True] * 4


def test_a_resumed_run_ends_with_the_unbroken_ones_weights():
    settings = {"global_batch_size": 4, "num_train_epochs": 2, "train_sampling_strategy": "random"}
    (whole := sampling(output_dir="whole", **settings)).train()
    settings |= {"save_strategy": "steps", "save_steps": 1}
    sampling(callbacks=[StopAt(3)], **settings).train()
    (resumed := sampling(overwrite_output_dir=False, **settings)).train(resume_from_checkpoint=True)
    assert flat_weights(resumed.model).equal(flat_weights(whole.model))
    assert history(resumed, "completions/mean_length") == history(whole, "completions/mean_length")
    assert "sampling" in json.loads(Path("out/run.json").read_text())


@pytest.mark.parametrize("layout", [{}, pytest.param({"fsdp": True}, marks=pytest.mark.slow)], ids=["ddp", "fsdp"])
def test_two_processes_take_the_steps_of_one(layout):
    def outcome(_, **options):
        (run := sampling(global_batch_size=5, eval_dataset=PROMPTS, **options)).train()  # its last step has one prompt
        metrics, names = run.evaluate(), ("loss", "completions/mean_length", "completions/max_length")
        return [it for name in names for it in (*history(run, name), metrics[f"eval_{name}"])]

    found = values(2, lambda rank: outcome(rank, **layout))
    assert found[0] == found[1] == pytest.approx(outcome(0), rel=1e-5)


def test_a_student_with_more_rows_samples_only_tokens_that_the_teacher_has(drawn):
    student, teacher = tiny_model(vocab_size=800), tiny_teacher()
    student.generation_config.suppress_tokens = [*range(200)]
    teacher.save_pretrained("teacher")
    tokenizer().save_pretrained("teacher")
    (run := sampling(copy.deepcopy(student), "teacher")).train()
    written = drawn[0][1]
    assert all(200 <= it < 400 for row in written for it in row["labels"] if it >= 0)
    assert history(run)[0] == pytest.approx(plain_step(student, teacher, written)[0], rel=1e-5)
