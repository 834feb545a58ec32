"""Kills, signals, damage, a full disk and a second job."""

import json
import os
import pickle
import resource
import runpy
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoModelForCausalLM, TrainerCallback

from support.models import tiny_model
from support.oracle import flat_weights
from support.processes import outcomes, values
from support.runs import StopAt, history, trainer
from support.tasks import pad
from support.text import rows, token_rows
from truestep import InputError, TruestepError
from truestep.checkpoint.manifest import write_manifest
from truestep.cli.main import main

SOAK = Path(__file__).parents[2] / "benchmarks" / "soak.py"


def run(objective="sft", **options):
    options = {"save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch", "learning_rate": 1e-2, **options}
    return trainer(
        objective, token_rows("sft", 12), tiny_model("gpt2", resid_pdrop=0.2), global_batch_size=2, **options
    )


def final_weights(resume=None, **options):
    (it := run(**options)).train(resume)
    return flat_weights(it.model)


def unbroken(**options):
    weights = final_weights(**options)
    shutil.rmtree("out")
    return weights


class During(TrainerCallback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_step_begin(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            self.act()


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda path: os.truncate(path, 100), "model.safetensors has 100 bytes"),
        ("optimizer/whole.safetensors", flip_a_byte, "does not match its checksum"),
        ("training.pt", os.remove, "training.pt cannot be read"),
        ("manifest.json", os.remove, "no manifest.json"),
        (
            "manifest.json",
            lambda path: path.write_text(path.read_text().replace('"step": 4', '"step": 5')),
            "its own checksum",
        ),
    ],
)
def test_a_damaged_checkpoint_is_passed_over_or_by_path_refused(name, damage, message, said):
    expected = unbroken()
    run(callbacks=[StopAt(4)]).train()
    damage(Path("out/checkpoint-4", name))
    with pytest.raises(InputError, match=message):
        run().train("out/checkpoint-4")
    assert torch.equal(final_weights(True), expected)
    assert "Passing over out/checkpoint-4" in said()
    assert torch.equal(final_weights("out/checkpoint-4"), expected)  # it has been written anew


def test_checkpoints_that_hold_only_a_model_load_but_are_never_trained_over():
    weights = final_weights(save_only_model=True)
    assert torch.equal(flat_weights(AutoModelForCausalLM.from_pretrained("out/checkpoint-6")), weights)
    with pytest.raises(InputError, match="None of the checkpoints in out can be resumed"):
        run().train(True)
    with pytest.raises(InputError, match="there is no folder"):
        run().train("out/checkpoint-7")


def test_a_newer_format_is_refused():
    run().train()
    (path := Path("out/checkpoint-6/manifest.json")).write_text(
        json.dumps(json.loads(path.read_text()) | {"format_version": 2})
    )
    with pytest.raises(InputError, match="format version 2, but this truestep reads up to version 1"):
        run().train(True)


def test_loading_runs_no_code():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    run().train()
    folder = Path("out/checkpoint-6")
    facts = {name: it for name, it in json.loads((folder / "manifest.json").read_text()).items() if name != "sha256"}
    (folder / "manifest.json").unlink()
    (folder / "training.pt").write_bytes(pickle.dumps(Payload(), 2))
    write_manifest(folder, facts)
    with pytest.raises(InputError, match="more than tensors and plain values"):
        run().train(True)
    assert not Path("ran").exists()


def test_a_run_that_overwrote_another_resumes_itself_and_prunes_only_its_own():
    run(save_steps=5).train()
    options = {"learning_rate": 0.5, "save_total_limit": 1, "overwrite_output_dir": True, "max_steps": 4}
    run(callbacks=[StopAt(2)], **options).train()
    (resumed := run(**options)).train(True)
    assert history(resumed, "learning_rate") == [0.5] * 4
    assert sorted(path.name for path in Path("out").glob("checkpoint-*")) == [
        "checkpoint-4",
        "checkpoint-5",
        "checkpoint-6",
    ]


def test_a_kill_after_any_write_of_a_save_leaves_a_run_that_resumes():
    # Both the step and its epoch's end save, so one checkpoint replaces another, with only one kept.
    class Twice(TrainerCallback):
        def on_epoch_end(self, args, state, control, **_):
            control.should_save = True

    options = {"save_steps": 3, "save_total_limit": 1, "callbacks": [Twice()]}
    expected = unbroken(**options)

    def killed_at(number):
        def count(function):
            def counted(*arguments, **named):
                result = function(*arguments, **named)
                calls.append(function)
                if len(calls) == number:
                    os.kill(os.getpid(), signal.SIGKILL)
                return result

            return counted

        def arm():
            os.mkdir, os.rename, os.rmdir, shutil.rmtree = map(count, (os.mkdir, os.rename, os.rmdir, shutil.rmtree))

        calls = []
        run(**options | {"callbacks": [Twice(), During(6, arm)]}).train()

    for number in range(1, 100):
        [outcome] = outcomes(1, lambda _, number=number: killed_at(number))
        (it := run(**options)).train(True)
        assert (torch.equal(flat_weights(it.model), expected), list(Path("out").glob(".*"))) == (True, [])
        assert "Resuming from" in Path("out/train.log").read_text()
        shutil.rmtree("out")
        if outcome.exit_code == 0:
            break
    assert 15 < number < 99


@pytest.mark.parametrize(("kills", "size", "fsdp"), [(6, 1, False), (3, 2, True)])
@pytest.mark.slow
def test_a_short_soak(kills, size, fsdp):
    soak = runpy.run_path(str(SOAK))["soak"]
    soak.__globals__["STEPS"] = 10
    counts = soak(kills, size, fsdp)
    assert (counts["runs equal"] > 0, counts["runs that differ"]) == (True, 0)


@pytest.mark.parametrize(("size", "fsdp"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.slow_unless(lambda number, size, fsdp: size == 1 or fsdp == (number == signal.SIGTERM))
def test_a_signal_to_any_process_finishes_the_step_and_saves(number, size, fsdp):
    options = {
        "fsdp": fsdp,
        "save_strategy": "no",
        "eval_strategy": "steps",
        "eval_steps": 3,
        "eval_dataset": token_rows("sft", 2),
    }
    expected = values(size, lambda _: final_weights(**options))[0]

    def interrupted(rank):
        run(callbacks=[During(3, lambda: signal.raise_signal(number))] * (rank == size - 1), **options).train()

    for outcome in outcomes(size, interrupted):
        assert outcome.error.code == 143 if number == signal.SIGTERM else isinstance(outcome.error, KeyboardInterrupt)
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-3"]
    assert torch.equal(values(size, lambda _: final_weights(True, **options))[0], expected)
    logged = map(json.loads, Path("out/metrics.jsonl").read_text().splitlines())
    assert [row["step"] for row in logged if "eval_loss" in row] == [3, 6]


def test_a_second_ctrl_c_stops_at_once_and_the_handlers_are_put_back():
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt):
        run(callbacks=[During(1, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])]).train()
    assert (
        list(Path("out").glob("checkpoint-*")),
        (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)),
    ) == ([], before)


def test_sigterm_to_the_whole_job_spares_the_loader_workers_until_the_save():
    def job(_):
        os.setsid()

        def as_a_scheduler_does():
            if (child := os.fork()) == 0:
                os.killpg(0, signal.SIGTERM)
                os._exit(0)
            os.waitpid(child, 0)
            time.sleep(0.3)

        run("any", data_collator=pad, dataloader_num_workers=2, callbacks=[During(3, as_a_scheduler_does)]).train()

    assert outcomes(1, job)[0].error.code == 143
    assert Path("out/checkpoint-3").exists()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_the_commands_status_says_that_it_was_stopped(number, status, model_folder):
    Path("rows.json").write_text(json.dumps(rows("text", 8)))

    def command(_):
        once = [number]
        register_optimizer_step_pre_hook(lambda *_: (once and signal.raise_signal(once.pop())) or None)
        return main(["sft", "--model", model_folder, "--data", "rows.json", "--output_dir", "out"])

    [outcome] = outcomes(1, command)
    assert (outcome.value, "Stopped after step 1, which is saved" in outcome.stderr) == (status, True)


@pytest.mark.parametrize("limit", [2_000, 50_000])
@pytest.mark.parametrize(("size", "fsdp"), [(1, False), (2, True)])
@pytest.mark.slow_unless(lambda fsdp, limit: not fsdp or limit == 50_000)
def test_a_full_disk_is_named_and_the_first_checkpoint_resumes(size, fsdp, limit):
    def fill():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))

    def train(_):
        try:
            run(callbacks=[During(4, fill)], save_total_limit=1, fsdp=fsdp).train()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))

    for outcome in outcomes(size, train):
        assert isinstance(outcome.error, TruestepError)
        assert "could not be saved in out" in str(outcome.error)
    assert [path.name for path in Path("out").iterdir() if path.is_dir()] == ["checkpoint-2"]
    assert run().train(True).global_step == 6


def test_a_second_job_is_refused_and_a_killed_jobs_lock_is_not_in_the_way():
    def second_job():
        [outcome] = outcomes(1, lambda _: run().train(True))
        assert f"is in use by another job (process {os.getpid()} on" in str(outcome.error)

    run(callbacks=[During(3, second_job), StopAt(4)]).train()
    outcomes(1, lambda _: run(callbacks=[During(5, lambda: os.kill(os.getpid(), signal.SIGKILL))]).train(True))
    assert Path("out/.lock").exists()
    assert run().train(True).global_step == 6
