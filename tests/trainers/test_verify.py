import json
from pathlib import Path

import pytest
import torch

from support.models import tiny_model
from support.oracle import flat_weights, loss_and_gradient
from support.runs import trainer
from support.tasks import pad, task
from support.text import rows, token_rows
from truestep.cli.main import main
from truestep.scoring import sdpa


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_the_fast_path_is_compared_with_the_plain_one_and_nothing_changes(capsys, objective):
    data, model = token_rows(objective, 6), tiny_model("mixtral", attention_dropout=0.5)
    run = trainer(objective, data, model, per_device_train_batch_size=2, global_batch_size=6, bf16=True)
    weights, random_state = flat_weights(model), torch.get_rng_state()
    plain, whole, configured, singly = run.verify()

    assert plain["loss"] == pytest.approx(loss_and_gradient(model, data, model if objective == "dpo" else None)[0])
    assert 1 == whole["micro_batches"] < configured["micro_batches"] < singly["micro_batches"] == 6
    assert all(0 < way["gradient_gap"] < 1e-5 and way["same"] for way in (whole, configured, singly))
    assert capsys.readouterr().out.count("same") == 3
    assert torch.equal(flat_weights(model), weights)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    assert not Path("out").exists()


@pytest.mark.parametrize("batch_size", [2, 8])
@pytest.mark.parametrize(("unit", "same"), [("auto", True), ("examples", False)])
def test_a_wrong_weighting_shows(capsys, unit, same, batch_size):
    it = task("T5")
    settings = {"per_device_train_batch_size": batch_size, "global_batch_size": 8, "loss_averages_over": unit}
    whole, split = trainer("any", it.rows, it.model, data_collator=pad, **settings).verify()
    assert whole["loss"] == pytest.approx(it.model(**pad(it.rows)).loss.item())
    assert (split["same"], "DIFFERS" in capsys.readouterr().out) == (same, not same)


@pytest.mark.parametrize(("method", "kind"), [("sft", "messages"), ("dpo", "chat pair")])
def test_the_command_fails_on_a_fault_too_deep_for_the_probe(model_folder, monkeypatch, capsys, method, kind):
    Path("rows.json").write_text(json.dumps(rows(kind, 8)))
    command = ["verify", method, "--model", model_folder, "--data", "rows.json", "--output_dir", model_folder]
    assert main(command) == 0
    assert "tree, split as configured" in capsys.readouterr().out

    mask = sdpa.Tiles._mask
    monkeypatch.setattr(sdpa.Tiles, "_mask", lambda self, tile, keys, _, *form: mask(self, tile, keys, 12, *form))
    assert main(command) == 1
    assert "DIFFERS" in capsys.readouterr().out
