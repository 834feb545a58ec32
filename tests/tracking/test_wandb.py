"""The real W&B client, offline or against a stand-in on loopback. Each scenario has a process of its own."""

import json
import os
import sys
import time
from pathlib import Path

import pytest
import torch
import wandb
from transformers import TrainerCallback

from support.processes import outcomes, values
from support.regression import regression
from support.runs import StopAt, history, trainer
from support.text import rows
from support.wandb import mock_server, offline_runs
from truestep import InputError, SFTConfig
from truestep.cli.main import main
from truestep.distributed.joining import join
from truestep.tracking.session import chosen

TEXTS = rows("text", 8)


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)


def alone(function):
    return values(1, lambda _: function())[0]


def sft(**options):
    return trainer("sft", TEXTS, **{"global_batch_size": 2, **options})


def column(run, name):
    return [(row["train/global_step"], row[name]) for row in run.rows if name in row]


def test_the_users_run_is_used_as_it_is_and_left_open():
    class Logging(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            wandb.log({"mine": state.global_step})

    def script():
        run = wandb.init(tags=["a"], notes="mine", config={"learning_rate": "mine"})
        (it := sft(callbacks=[Logging()])).train()
        it.close()
        wandb.log({"mine": "after"})
        return wandb.run is run, history(it)

    is_open, losses = alone(script)
    [run] = offline_runs()
    assert (is_open, list(run.run.tags), run.run.notes) == (True, ["a"], "mine")
    assert (run.config["learning_rate"], run.config["truestep"], run.config["seed"]) == (
        "mine",
        {"learning_rate": 0.1},
        42,
    )
    assert column(run, "train/loss") == list(enumerate(losses, 1))
    assert [row["mine"] for row in run.rows if "mine" in row] == [1, 2, 3, 4, "after"]
    assert {it.name: it.step_metric for it in run.of("metric")}["train/loss"] == "train/global_step"


def test_each_trainer_gets_a_run_that_ends_with_the_next_an_error_or_exit(monkeypatch):
    def script():
        options = {"run_name": "first", "wandb_init_kwargs": {"group": "g"}, "sample_prompts": ["<b>why"]}
        (first := sft(report_to="wandb", **options)).train()
        first.evaluate(TEXTS)
        broken = sft(report_to=["wandb"], overwrite_output_dir=True, learning_rate=1e30)
        with pytest.raises(FloatingPointError):
            broken.train()
        sft(use_wandb=True).train()

    monkeypatch.setenv("WANDB_PROJECT", "mine")
    alone(script)
    first, broken, last = runs = offline_runs()
    assert [run.exit_codes for run in runs] == [[0], [1], [0]]
    assert (first.run.display_name, first.run.run_group, last.run.project) == ("first", "g", "mine")
    assert [step for step, _ in column(first, "eval/loss")] == [4]
    assert "NonFiniteError" in broken.console
    [table] = first.folder.glob("files/media/table/eval/samples*")
    assert json.loads(table.read_text())["data"][0][:2] == [4, "<b>why"]
    config = first.config
    assert config["model"]["config"]["hidden_size"] == 32
    assert len(config["data"]["train"]["fingerprint"]) == 32
    assert {"torch", "transformers"} < config["versions"].keys()


def test_a_run_can_be_handed_over():
    def script():
        run = wandb.init(reinit="create_new")
        sft(report_to=run).train()
        run.log({"still": "open"})
        run.finish()

    alone(script)
    [run] = offline_runs()
    assert (len(column(run, "train/loss")), run.rows[-1]["still"]) == (4, "open")


def test_the_order_of_precedence():
    table = [
        # use_wandb, WANDB_DISABLED, report_to, is on without a run of the user's, is on with one
        (True, "true", "none", True, True),
        (False, None, "wandb", False, False),
        *((None, disabled, "wandb", False, False) for disabled in ("true", "1", "YES")),
        (None, "true", None, False, False),
        *((None, disabled, "wandb", True, True) for disabled in ("false", "0", "", None)),
        (None, None, "all", True, True),
        (None, None, "none", False, False),
        (None, None, [], False, False),
        (None, None, "tensorboard", False, False),
        (None, "false", None, False, True),
        (None, None, None, False, True),
    ]

    def is_on(use_wandb, disabled, report_to):
        os.environ.pop("WANDB_DISABLED", None)
        os.environ.update({} if disabled is None else {"WANDB_DISABLED": disabled})
        return any(it.name == "wandb" for it in chosen(SFTConfig(use_wandb=use_wandb, report_to=report_to)))

    def script():
        without = [is_on(*row[:3]) for row in table]
        wandb.init()
        return [(*row[:3], first, is_on(*row[:3])) for row, first in zip(table, without, strict=True)]

    assert alone(script) == table


@pytest.mark.parametrize("is_installed", [True, False])
def test_without_a_login_or_the_library_there_is_an_error_and_never_a_prompt(is_installed, monkeypatch):
    def script():
        sys.stdin.close()
        sys.stdin = None
        if not is_installed:
            sys.modules["wandb"] = None
        for disabled in ("", "true", "false"):
            os.environ["WANDB_DISABLED"] = disabled
            sft(max_steps=1).train()
            if disabled == "true":
                sft(report_to="wandb", max_steps=1).train()
                continue
            with pytest.raises(InputError, match="not logged in" if is_installed else "pip install wandb"):
                trainer("sft", TEXTS, "a model that is never looked up", report_to="wandb")

    monkeypatch.setenv("WANDB_MODE", "online")
    alone(script)


def test_two_processes_make_one_run_and_a_resumed_job_keeps_its_id():
    options = {"report_to": "wandb", "save_strategy": "steps", "save_steps": 3}
    values(2, lambda _: sft(callbacks=[StopAt(3)], **options).train())
    alone(lambda: sft(**options).train(resume_from_checkpoint=True))
    first, second = offline_runs()
    assert first.run.run_id == second.run.run_id
    assert [[step for step, _ in column(run, "train/loss")] for run in (first, second)] == [[1, 2, 3], [4]]


def test_online_a_resumed_job_goes_on_and_a_failing_server_costs_no_step(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    options = {"report_to": "wandb", "save_strategy": "steps", "save_steps": 2}
    with mock_server() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        alone(lambda: sft(callbacks=[StopAt(2)], **options).train())
        alone(lambda: sft(**options).train(resume_from_checkpoint=True))
        [logged] = server.history.values()
        assert [row["train/global_step"] for row in logged if "train/loss" in row] == [1, 2, 3, 4]
        assert [row["_step"] for row in logged] == list(range(len(logged)))

    class Outage(TrainerCallback):
        def on_step_begin(self, *_, **__):
            server.is_down = True

    def script():
        nonlocal server
        with mock_server() as server:
            os.environ["WANDB_BASE_URL"] = server.url
            impatient = {"settings": {"finish_timeout": 1}}
            run = sft(callbacks=[Outage()], overwrite_output_dir=True, wandb_init_kwargs=impatient, **options)
            steps = run.train().global_step
            run.close()
            return steps

    assert alone(script) == 4


def test_a_sweeps_values_are_applied(monkeypatch):
    Path("sweep.yaml").write_text("wandb_version: 1\nlearning_rate: {value: 0.25}\ntraining.max_steps: {value: 3}\n")
    monkeypatch.setenv("WANDB_SWEEP_ID", "abc")
    monkeypatch.setenv("WANDB_SWEEP_PARAM_PATH", "sweep.yaml")

    def script():
        (run := sft(report_to="wandb")).train()
        return history(run, "learning_rate")

    assert alone(script) == [0.25] * 3
    assert offline_runs()[0].config["learning_rate"] == 0.25


def test_watching_and_logging_the_model(monkeypatch):
    monkeypatch.setenv("WANDB_WATCH", "parameters")
    monkeypatch.setenv("WANDB_LOG_MODEL", "checkpoint")
    alone(
        lambda: sft(report_to="wandb", max_steps=110, logging_steps=55, save_strategy="steps", layout="padded").train()
    )
    [run] = offline_runs()
    assert any(name.startswith("parameters/") for row in run.rows for name in row)
    assert [min(it.aliases) for it in run.of("artifact") if it.type == "model"] == ["checkpoint-110", "final_model"]
    assert all(
        "model.safetensors" in [file.path for file in it.manifest.contents]
        for it in run.of("artifact")
        if it.type == "model"
    )


@pytest.mark.slow
def test_a_scripts_pickled_settings_are_in_no_artifact(monkeypatch):
    class Pickles:
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            torch.save(self.args, Path(output_dir, "training_args.bin"))

    monkeypatch.setenv("WANDB_LOG_MODEL", "checkpoint")
    alone(lambda: regression(mixin=Pickles, report_to="wandb", max_steps=1, save_strategy="steps").train())
    [run] = offline_runs()
    names = {file.path for it in run.of("artifact") for file in it.manifest.contents}
    assert ("training.pt" in names, "training_args.bin" in names) == (True, False)


def test_the_other_ranks_wait_for_an_artifact_that_outlasts_ddp_timeout(monkeypatch):
    monkeypatch.setenv("WANDB_LOG_MODEL", "end")
    monkeypatch.setattr(wandb.Artifact, "add_dir", lambda *_: time.sleep(2.5) or Path("added").touch())

    class Impatient(TrainerCallback):
        def on_train_end(self, *_, **__):
            join().set_timeout(1.5)

    assert values(2, lambda _: sft(report_to="wandb", max_steps=1, callbacks=[Impatient]).train().global_step) == [1, 1]
    assert Path("added").exists()


def test_a_password_in_what_describes_a_run_is_hidden():
    url = "https://me:hunter2@host/data"
    options = {"notes": url, "tags": [url], "config": {"source": url}}
    alone(lambda: sft(report_to="wandb", max_steps=1, run_name=url, wandb_init_kwargs=options).train())
    [record] = Path("wandb").glob("offline-*/*.wandb")
    assert b"@host/data" in record.read_bytes()
    assert b"hunter2" not in record.read_bytes()


def test_an_early_crash_is_on_record_and_no_secret_is(model_folder):
    Path("data.json").write_text(json.dumps(TEXTS))
    secrets = ["hf_first_secret", "hf_second_secret"]
    flags = ["--report_to", "wandb", "--hub_token", secrets[0], f'--model_init_kwargs={{"token": "{secrets[1]}"}}']

    def command(data):
        sys.argv = ["truestep", "sft", "--model", model_folder, "--data", data, "--max_steps", "1", *flags]
        return main()

    [crashed], [finished] = (outcomes(1, lambda _, data=data: command(data)) for data in ("absent.json", "data.json"))
    first, second = offline_runs()
    assert (crashed.value, first.exit_codes, finished.value, second.exit_codes) == (2, [1], 0, [0])
    for text in (first.console, Path("trainer_output/train.log").read_text()):
        assert "Traceback" in text
        assert "absent.json" in text
    assert "--max_steps 1 --report_to wandb --hub_token <hidden>" in second.config["command"]
    written = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file()) + finished.stderr.encode()
    assert [secret for secret in secrets if secret.encode() in written] == []
