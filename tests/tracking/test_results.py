"""The report and the card give the figures of the model that was kept, on the run's own data."""

import json
import re
from pathlib import Path

import pytest
from transformers import TrainerCallback

from support.browser import opened
from support.runs import history, trainer
from support.text import rows
from truestep import SFTTrainer
from truestep.cli.main import main

DATA, OTHER = rows("text", 8), rows("text", 4, seed=1)
STEPS = {"eval_dataset": DATA, "eval_strategy": "steps", "eval_steps": 1, "global_batch_size": 2}


def card(run):
    run.create_model_card()
    results = Path("out/README.md").read_text().split("## Results")[1].split("##")[0]
    return dict(re.findall(r"\| (\S.*?) \| (\S.*?) \|", results))


def curve(name):
    data = re.search(r'id="runs">(.*?)</script>', Path("out/report.html").read_text())[1]
    return json.loads(data)[0]["lines"][name]


def test_the_tiles_and_the_card_are_of_the_kept_model_whatever_is_evaluated_afterwards():
    worst = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    (run := trainer("sft", DATA, **STEPS, **worst, save_strategy="steps")).train()
    losses, first_loss = history(run, "eval_loss"), history(run)[0]
    assert run.evaluate()["eval_loss"] == pytest.approx(losses[0]) != losses[-1]
    other = run.evaluate(OTHER)["eval_loss"]
    assert card(run)["eval_loss"] == f"{losses[0]:.5g} at step 1"
    assert card(run)["eval_loss (other data)"] == f"{other:.5g} at step 1"
    assert card(run)["train_loss"].endswith("at step 4")
    assert curve("eval_loss") == [[step, loss] for step, loss in enumerate(losses, 1)]
    with opened("out/report.html") as page:
        tiles = [tile.locator("> *").all_text_contents() for tile in page.locator(".figures .card").all()]
    assert [(name, remark) for name, _, remark in tiles[:4]] == [
        *(("Steps", "whole run"), ("Kept step", "the best model"), ("Loss", "at step 1"), ("Eval loss", "at step 1"))
    ]
    assert [float(value) for _, value, _ in tiles[1:4]] == pytest.approx([1, first_loss, losses[0]], abs=5e-4)


def test_other_data_stays_off_the_curve_in_the_middle_of_a_run_and_after_resuming():
    class Evaluating(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            run.evaluate(rows("text", 2, seed=state.global_step))

    options = STEPS | {"eval_steps": 2, "save_strategy": "steps"}
    (run := trainer("sft", DATA, **options, max_steps=2, callbacks=[Evaluating()])).train()
    (run := trainer("sft", DATA, **options)).train(resume_from_checkpoint=True)
    assert main(["report", "out"]) == 0
    assert [step for step, _ in curve("eval_loss (other data)")] == [1, 2]
    assert [step for step, _ in curve("eval_loss")] == [2, 4]
    assert curve("eval_loss")[0][1] not in dict(curve("eval_loss (other data)")).values()


@pytest.mark.parametrize("objective", ["sft", "any"])
def test_each_dataset_keeps_its_own_results(objective):
    own, second, third = ([{"input_ids": [5, 6, n], "labels": [5, 6, n]}] for n in (7, 8, 9))
    trained = (run := trainer(objective, own, eval_dataset=own)).train().training_loss
    expected = {
        "eval_loss (other data)": run.evaluate(second)["eval_loss"],
        "eval_loss": run.evaluate(run.eval_dataset)["eval_loss"],
        "eval_loss (other data 2)": run.evaluate(third)["eval_loss"],
        "test_loss": run.evaluate(third, metric_key_prefix="test")["test_loss"],
        "train_loss (other data)": run.evaluate(own, metric_key_prefix="train")["train_loss"],
        "train_loss": trained,
    }
    run.evaluate(second)
    shown = {name: it for name, it in card(run).items() if "loss" in name}
    assert shown == {name: f"{loss:.5g} at step 1" for name, loss in expected.items()}


def test_without_an_eval_set_the_first_data_that_is_evaluated_gives_the_results():
    run = trainer("any", None)
    first, second = (run.evaluate([{"input_ids": [5, n], "labels": [5, n]}])["eval_loss"] for n in (7, 8))
    assert card(run) == {"eval_loss": f"{first:.5g} at step 0", "eval_loss (other data)": f"{second:.5g} at step 0"}


def test_an_override_that_draws_its_rows_anew_makes_the_runs_own_curve():
    class Drawing(SFTTrainer):
        def evaluate(self, *_, **__):
            return super().evaluate(rows("text", 2, seed=self.state.global_step))

    trainer("sft", DATA, subclass=Drawing, **STEPS, max_steps=2).train()
    assert [step for step, _ in curve("eval_loss")] == [1, 2]
