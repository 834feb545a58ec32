"""`--nproc_per_node`: several processes behave as one."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from support.oracle import flat_weights, gap
from support.runs import trainer
from support.text import rows
from truestep import InputError
from truestep.cli.main import main
from truestep.cli.options import parse

SLOW_REWARD = """
import os, pathlib, time

def reward(completions, **_):
    pathlib.Path("in-a-step").touch()
    time.sleep(float(os.environ["SECONDS_A_STEP"]))
    return [float(len(str(it))) for it in completions]
"""


@pytest.fixture
def flags(model_folder):
    Path("rows.json").write_text(json.dumps(rows("chat pair", 20)))
    return ["--model", model_folder, "--data", "rows.json", "--no_bf16", "--optim", "sgd", "--learning_rate", "0.1"]


@contextmanager
def started(*arguments, **variables):
    """Runs the command as a terminal's job, and yields it with its ranks, of which none may outlive it."""
    command = [sys.executable, "-m", "truestep", *arguments]
    with Path("said").open("w") as said:
        job = subprocess.Popen(command, stdout=said, stderr=said, process_group=0, env=os.environ | variables)
    ranks = []
    try:
        wait_until(lambda: job.poll() is not None or len(psutil.Process(job.pid).children()) == 2)
        ranks = psutil.Process(job.pid).children()
        yield job, ranks
        wait_until(lambda: not any(it.is_running() and it.status() != "zombie" for it in ranks), 20)
    finally:
        for process in (job, *(it for it in ranks if it.is_running())):
            process.kill()
        job.wait(10)
    assert "Traceback" not in Path("said").read_text()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def in_a_step(flags, seconds):
    Path("slow.py").write_text(SLOW_REWARD)
    Path("rows.json").write_text(json.dumps([{"prompt": f"the red fox {it}"} for it in range(8)]))
    more = "--reward_funcs slow.py:reward --num_generations 4 --max_completion_length 4 --output_dir out"
    with started("grpo", *flags, *more.split(), "--nproc_per_node=2", SECONDS_A_STEP=str(seconds)) as (job, ranks):
        wait_until(Path("in-a-step").exists)
        yield job, ranks


@pytest.mark.parametrize(
    ("given", "size"),
    [("", 8), ("--global_batch_size 6", 6), ("--gradient_accumulation_steps 2 --global_batch_size 48", 48)],
)
def test_a_step_keeps_its_size(given, size, flags):
    assert parse(["sft", *flags, "--nproc_per_node", "3", *given.split()]).settings.global_batch_size == size


def test_settings_are_checked_as_the_processes_will_read_them(flags):
    Path("run.yaml").write_text("nproc_per_node: 4\nper_device_train_batch_size: 2\nreward_funcs: final_number")
    job = parse(["grpo", *flags, "--config", "run.yaml"])  # one process would have no whole group of 8
    assert (job.processes, job.settings.global_batch_size) == (4, None)
    with pytest.raises(InputError, match="num_generations"):
        parse(["grpo", *flags, "--config", "run.yaml", "--nproc_per_node", "3"])


@pytest.mark.parametrize(("gpus", "more", "count"), [(4, [], 4), (4, ["--use_cpu"], 1), (0, [], 1)])
def test_auto_is_a_process_for_each_gpu(gpus, more, count, flags, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert parse(["sft", *flags, "--nproc_per_node", "auto", *more]).processes == count


@pytest.mark.parametrize(
    ("value", "variables", "message"),
    [
        ("0", {}, "nproc_per_node must be at least 1"),
        ("all", {}, "nproc_per_node must be a whole number"),
        ("3", {}, "each process needs a GPU, and this one sees 2"),
        ("2", {"WORLD_SIZE": "2", "RANK": "0"}, "a launcher has started this one"),
        ("2", {"SLURM_STEP_NUM_TASKS": "2"}, "a launcher has started this one"),
    ],
)
def test_it_is_refused(value, variables, message, flags, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for name, it in variables.items():
        monkeypatch.setenv(name, it)
    assert main(["sft", *flags, "--nproc_per_node", value]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("gpus", [1, 4])
def test_a_trainer_names_the_gpus_that_it_leaves_idle(gpus, monkeypatch, said):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    trainer("sft", rows("text", 2), use_cpu=False)
    assert ("GPUs are visible, and one is used" in said()) == (gpus > 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("two", "one"), [("", ""), ("--per_device_train_batch_size 3 --fsdp", "--global_batch_size 6")]
)
def test_two_processes_make_the_update_of_one(two, one, flags, model_folder):
    with started("dpo", *flags, "--output_dir=two", "--max_steps=3", "--nproc_per_node=2", *two.split()) as (job, _):
        assert job.wait(200) == 0
    assert main(["dpo", *flags, "--output_dir=one", "--max_steps=3", *one.split()]) == 0
    before, alone, together = (
        flat_weights(AutoModelForCausalLM.from_pretrained(it)) for it in (model_folder, "one", "two")
    )
    assert gap(together - before, alone - before) < 1e-3
    said = Path("said").read_text()
    assert f"examples in a step: {6 if two else 8}, over 2 processes" in said
    assert ("where one process would take 3" in said) == bool(two)


@pytest.mark.slow
def test_verify_runs_on_them(flags):
    with started("verify", "dpo", *flags, "--nproc_per_node=2") as (job, _):
        assert job.wait(200) == 0
    assert Path("said").read_text().count("same") == 3


@pytest.mark.slow
@pytest.mark.parametrize("mistake", ["--data=absent.json", "--output_dir=rows.json"], ids=["of all", "of rank 0"])
def test_a_mistake_is_told_once(mistake, flags):
    with started("dpo", *flags, mistake, "--nproc_per_node=2") as (job, _):
        assert job.wait(200) == 2
    [line] = Path("said").read_text().splitlines()
    assert line.startswith("truestep: error: ")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("send", "number", "seconds"),
    [(os.killpg, signal.SIGINT, 2), (os.kill, signal.SIGTERM, 35), (os.kill, signal.SIGKILL, 2)],
    ids=["Ctrl-C", "SIGTERM in a step that outlasts torchrun's patience", "the launcher is killed"],
)
def test_a_signal_lets_the_step_end_and_be_saved(send, number, seconds, flags):
    with in_a_step(flags, seconds) as (job, ranks):
        listening = [it for process in (psutil.Process(job.pid), *ranks) for it in process.net_connections()]
        assert {it.laddr.ip.removeprefix("::ffff:") for it in listening} == {"127.0.0.1"}
        send(job.pid, number)
        assert job.wait(200) == (-number if number == signal.SIGKILL else 128 + number)
    assert [it.name for it in Path("out").glob("checkpoint-*")] == ["checkpoint-1"]
    assert Path("said").read_text().count("truestep: interrupted") == (number == signal.SIGINT)


@pytest.mark.slow
def test_a_second_ctrl_c_stops_at_once(flags):
    with in_a_step(flags, 1000) as (job, _):
        job.send_signal(signal.SIGINT)
        wait_until(lambda: "stopping after this step" in Path("said").read_text())
        job.send_signal(signal.SIGINT)
        assert job.wait(60) == 130
    assert not list(Path("out").glob("checkpoint-*"))


@pytest.mark.slow
def test_a_rank_that_is_killed_ends_the_others(flags):
    with in_a_step(flags, 1000) as (job, ranks):
        ranks[1].kill()
        assert job.wait(60) == 128 + signal.SIGKILL
    assert "was killed" in Path("said").read_text()
