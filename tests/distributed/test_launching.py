"""Launchers, hosts, and what is printed and written."""

import atexit
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback

from support.models import tiny_model
from support.oracle import flat_weights, gap
from support.processes import free_port, outcomes, torchrun_variables, values
from support.runs import history, trainer
from support.tasks import pad, task
from support.text import rows, token_rows
from truestep import InputError, SFTConfig
from truestep.cli.main import main
from truestep.distributed.launch import Launch, current_launch, rendezvous_variables

ddp_and_fsdp = pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])


def command(model_folder, output_dir, *more):
    Path("pairs.json").write_text(json.dumps(rows("chat pair", 14)))
    flags = "--global_batch_size 4 --optim sgd --learning_rate 0.1 --no_bf16 --num_train_epochs 1 --logging_steps 1"
    return [
        "dpo",
        "--model",
        model_folder,
        "--data",
        "pairs.json",
        "--eval_fraction",
        "0.2",
        "--output_dir",
        output_dir,
        *flags.split(),
        *more,
    ]


def losses(folder):
    logged = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return [row[name] for row in logged for name in ("loss", "eval_loss") if name in row]


def test_two_torchrun_agents_train_and_evaluate_as_one_process_does(model_folder):
    launcher = f"-m torch.distributed.run --nnodes 2 --master_addr 127.0.0.1 --master_port {free_port()}".split()
    # Each rank's stderr goes to a file of its own, since an agent may warn that the other one closed their store.
    launcher += ["--redirects", "2"]
    arguments = ["-m", "truestep", *command(model_folder, "two", "--fsdp")]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONFAULTHANDLER": "1"}
    agents = [
        subprocess.Popen(
            [sys.executable, *launcher, "--node_rank", host, "--log_dir", f"host-{host}", *arguments], env=environment
        )
        for host in "01"
    ]
    deadline = time.monotonic() + 200
    # An agent whose process has ended well waits for minutes for one whose process has not.
    while None in (codes := [it.poll() for it in agents]) and not any(codes) and time.monotonic() < deadline:
        time.sleep(0.1)
    for agent in agents:
        agent.terminate()
    first, second = (next(Path(f"host-{host}").rglob("stderr.log")).read_text() for host in "01")
    assert codes == [0, 0], first + second
    assert ("over 2 processes (FSDP2)" in first, second) == (True, "")

    assert main(command(model_folder, "one")) == 0
    assert losses("two") == pytest.approx(losses("one"), rel=1e-5)
    assert gap(*(flat_weights(AutoModelForCausalLM.from_pretrained(it)) for it in ("two", "one"))) < 1e-6


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs Linux")
@ddp_and_fsdp
def test_the_threads_of_the_last_meeting_end_before_python_does(fsdp):
    def threads():
        return {it.parent.name for it in Path("/proc/self/task").glob("*/comm") if "gloo_runloop" in it.read_text()}

    def train(rank):
        torch.distributed.init_process_group("gloo")
        scripts_own = set(os.listdir("/proc/self/task"))  # which may not have named themselves yet
        run = trainer("sft", rows("text", 4), fsdp=fsdp)
        run.train()
        of_meetings = threads() - scripts_own
        atexit._run_exitfuncs()
        return len(of_meetings), len(of_meetings & threads())

    assert values(2, train) == [(2, 0)] * 2


def test_under_sruns_variables(model_folder):
    def srun(rank, size, port):
        job = {"SLURM_JOB_ID": 0, "SLURM_STEP_ID": 0, "SLURM_STEP_NODELIST": "localhost", "MASTER_PORT": port}
        return job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_STEP_NUM_TASKS": size, "SLURM_NTASKS": size}

    arguments = command(model_folder, "out")
    first, second = outcomes(2, lambda _: main(arguments), srun)
    assert (first.value, second.value, second.stderr) == (0, 0, "")
    assert "over 2 processes (DDP)" in first.stderr
    assert len(losses("out")) == 4


@pytest.mark.parametrize(
    ("hosts", "first"), [("gpu[07-09,12],login1", "gpu07"), ("a1,b[1-2]", "a1"), ("rack[2,3]-n[01-04]", "rack2-n01")]
)
def test_slurms_first_host_holds_the_rendezvous(hosts, first, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NODELIST", hosts)
    assert rendezvous_variables(Launch(1, 2, 1))["MASTER_ADDR"] == first


def test_a_batch_script_without_srun_is_one_process(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert current_launch().size == 1


def test_a_mistake_on_the_command_line_is_told_once(model_folder):
    arguments = command(model_folder, "out", "--max_length", "2")
    first, second = outcomes(2, lambda _: main(arguments))
    assert (first.value, second.value, first.stderr.count("truestep: error:"), second.stderr) == (2, 2, 1, "")


def test_a_group_that_the_script_made_is_used():
    def train(rank):
        torch.distributed.init_process_group("gloo", f"file://{Path('meeting').absolute()}", rank=rank, world_size=2)
        return trainer("sft", rows("text", 8), per_device_train_batch_size=2).train().global_step

    assert values(2, train, variables=lambda *_: {}) == [2, 2]


def test_accelerates_variables_give_fsdp_or_a_refusal(monkeypatch, said):
    def accelerate(*place):
        return torchrun_variables(*place) | {"ACCELERATE_USE_FSDP": "true", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}

    def start(_):
        model = trainer("sft", None, "saved").model
        return (
            type(model.lm_head.weight).__name__,
            flat_weights(model),
            model(torch.tensor([[4, 5, 6]])).logits.detach(),
        )

    tiny_model("qwen3").save_pretrained("saved")
    for kind, *found in values(2, start, variables=accelerate):
        assert kind == "DTensor"
        torch.testing.assert_close(found, start(0)[1:])

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    trainer("sft", None)
    assert "ACCELERATE_MIXED_PRECISION=bf16 has no effect" in said()
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(InputError, match=r"asks for DeepSpeed.*set fsdp=True"):
        trainer("sft", None)


def test_spellings_of_fsdp():
    spellings = [True, "true", "full_shard auto_wrap", ["auto_wrap", "full_shard"], "full_shard", "", [], "false"]
    assert [bool(SFTConfig(fsdp=it).fsdp) for it in spellings] == [True] * 5 + [False] * 3
    with pytest.raises(InputError, match="fsdp must be"):
        SFTConfig(fsdp="full_shard offload")


def test_rows_are_tokenised_by_one_process():
    def build(_):
        formatted = []
        trainer("sft", rows("text", 5), formatting_func=lambda row: formatted.append(row) or row["text"])
        return len(formatted)

    assert values(2, build) == [5, 0]


@ddp_and_fsdp
@pytest.mark.parametrize("kind", ["tied", "experts", "lora", "plain module"])
@pytest.mark.slow_unless(lambda kind, fsdp: fsdp or kind == "tied")
def test_the_best_checkpoint_is_loaded_and_what_is_saved_loads_whole(kind, fsdp):
    def train(_):
        options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "save_strategy": "steps"}
        options |= {"global_batch_size": 2, "greater_is_better": True, "save_total_limit": 1, "fsdp": fsdp}
        if kind == "plain module":
            it = task(kind)
            run = trainer("any", it.rows, it.model, data_collator=pad, eval_dataset=it.rows, **options)
        else:
            options |= {"peft_config": LoraConfig(r=2, task_type="CAUSAL_LM")} if kind == "lora" else {}
            run = trainer("sft", token_rows("sft", 8), "base", eval_dataset=token_rows("sft", 8), **options)
        run.train()
        run.save_model()
        best = max(history(run, "eval_loss"))
        assert run.state.best_global_step < run.state.global_step
        assert run.evaluate()["eval_loss"] == pytest.approx(best, rel=1e-6)
        return flat_weights(run.model)

    tiny_model("mixtral" if kind == "experts" else "qwen3").save_pretrained("base")
    weights = values(2, train)[1]
    if kind != "plain module":
        loader = AutoPeftModelForCausalLM if kind == "lora" else AutoModelForCausalLM
        assert torch.equal(flat_weights(loader.from_pretrained("out")), weights)
    assert len(Path("out/metrics.jsonl").read_text().splitlines()) == 10


@ddp_and_fsdp
def test_callbacks_on_one_process_can_generate_and_stop_the_run(fsdp):
    class Sampling(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.is_world_process_zero:
                self.sample = model.generate(torch.tensor([[4, 5]]), max_new_tokens=3).tolist()
                control.should_training_stop = state.global_step == 2

    def train(_, **more):
        run = trainer("sft", token_rows("sft", 12), global_batch_size=2, callbacks=[it := Sampling()], **more)
        return run.train().global_step, getattr(it, "sample", None)

    assert values(2, lambda rank: train(rank, fsdp=fsdp)) == [train(0), (2, None)]


@ddp_and_fsdp
@pytest.mark.parametrize("objective", ["sft", "dpo"])
@pytest.mark.slow_unless(lambda objective, fsdp: fsdp == (objective == "dpo"))
def test_verify_and_a_second_run(objective, fsdp):
    def train(_, **more):
        run = trainer(objective, token_rows(objective, 6), global_batch_size=3, **more)
        assert all(row["same"] for row in run.verify())
        run.train()
        trainer("sft", token_rows("sft", 4, seed=1), run.model, global_batch_size=4, **more).train()
        return flat_weights(run.model)

    assert gap(values(2, lambda rank: train(rank, fsdp=fsdp))[0], train(0)) < 1e-6


def test_processes_draw_their_own_dropout():
    class Drawing(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.drawn = torch.rand(1).item()

    def train(_):
        trainer("sft", rows("text", 2), callbacks=[it := Drawing()]).train()
        return it.drawn

    first, second = values(2, train)
    assert first == train(0) != second
