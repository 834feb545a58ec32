"""TRL's own scripts, as they are installed, with only the package name in their imports changed."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch
import trl
import yaml
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from support import processes
from support.models import tiny_model
from support.oracle import flat_weights, gap
from support.rewards import classifier
from support.text import tokenizer
from truestep import InputError
from truestep.cli.main import main

KINDS = {"sft": "chat completion", "dpo": "chat pair"}
# One step takes all eight rows, so that the order, which is not TRL's, does not matter.
SETTINGS = {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "max_steps": 2,
    "optim": "sgd",
    "learning_rate": 0.1,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_strategy": "no",
    "report_to": "none",
    "dataloader_pin_memory": False,
}
LORA = {"use_peft": True, "lora_r": 4, "lora_dropout": 0.0, "lora_target_modules": "all-linear"}


@pytest.fixture
def script(monkeypatch):
    def run(name, *flags, package="truestep"):
        source = Path(trl.__file__).with_name("scripts").joinpath(f"{name}.py").read_text(encoding="utf-8")
        source, changes = re.subn(r"^(\s*)from trl\b", rf"\1from {package}", source, flags=re.MULTILINE)
        assert changes == (4 if name in ("grpo", "rloo") else 2)
        monkeypatch.setattr(sys, "argv", [f"{name}.py", *flags])
        exec(compile(source, f"{name}.py", "exec"), {"__name__": "__main__"})

    return run


def as_flags(settings):
    return [part for name, it in settings.items() for part in [f"--{name}", str(it)][: 1 if it is True else 2]]


def as_recipe(settings):
    Path("recipe.yaml").write_text(yaml.safe_dump(settings))
    return ["--config", "recipe.yaml"]


def loaded(folder):
    is_adapter = Path(folder, "adapter_config.json").exists()
    return (AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM).from_pretrained(folder)


def logged(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("lora", [{}, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.slow_unless(lambda name, lora: bool(lora) == (name == "dpo"))
def test_a_script_gives_one_model_from_flags_and_from_a_recipe(
    script, dataset_folder, model_folder, name, lora, capsys
):
    settings = SETTINGS | lora | {"model_name_or_path": model_folder, "dataset_name": dataset_folder(KINDS[name])}
    script(name, *as_flags(settings), "--output_dir", "flags")
    assert "Model saved to flags" in capsys.readouterr().out
    script(name, *as_recipe(settings | {"output_dir": "overridden"}), "--output_dir", "recipe")
    assert main([name, *as_recipe(settings), "--output_dir", "command"]) == 0

    model = loaded("flags")
    for other in ("recipe", "command"):
        assert torch.equal(flat_weights(loaded(other)), flat_weights(model))
        assert logged(other)[0]["eval_loss"] == logged("flags")[0]["eval_loss"]
    ids = torch.tensor([[5, 6, 7]])
    assert gap(model(ids).logits, loaded(model_folder)(ids).logits) > 1e-3
    assert (Path("flags/adapter_config.json").exists(), Path("overridden").exists()) == (bool(lora), False)
    assert AutoTokenizer.from_pretrained("flags").chat_template
    assert re.search(r"\| eval_loss \| [\d.]+ at step 2 \|", Path("command/README.md").read_text())


def test_the_dpo_script_gives_the_model_that_it_gives_with_trl(script, dataset_folder, model_folder):
    settings = SETTINGS | {"model_name_or_path": model_folder, "dataset_name": dataset_folder("chat pair")}
    settings |= {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "eval_strategy": "no"}
    for package in ("truestep", "trl"):
        script("dpo", *as_recipe(settings), "--output_dir", package + "-out", package=package)
    first, ours, theirs = (flat_weights(loaded(it)) for it in (model_folder, "truestep-out", "trl-out"))
    assert gap(ours - first, theirs - first) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kto", "reward"])
def test_so_do_the_scripts_of_kto_and_reward_models(script, dataset_folder, model_folder, name):
    settings = SETTINGS | {"model_name_or_path": model_folder, "dataset_name": dataset_folder("chat pair")}
    settings |= {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "eval_strategy": "no"}
    settings |= {"train_sampling_strategy": "sequential"}
    for package in ("truestep", "trl"):
        script(name, *as_recipe(settings), "--output_dir", package + "-out", package=package)
    kind = AutoModelForSequenceClassification if name == "reward" else AutoModelForCausalLM
    folders = model_folder, "truestep-out", "trl-out"
    first, ours, theirs = (flat_weights(kind.from_pretrained(it).model) for it in folders)
    assert gap(ours - first, theirs - first) < 1e-4


@pytest.mark.slow
def test_the_distillation_script_gives_the_model_of_the_command(script, dataset_folder, model_folder):
    tiny_model(seed=1).save_pretrained("teacher")
    settings = SETTINGS | {"model_name_or_path": model_folder, "dataset_name": dataset_folder("chat completion")}
    recipe = as_recipe(settings | {"teacher_model_name_or_path": "teacher"})
    script("distillation", *recipe, "--output_dir", "script")
    assert main(["distill", *recipe, "--output_dir", "command"]) == 0
    first, ours, commands = (flat_weights(loaded(it)) for it in (model_folder, "script", "command"))
    assert torch.equal(ours, commands)
    assert not torch.equal(ours, first)


@pytest.mark.parametrize("name", ["grpo", pytest.param("rloo", marks=pytest.mark.slow)])
def test_the_scripts_of_grpo_and_rloo_give_the_model_of_the_command(
    script, dataset_folder, model_folder, name, monkeypatch
):
    monkeypatch.setattr(sys, "path", list(sys.path))  # the script adds to it
    Path(f"for_{name}.py").write_text("def length(completions, **_):\n    return [len(str(it)) for it in completions]")
    classifier().save_pretrained("judge")
    tokenizer().save_pretrained("judge")
    settings = SETTINGS | {"model_name_or_path": model_folder, "dataset_name": dataset_folder("chat completion")}
    settings |= {"num_generations": 4, "max_completion_length": 5, "reward_model_name_or_path": "judge", "beta": 0.1}
    functions = [f"for_{name}.length", "think_format_reward", "get_soft_overlong_punishment"]
    recipe = as_recipe(settings | {"reward_funcs": functions, "logging_steps": 1})
    script(name, *recipe, "--output_dir", "script")
    assert main([name, *recipe, "--output_dir", "command"]) == 0
    first, ours, commands = (flat_weights(loaded(it)) for it in (model_folder, "script", "command"))
    assert torch.equal(ours, commands)
    assert not torch.equal(ours, first)
    assert {f"rewards/{it}/mean" for it in ("judge", "length", "think_format_reward")} <= logged("script")[0].keys()


def test_a_recipe_with_a_mixture_and_older_names_runs_both_ways(
    script, dataset_folder, model_folder, said, monkeypatch
):
    monkeypatch.setenv("FROM_THE_RECIPE", "")
    mixture = [{"path": dataset_folder("messages", "a")}, {"path": dataset_folder("messages", "bb"), "split": "test"}]
    settings = {name: it for name, it in SETTINGS.items() if name != "eval_strategy"} | {
        "env": {"FROM_THE_RECIPE": 1},
        "model_name_or_path": model_folder,
        "datasets": mixture,
        "test_split_size": 2,
        "evaluation_strategy": "steps",
        "learning_rate": "1e-2",
        "warmup_ratio": 0.5,
        "max_seq_length": 48,
        "torch_dtype": "bfloat16",
        "attn_implementation": "eager",
        "model_revision": "main",
        "overwrite_output_dir": True,
        "use_liger_kernel": True,
        "log_level": "info",
        "do_eval": True,
    }
    # With both, the script warns through accelerate's logger.
    script("sft", *as_recipe(settings | {"dataset_name": "unused", "dataset_mixer": 1}), "--output_dir", "script")
    assert main(["sft", *as_recipe(settings), "--output_dir", "command"]) == 0
    assert torch.equal(flat_weights(loaded("script")), flat_weights(loaded("command")))
    for folder in ("script", "command"):
        run = json.loads(Path(folder, "run.json").read_text())
        assert (run["data"]["train"]["rows"], run["data"]["eval"]["rows"]) == (9, 2)
        assert (run["settings"]["max_length"], run["settings"]["warmup_steps"]) == (48, 0.5)
        assert loaded(folder).dtype == torch.bfloat16
    assert os.environ["FROM_THE_RECIPE"] == "1"
    assert "use_liger_kernel has no effect" in said()
    assert re.search(r"'dataset_mixer' is not a setting.* It is ignored", said())


@pytest.mark.parametrize("way", ["script", "command"])
def test_loading_options_reach_from_pretrained(script, dataset_folder, model_folder, monkeypatch, way):
    seen, load = [], AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *a, **k: seen.append(k) or load(*a, **k))
    settings = SETTINGS | LORA | {"model_name_or_path": model_folder, "dataset_name": dataset_folder("text")}
    settings |= {"model_revision": "v2", "attn_implementation": "eager", "load_in_4bit": True, "output_dir": "out"}
    settings |= {"use_bnb_nested_quant": True, "model_init_kwargs": {"device_map": "auto"}, "optim": "paged_adamw_8bit"}
    script("sft", *as_recipe(settings)) if way == "script" else main(["sft", *as_recipe(settings)])
    [options] = seen
    quantisation = options["quantization_config"]
    assert (options["revision"], options["attn_implementation"]) == ("v2", "eager")
    assert options["device_map"] == {"": torch.device("cpu")}
    assert (quantisation.load_in_4bit, quantisation.bnb_4bit_use_double_quant) == (True, True)
    assert Path("out/adapter_model.safetensors").exists()


def test_all_refusals_of_a_recipe_come_in_one_message(script, capsys):
    settings = {"deepspeed": "zero3.json", "optim": "lomo", "bf16": True, "fp16": True, "lora_r": 0}
    flags = [*as_recipe(settings | {"datasets": [{"pth": "x"}], "model_name_or_path": "m"}), "--lerning_rate", "1"]
    with pytest.raises(InputError) as refusal:
        script("sft", *flags)
    assert main(["sft", *flags]) == 2
    for message in (str(refusal.value), capsys.readouterr().err):
        for part in (
            "deepspeed is not",
            "optim must be",
            "bf16 and fp16",
            "lora_r must",
            "entry 1: 'pth'",
            "--lerning",
        ):
            assert part in message


def test_a_script_pushes_its_model(script, dataset_folder, model_folder, hub, capsys):
    settings = SETTINGS | {"model_name_or_path": model_folder, "dataset_name": dataset_folder("text")}
    script("sft", *as_flags(settings), "--output_dir", "tuned", "--push_to_hub")
    assert "https://huggingface.co/me/tuned." in capsys.readouterr().out
    assert hub.commits[-1]["files"]["model.safetensors"] == Path("tuned/model.safetensors").read_bytes()


def test_a_script_runs_on_two_processes(script, dataset_folder, model_folder):
    settings = SETTINGS | {"model_name_or_path": model_folder, "datasets": [{"path": dataset_folder("text")}]}
    flags = as_recipe(settings | {"test_split_size": 2, "dataset_name": "unused", "gradient_accumulation_steps": 1})
    script("sft", *flags, "--output_dir", "one", "--per_device_train_batch_size", "8")
    sys.modules["accelerate"].PartialState._reset_state()
    processes.values(2, lambda _: script("sft", *flags, "--output_dir", "two"))
    first, one, two = (flat_weights(loaded(it)) for it in (model_folder, "one", "two"))
    assert gap(two - first, one - first) < 1e-4


def test_the_command_trains_on_only_the_train_split_of_a_folder_and_names_idle_settings(
    dataset_folder, model_folder, said
):
    settings = {"model_name_or_path": model_folder, "dataset_name": dataset_folder("text"), "max_steps": 1}
    settings |= {"do_eval": True, "hub_model_id": "me/x", "ignore_bias_buffers": True, "dataset_config": None}
    assert main(["sft", *as_recipe(settings), "--output_dir", "out"]) == 0
    data = json.loads(Path("out/run.json").read_text())["data"]
    assert (list(data), data["train"]["rows"]) == (["train"], 8)
    for name in ("do_eval", "hub_model_id", "ignore_bias_buffers"):
        assert f"{name} has no effect" in said()
