"""Sampled groups in the report, on the console, in files and in W&B."""

import json
from pathlib import Path

import pytest
from pyarrow import parquet

from support.browser import MARKUP, PAINTED, opened
from support.models import tiny_model
from support.processes import values
from support.text import WORDS, assistant, tokenizer, user
from support.wandb import offline_runs
from truestep import GRPOConfig, GRPOTrainer
from truestep.tracking.run_files import RunFiles

ESCAPES = "\x1b[2J[red]x[/]"
ANSWERS = [MARKUP, ESCAPES, "see https://me:hunter2x9@host/", "rain " * 450]


def written(prompts, trainer):
    """Gives every prompt the same model-written completions, of which the last is cut off."""
    tok = trainer.processing_class
    ids = [tok(ANSWERS[at % 4]).input_ids + [1] * (at % 4 < 3) for at in range(len(prompts))]
    return {"prompt_ids": [[5, 6]] * len(ids), "completion_ids": ids, "logprobs": None}


def place(completions, log_extra, **_):
    log_extra("mixed", [ESCAPES, 1, {}, None] * (len(completions) // 4))
    return [ANSWERS.index(it[0]["content"]) for it in completions]


def seldom(completions, log_metric, **_):
    log_metric("", 1)  # as where a row's empty cell is the name
    return [0.5, None, None, None] * (len(completions) // 4)


def trained(second=seldom, **settings):
    rows = [{"prompt": [user(MARKUP + it)]} for it in WORDS[:4]]
    settings = {"max_steps": 2, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2} | settings
    args = GRPOConfig("out", global_batch_size=8, num_generations=4, bf16=False, shuffle_dataset=False, **settings)
    model = tiny_model(max_position_embeddings=2048)
    run = GRPOTrainer(model, [place, second], args, rows, rows[3:], tokenizer(), rollout_func=written)
    run.train()
    run.close()
    return run.state.log_history


def test_the_report_shows_rewards_and_groups_as_text(said):
    trained()
    assert "training 1/2  reward 1.625  loss" in said()
    assert "step 1  reward 1.625" in said()
    assert not Path("out/completions").exists()
    with opened("out/report.html") as page:
        cards = page.locator("main > .grid .card").filter(has=page.locator("canvas"))
        assert cards.locator("h3").all_text_contents()[:6] == [
            *("Reward", "Reward: place", "Reward: seldom"),
            *("Completion length", "Share of flat groups", "Share of completions cut off"),
        ]
        assert all(canvas.evaluate(PAINTED) for canvas in cards.locator("canvas").all())
        assert page.locator("option").all_text_contents() == ["step 1, train", "step 2, train", "step 2, eval"]
        assert page.locator(".group .prompt").all_text_contents() == [f"user: {MARKUP}{WORDS[3]}"]
        page.select_option("select", index=0)
        assert page.locator(".group .prompt").all_text_contents() == [f"user: {MARKUP}{it}" for it in WORDS[:2]]
        rows = [it.locator("th, td").all_text_contents() for it in page.locator(".group").first.locator("tr").all()]
    assert rows[0] == ["completion", "tokens", "place", "seldom", "reward", "advantage"]
    assert [it[0] for it in rows[2:]] == ["see https://me:<hidden>@host/", ESCAPES, MARKUP]
    assert [it[2:5] for it in rows[1:]] == [["3", "–", "3"], ["2", "–", "2"], ["1", "–", "1"], ["0", "0.5", "0.5"]]  # noqa: RUF001
    assert "[250 characters left out]" in rows[1][0]
    assert ["cut off" in it[1] for it in rows[1:]] == [True, False, False, False]


def test_log_completions_prints_and_writes_each_logged_batch(capfd, monkeypatch):
    monkeypatch.setattr("truestep.tracking.console.console._width", 400)
    trained(log_completions=True, num_completions_to_print=4, logging_steps=2, max_steps=3)
    printed = capfd.readouterr().err
    assert [it.strip() for it in printed.splitlines() if "Step " in it] == [
        "Step 2",
        "Step 2, eval",
        "Step 3, eval",
        "Step 3",
    ]
    assert (printed.count("advantage"), "\x1b" in printed, "hunter2x9" in printed) == (16, False, False)
    assert r"\x1b[2J[red]x[/]" in printed
    assert len(list(Path("out/completions").iterdir())) == 4
    table = parquet.read_table("out/completions/completions_00002.parquet").to_pydict()
    assert list(table) == ["step", "prompt", "completion", "place", "seldom", "mixed", "advantage"]
    assert table["prompt"] == [[user(MARKUP + it)] for it in WORDS[2:4] for _ in range(4)]
    assert table["completion"][:2] == [[assistant(MARKUP)], [assistant(ESCAPES)]]
    assert (table["step"], table["seldom"]) == ([2] * 8, [0.5, None, None, None] * 2)
    assert list(map(json.loads, table["mixed"][:4])) == [ESCAPES, 1, {}, None]


def test_half_of_a_character_ends_no_run(capfd):
    def judge(completions, log_extra):
        log_extra("a\udc00", ["b\ud800"] * len(completions))
        return [0] * len(completions)

    trained(judge, max_steps=1, eval_strategy="no", log_completions=True)
    assert r"a\udc00 b\ud800" in capfd.readouterr().err
    table = parquet.read_table("out/completions/completions_00001.parquet").to_pydict()
    assert json.loads(table[r"a\udc00"][0]) == "b\ud800"


def test_what_a_function_logs_changes_none_of_the_trainers_own(said):
    def judge(completions, log_metric):
        for name in names:
            log_metric(name, 77)
        return [0] * len(completions)

    names, options = [], {"max_steps": 1, "beta": 0.1, "entropy_coef": 0.1, "overwrite_output_dir": True}
    before = trained(judge, **options)
    names += {name.removeprefix("eval_") for row in before for name in row if "rewards/" not in name}
    names += ["eval_loss", "a_runtime"]
    after = trained(judge, log_completions=True, num_completions_to_print=0, **options)
    for row, later in zip(before, after, strict=True):
        assert all(later[name] == it for name, it in row.items() if not name.endswith(("runtime", "per_second")))
    assert (after[0]["rewards/judge/loss"], after[0]["a_runtime"]) == (77, 77)
    assert said().count("logged as rewards/judge/loss.") == 1
    assert Path("out/completions/completions_00001_eval.parquet").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("is_unique", "count"), [(False, 8), (True, 2)])
def test_wandb_gets_the_table(is_unique, count, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    options = {"log_completions": True, "num_completions_to_print": 0, "log_unique_prompts": is_unique}
    values(1, lambda _: trained(report_to="wandb", max_steps=1, **options))
    [run] = offline_runs()
    assert {"completions.path", "completions_eval.path"} < {name for row in run.rows for name in row}
    path = next(row["completions.path"] for row in run.rows if "completions.path" in row)
    table = json.loads((run.folder / "files" / path).read_text())
    assert table["columns"] == ["step", "prompt", "completion", "place", "seldom", "mixed", "advantage"]
    assert len(table["data"]) == count
    assert table["data"][0][:5] == [1, [user(MARKUP + WORDS[0])], [assistant(MARKUP)], 0, 0.5]


def test_few_groups_are_kept_and_a_resumed_run_drops_those_after_its_checkpoint():
    def kept(done, steps):
        files = RunFiles(Path("out"), writes=True)
        files.begin({"run_id": "a", "settings": {}}, [], done)
        for step in steps:
            files.keep_groups({"step": step, "is_training": True}, 800)
        files.append({"step": 0})
        return [json.loads(it)["step"] for it in Path("out/groups.jsonl").read_text().splitlines()]

    assert kept(0, range(1, 351)) == [1, 100, 200, 300, 350]
    assert kept(250, []) == [1, 100, 200]
    assert kept(250, range(251, 801)) == [1, *range(100, 801, 100)]
    assert kept(0, []) == []
