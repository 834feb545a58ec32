"""What every run writes with no set-up, and its report in a real browser."""

import json
import os
import re
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import TrainerCallback

from support import distilling, kto, rewards
from support.browser import MARKUP, PAINTED, opened
from support.models import tiny_model
from support.runs import trainer
from support.tasks import task
from support.text import rows, tokenizer, user
from truestep import InputError
from truestep.cli.main import main


def dpo(**options):
    options = {"eval_dataset": rows("chat pair", 4, seed=1), "eval_strategy": "steps", "eval_steps": 2, **options}
    run = trainer("dpo", rows("chat pair", 8), global_batch_size=2, sample_max_new_tokens=4, **options)
    run.train()
    return run


def test_a_runs_report_draws_its_charts_and_shows_text_as_text():
    run = dpo(sample_prompts=[MARKUP], run_name=MARKUP)
    with opened("out/report.html") as page:
        cards = page.locator("main > .grid .card").filter(has=page.locator("canvas"))
        titles = {
            "Loss",
            "Rewards",
            "Reward margin",
            "Learning rate",
            "Gradient norm",
            "Tokens a second",
            "train: lengths",
        }
        assert titles < set(cards.locator("h3").all_text_contents())
        assert all(canvas.evaluate(PAINTED) for canvas in cards.locator("canvas").all())
        assert page.locator("h1").text_content() == page.locator(".prompt").text_content() == MARKUP
        assert page.locator(".card:has(.prompt) th").all_text_contents() == ["step 2", "step 4"]
        assert "4 of 4" in page.locator(".figures").text_content()
        assert "dropped rows" in page.locator("main").text_content()
        answer = page.locator(".card:has(.prompt) td").last.text_content()
    prompt = tokenizer().apply_chat_template([user(MARKUP)], add_generation_prompt=True, return_tensors="pt")
    assert answer == tokenizer().decode(
        run.model.generate(**prompt, max_new_tokens=4)[0, -4:], skip_special_tokens=True
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "titles"),
    [
        (lambda: kto.build(kto.labelled_rows(16), ref_model=kto.worse_reference()), {"Rewards", "KL estimate"}),
        (lambda: rewards.reward_trainer(rows("pair", 16)), {"Rewards", "Accuracy", "Margin"}),
        (distilling.distiller, {"Loss"}),
    ],
    ids=["kto", "reward", "distillation"],
)
def test_each_method_has_charts_of_its_own(build, titles):
    build().train()
    with opened("out/report.html") as page:
        cards = page.locator("main > .grid .card").filter(has=page.locator("canvas"))
        assert titles < set(cards.locator("h3").all_text_contents())
        assert all(canvas.evaluate(PAINTED) for canvas in cards.locator("canvas").all())


def test_two_runs_are_overlaid_with_the_settings_that_differ():
    for name, beta in {"a": 0.1, "b": 0.10001}.items():
        dpo(beta=beta, run_name=name)
        os.rename("out", name)
    with open("b/metrics.jsonl", "a") as file:
        file.write('{"loss": 0.')  # as a kill leaves it
    assert main(["report", "a", "b"]) == 0
    with opened("report.html") as page:
        cards = page.locator(".card:has(canvas)")
        assert cards.locator("h3").all_text_contents()[:2] == ["Loss", "Loss, eval"]
        assert cards.nth(1).locator(".u-label").all_text_contents() == ["step", "a", "b"]
        assert page.locator(".chosen tr").all_text_contents() == ["ab", "beta0.10.10001"]
        assert page.locator("h2").first.text_content() == "Settings that differ"


# How linear RGB looks with all cones, and without each kind (Machado, Oliveira and Fernandes, 2009).
VISIONS = [
    np.eye(3),
    [[0.152286, 1.052583, -0.204868], [0.114503, 0.786281, 0.099216], [-0.003882, -0.048116, 1.051998]],
    [[0.367322, 0.860646, -0.227968], [0.280085, 0.672501, 0.047413], [-0.01182, 0.04294, 0.968881]],
    [[1.255528, -0.076749, -0.178779], [-0.078411, 0.930809, 0.147602], [0.004733, 0.691367, 0.3039]],
]
TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])


def xyz(colour):
    rgb = np.array(re.findall(r"\d+", colour), dtype=float) / 255
    linear = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    return np.clip(np.array(VISIONS) @ linear, 0, 1) @ TO_XYZ.T / TO_XYZ.sum(1)


def lab(colour):
    x, y, z = np.where((it := xyz(colour)) > 0.008856, np.cbrt(it), 7.787 * it + 16 / 116).T
    return np.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], axis=1)


@pytest.mark.slow
def test_any_two_of_many_runs_differ_in_their_dashes_or_in_colour_to_every_kind_of_eye():
    for number in range(24):
        (folder := Path(f"run-{number}")).mkdir()
        (folder / "run.json").write_text('{"settings": {}}')
        (folder / "metrics.jsonl").write_text(json.dumps({"step": 1, "loss": number}))
    assert main(["report", *(f"run-{number}" for number in range(24))]) == 0
    with opened("report.html") as page:
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            card = page.locator(".card:has(canvas)")
            behind = xyz(card.evaluate("it => getComputedStyle(it).backgroundColor"))[0, 1]
            read = "all => all.map(it => getComputedStyle(it)).map(it => [it.stroke, it.strokeDasharray])"
            looks = card.locator(".swatch path").evaluate_all(read)
            assert len(looks) == 24
            for (one, dashes), (other, other_dashes) in combinations(looks, 2):
                assert dashes != other_dashes or np.linalg.norm(lab(one) - lab(other), axis=1).min() > 25
            for colour, _ in looks:
                darker, lighter = sorted([behind + 0.05, xyz(colour)[0, 1] + 0.05])
                assert lighter / darker >= 3


def test_the_report_is_refreshed_as_the_run_goes_and_the_log_has_what_was_said():
    class Reading(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            self.page = Path("out/report.html").read_text()

    dpo(callbacks=[reading := Reading()])
    assert '"eval_loss": [[2, ' in reading.page
    assert "train_dataset: 8 rows" in (text := Path("out/train.log").read_text())
    assert "step 4  loss" in text


def test_a_crash_leaves_its_traceback_in_the_log():
    class Crashing(TrainerCallback):
        def on_step_end(self, *_, **__):
            raise ValueError("in \x1b[31mred")

    with pytest.raises(ValueError, match="red"):
        dpo(callbacks=[Crashing()])
    assert "ValueError: in \\x1b[31mred" in Path("out/train.log").read_text()


def test_sampling_leaves_the_run_as_it_was():
    with_samples, without = (
        dpo(model=tiny_model("gpt2", resid_pdrop=0.3), disable_dropout=False, sample_prompts=it) for it in (["a"], None)
    )
    assert torch.equal(with_samples.model.lm_head.weight, without.model.lm_head.weight)
    with pytest.raises(InputError, match="sample_prompts needs a model that can generate"):
        trainer("any", None, task("plain module").model, sample_prompts="why")


def test_a_long_run_is_thinned_without_losing_a_spike_and_a_wrong_folder_is_named(capsys):
    dpo()
    losses = ({"step": step, "loss": 99 if step == 12_345 else 1} for step in range(50_000))
    Path("out/metrics.jsonl").write_text("\n".join(map(json.dumps, losses)))
    assert main(["report", "out"]) == 0
    assert "[12345, 99]" in (page := Path("out/report.html").read_text())
    assert len(page) < 150_000
    assert main(["report", "nowhere"]) == 2
    assert "nowhere holds no run" in capsys.readouterr().err
