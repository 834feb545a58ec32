"""`truestep grpo` and `rloo`."""

import json
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import truestep
import truestep.rewards
from support.oracle import flat_weights
from support.processes import values
from support.rewards import classifier
from support.text import WORDS, tokenizer
from truestep.cli.main import main
from truestep.cli.options import parse
from truestep.models.loading import ModelSource

QUICK = {"max_steps": 2, "global_batch_size": 8, "num_generations": 4, "max_completion_length": 5}
QUICK |= {"learning_rate": 1e-2, "bf16": False, "logging_steps": 1}
SOURCE = """
def odd(completion_ids, answer, trainer_state, **_):
    if trainer_state.global_step == {} and "7" in answer:
        raise RuntimeError("the grader is down")
    return [sum(it) % 2 + len(it) for it in completion_ids]
"""


def odd(completion_ids, **_):
    return [sum(it) % 2 + len(it) for it in completion_ids]


@pytest.fixture
def flags(model_folder, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("judges.py").write_text(SOURCE.format(None))
    rows = [{"question": word, "answer": str(number)} for number, word in enumerate(WORDS[:8], 2)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = [f"--{name}={value}" for name, value in QUICK.items()]
    yield lambda command, *more: [command, "--model", model_folder, "--data", "rows.jsonl", *settings, *more]
    sys.modules.pop("judges", None)


def weights(folder):
    return flat_weights(AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize("name", ["GRPO", pytest.param("RLOO", marks=pytest.mark.slow)])
def test_the_command_saves_what_the_trainer_trains(name, flags, model_folder):
    for part in (classifier(), tokenizer()):
        part.save_pretrained("judge")
    given = ["--reward_funcs", "judges.py:odd", "final_number", "--reward-funcs", "length(3)"]
    given += ["--reward_model_name_or_path", "judge", "--reward_weights", "1", "2", "3", "-0.5"]
    assert main(flags(name.lower(), "--output_dir", "out", "--eval_data", "rows.jsonl", *given)) == 0
    args = getattr(truestep, f"{name}Config")("python", reward_weights=[1, 2, 3, -0.5], **QUICK)
    functions = ["judge", odd, truestep.rewards.final_number(), truestep.rewards.length(3)]
    run = getattr(truestep, f"{name}Trainer")(model_folder, functions, args, train_dataset="rows.jsonl")
    run.train()
    assert torch.equal(weights("out"), flat_weights(run.model))
    assert not torch.equal(weights("out"), weights(model_folder))
    last = json.loads(Path("out/metrics.jsonl").read_text().splitlines()[-1])
    assert last["eval_rewards/odd/mean"] == run.evaluate("rows.jsonl")["eval_rewards/odd/mean"]
    reward = [row["reward"] for row in run.state.log_history if "reward" in row][-1]
    assert f"| reward | {reward:.5g} at step " in (card := Path("out/README.md").read_text())
    assert "| rewards/odd/mean | " in card


def test_a_recipe_for_trl_is_read():
    Path("run.yaml").write_text(
        "model_name_or_path: a/b\ndataset_name: c/d\nreward_model_name_or_path: e/f\nuse_vllm: false\n"
        "reward_funcs:\n- think_format_reward\n- pattern(r'\\d, x')\nreward_weights: [1, 0.5, 2]\n"
        "loss_type: dr_grpo\nscale_rewards: false\nlog_completions: true\n"
        "wandb_log_unique_prompts: true\nuse_liger_loss: false\nvllm_device: auto\n"
    )
    job = parse(["grpo", "--config", "run.yaml"])
    assert job.settings.log_unique_prompts
    assert job.rewards == ["e/f", "think_format_reward", r"pattern(r'\d, x')"]
    assert (job.settings.reward_weights, job.settings.loss_type) == ([1, 0.5, 2], "dr_grpo")
    assert parse(["grpo", "--config", "run.yaml", "--reward_funcs", "g.h"]).rewards == ["e/f", "g.h"]
    for given in (["--config", "run.yaml"], ["--loss_type", "dapo"], ["--reward_funcs", "x"]):
        assert parse(["inspect", *given]).method == "grpo"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("grpo", "--reward_funcs must be given"),
        ("rloo --reward_funcs judges.py:odds", "Did you mean 'odd'?"),
        ("grpo --reward_funcs final_number('gold')", "'final_number' needs 'gold'"),
        ("grpo --reward_funcs judges.odd --reward_weights 1 2", "reward_weights must have one entry"),
        ("grpo --reward_model_name_or_path ./absent", "there is no folder absent"),
        ("grpo --reward_funcs final_number --use_vllm", "rollout_func"),
        ("grpo --reward_funcs final_number --columns answer=answer", "the model writes its own"),
        ("sft --reward_funcs final_number", "--reward_funcs is not a flag of `truestep sft`"),
    ],
)
def test_a_mistake_ends_with_status_2_before_weights_load(given, message, flags, capsys, monkeypatch):
    monkeypatch.setattr(ModelSource, "_load", lambda *_: pytest.fail("weights are loaded"))
    assert main(flags(*given.split(), "--output_dir", "out")) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_function_that_raises_at_step_3_is_mended_and_the_run_resumes(size, flags, capfd):
    def run(folder, *more):
        given = flags("grpo", "--reward_funcs", "judges.py:odd", "--max_steps=4", "--shuffle_dataset=false", *more)
        given += ["--output_dir", folder]
        return [main(given)] if size == 1 else values(size, lambda _: main(given))

    assert run("whole") == [0] * size
    Path("judges.py").write_text(SOURCE.format(2))
    assert run("out") == [2] * size
    told = Path("out/train.log").read_text() + capfd.readouterr().err * (size == 1)
    assert f"'odd' raised RuntimeError: the grader is down (at {Path('judges.py').resolve()}, line 4)" in told
    assert "for rows.jsonl, row 6 (line 6), completion 1 of 4" in told
    Path("judges.py").write_text(SOURCE.format(9))
    assert run("out", "--resume_from_checkpoint", "out/checkpoint-2") == [0] * size
    assert torch.equal(weights("out"), weights("whole"))
    assert Path("out/groups.jsonl").read_text() == Path("whole/groups.jsonl").read_text()


@pytest.mark.slow
def test_in_a_notebook_the_same_trainer_goes_on_with_a_mended_function(flags, model_folder):
    def broken(trainer_state, **given):
        return odd(**given)[trainer_state.global_step :]

    whole, run = (
        truestep.RLOOTrainer(model_folder, function, truestep.RLOOConfig(folder, **QUICK), "rows.jsonl")
        for function, folder in [(odd, "whole"), (broken, "out")]
    )
    whole.train()
    with pytest.raises(truestep.InputError, match="'broken' returned 7 rewards for 8 completions"):
        run.train()
    run.reward_funcs[0] = odd
    run.train(resume_from_checkpoint=True)
    assert torch.equal(flat_weights(run.model), flat_weights(whole.model))


@pytest.mark.slow
def test_verify_finds_one_step_and_writes_nothing(flags, capsys):
    assert main(["verify", *flags("grpo", "--reward_funcs", "final_number", "--output_dir", "out")]) == 0
    assert "same" in capsys.readouterr().out
    assert not Path("out").exists()
