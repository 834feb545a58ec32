"""Which rows `truestep eval` marks as trained on, and which it takes as held out."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from support.text import assistant, user
from truestep.cli.main import main
from truestep.data.encoding.preparation import prompt_key
from truestep.data.formats.content import Completions, Dialogue, Text
from truestep.data.seen_prompts import SeenPrompts

slow = pytest.mark.slow
FAQ = [{"Question": f"why {at}", "Answer": "the fox " + "runs " * at} for at in range(12)]


def marks(lines, name="trained_on"):
    return [it[name] for it in lines]


def held_by_the_split(capsys, model, fraction):
    """Ask `truestep inspect`, which lists the rows that are trained."""
    capsys.readouterr()
    assert main(["inspect", "--model", model, "--data", "train.jsonl", "--eval_fraction", str(fraction), "--json"]) == 0
    return sorted(set(range(12)) - {json.loads(it)["row"] - 1 for it in capsys.readouterr().out.splitlines()})


def test_rows_that_were_held_out_are_not_marked_and_can_be_taken_alone(evaluate, train, model_folder, capsys):
    lines, screen = evaluate(train("sft", FAQ, "--eval_fraction", 0.25), "train.jsonl")
    held = held_by_the_split(capsys, model_folder, 0.25)
    assert marks(lines) == [at not in held for at in range(12)]
    assert "warning: run was trained on 9 of the 12 rows" in screen
    assert "The 3 rows not marked as trained on" in screen

    lines, screen = evaluate("run", [{"Question": "new", "Answer": "no"}, *FAQ[::-1]], "--held_out")
    assert marks(lines, "row") == sorted(12 - it for it in held)
    assert "warning" not in screen
    logged = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["eval_loss"]
    assert np.average(marks(lines, "loss"), weights=marks(lines, "tokens")) == pytest.approx(logged, rel=1e-5)
    assert "2 of the prompts that the run held out are not" in evaluate("run", [FAQ[held[0]]], "--held_out")[1]
    assert "none of the rows that the run held out" in evaluate("run", [{"text": "a"}], "--held_out", status=2)[1]


@slow
@pytest.mark.parametrize("flags", [[], ["--packing", "--max_length", 64], ["--use_peft"]])
def test_a_shared_row_is_found_in_another_file_and_format(evaluate, train, flags):
    train("sft", FAQ, "--save_steps", 1, *flags)
    Path("train.jsonl").unlink()
    data = [{"messages": [user(it), assistant("no")]} for it in ("why 3", "why not", "why 11")]
    for model in ("run", "run/checkpoint-1"):
        assert marks(evaluate(model, data)[0]) == [True, False, True]
    assert "held no rows out" in evaluate("run", data, "--held_out", status=2)[1]


@slow
@pytest.mark.parametrize("method", ["dpo", "kto", "reward"])
def test_the_other_methods_hold_out_and_mark_rows(evaluate, train, method):
    pairs = [{"question": f"why {at}", "chosen": "yes", "rejected": "no"} for at in range(8)]
    lines, _ = evaluate(train(method, pairs, "--eval_fraction", 0.25), pairs)
    unseen = [it["row"] for it in lines if it["trained_on"] is False]
    assert (len(unseen), sum(marks(lines))) == (2, 6)
    assert marks(evaluate("run", pairs, "--held_out")[0], "row") == unseen


@slow
def test_the_runs_before_and_the_baselines_count_too(evaluate, train):
    train("sft", FAQ[:2], folder="first")
    train("dpo", [{"question": "why 2", "chosen": "yes", "rejected": "no"}], model="first", folder="second")
    lines, _ = evaluate("second", FAQ[:4], "--baseline", "first")
    assert marks(lines) == [True, True, True, False]
    assert marks(lines, "baseline_trained_on") == [True, True, False, False]


@slow
def test_a_merged_model_is_checked_by_the_run_that_is_named(evaluate, train):
    assert main(["merge", "--model", train("sft", FAQ[:2], "--use_peft"), "--output_dir", "merged"]) == 0
    lines, screen = evaluate("merged", FAQ[:3])
    assert (marks(lines), "not checked whether merged" in screen) == ([None] * 3, True)
    assert marks(evaluate("merged", FAQ[:3], "--run_dir", "run")[0]) == [True, True, False]


@slow
def test_a_run_without_the_record_is_checked_by_its_tokens(evaluate, train, model_folder, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["truestep", "sft", "--data", "train.jsonl", "--eval-fraction=0.25"])
    train("sft", FAQ, "--eval_fraction", 0.25)
    held = held_by_the_split(capsys, model_folder, 0.25)
    Path("run/prompts.npz").unlink()
    assert marks(evaluate("run", FAQ[:7])[0]) == [at not in held for at in range(7)]
    shutil.move("train.jsonl", "moved.jsonl")
    assert marks(evaluate("run", "moved.jsonl", "--held_out")[0], "row") == held
    lines, screen = evaluate("run", FAQ[:7])
    assert (marks(lines), "could not be checked" in screen) == ([None] * 7, True)


@slow
def test_resuming_on_other_data_keeps_the_earlier_rows(evaluate, train):
    train("sft", FAQ[:2], "--save_steps", 1)
    train("sft", FAQ[2:4], "--resume_from_checkpoint", "--allow_changed", "data")
    assert marks(evaluate("run", FAQ[:5])[0]) == [True] * 4 + [False]


def test_a_record_that_is_damaged_or_another_runs_is_not_believed(tmp_path):
    SeenPrompts(np.array([3, 1, 3])).write(tmp_path, "ours")
    assert SeenPrompts.read(tmp_path, "ours").trained.tolist() == [1, 3]
    assert SeenPrompts.read(tmp_path, "theirs") is None
    whole = (file := tmp_path / "prompts.npz").read_bytes()
    for damaged in (b"", b"text", whole[:100]):
        file.write_bytes(damaged)
        assert SeenPrompts.read(tmp_path, "ours") is None


def test_a_prompts_hash_is_the_one_that_stored_runs_have():
    turns = [user("why"), assistant("no"), user("é"), assistant("yes")]
    contents = Text("why"), Completions(turns[:1], ([turns[1]],), {}), Dialogue(turns, {})
    assert list(map(prompt_key, contents)) == [525785724528798956, 525785724528798956, 6566496508104840698]


@slow
@pytest.mark.parametrize(("run", "data"), [("sft", "texts"), ("sft-packed", "texts"), ("dpo", "pairs")])
def test_a_run_of_an_earlier_release_is_known_by_its_tokens(evaluate, run, data):
    shutil.copytree(Path(__file__).parents[1] / "checkpoint/release-724840f", ".", dirs_exist_ok=True)
    assert set(marks(evaluate(run, f"{data}.jsonl")[0])) == {True}
