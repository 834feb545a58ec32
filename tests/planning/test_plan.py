"""`truestep plan` against the runs that it plans, and against arithmetic on a config."""

import gc
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, TrainerCallback

from support.counting import peak_bytes
from support.images import picture, seeing
from support.models import tiny_model
from support.text import rows, tokenizer
from truestep import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from truestep.cli.main import main
from truestep.cli.methods import METHODS
from truestep.cli.options import parse
from truestep.cli.train import trainer_arguments
from truestep.planning.counting import evaluations_and_checkpoints
from truestep.planning.plan import plan_of
from truestep.planning.setup import Setup

slow = pytest.mark.slow
ENDLESS = "--max_completion_length 6 --generation_kwargs " + json.dumps({"min_new_tokens": 6}, separators=",:")
POLICY = f"--num_generations 2 --reward_funcs length(3) {ENDLESS}"
# Two layers of Llama 3 8B's shape.
WIDTH, INNER, KEYS, VOCABULARY, LAYERS = 4096, 14336, 1024, 128256, 2
IN_LAYERS = LAYERS * WIDTH * (2 * WIDTH + 2 * KEYS + 3 * INNER)
WEIGHTS = IN_LAYERS + 2 * VOCABULARY * WIDTH + (2 * LAYERS + 1) * WIDTH


@pytest.fixture
def planned(capsys):
    def plan(*flags):
        capsys.readouterr()
        assert main(["plan", *" ".join(flags).split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return plan


def written(kind, count=11):
    data = [{"prompt": it["prompt"]} for it in rows("chat pair", count)] if kind == "prompts" else rows(kind, count)
    Path("rows.json").write_text(json.dumps(data))
    return "--data rows.json"


@pytest.fixture
def large():
    """Flags for a model that has a config and no weights."""
    shape = {"hidden_size": WIDTH, "intermediate_size": INNER, "vocab_size": VOCABULARY, "num_hidden_layers": LAYERS}
    AutoConfig.for_model("llama", **shape, num_attention_heads=32, num_key_value_heads=8).save_pretrained("large")
    tokenizer().save_pretrained("large")
    return f"--model large {written('chat pair', 40)} --max_steps 3 --per_device_train_batch_size 8"


def real_run(flags, monkeypatch):
    """Trains as the command would, and gives the trainer with the size of each tree that it trained on."""
    from truestep.scoring import scorer

    def counted(model, head, inputs):
        sizes.extend(
            [inputs["input_ids"].numel()] * (torch.is_grad_enabled() and run.state.max_steps > 0 and model.training)
        )
        return head_input(model, head, inputs)

    job, sizes, head_input = parse(flags.split()), [], scorer.head_input
    run = METHODS[job.command].trainer(job.model, args=job.settings, **trainer_arguments(job))
    monkeypatch.setattr(scorer, "head_input", counted)
    run.train()
    return run, sizes


@pytest.mark.parametrize(
    ("method", "kind", "more"),
    [
        ("dpo", "chat pair", "--max_tokens_per_micro_batch 150 --eval_fraction 0.2"),
        pytest.param("sft", "messages", "--packing --max_length 128 --global_batch_size 2", marks=slow),
        pytest.param("sft", "messages", "--layout padded --dataloader_drop_last --use_peft", marks=slow),
        pytest.param("sft", "text", "--neftune_noise_alpha 5 --gradient_checkpointing", marks=slow),
        pytest.param("dpo", "chat pair", "--ref_model MODEL --loss_type aot", marks=slow),
        pytest.param("kto", "chat pair", "--eval_fraction 0.2", marks=slow),
        pytest.param("reward", "chat pair", "--use_peft", marks=slow),
        pytest.param("distill", "messages", "--teacher_model MODEL", marks=slow),
    ],
)
def test_steps_and_tokens_are_the_runs(method, kind, more, model_folder, planned, monkeypatch):
    flags = f"{method} --model MODEL {written(kind)} --global_batch_size 4 --num_train_epochs 1.5 {more}"
    plan = planned(flags := flags.replace("MODEL", model_folder) + " --output_dir out")
    assert sorted(it.name for it in Path().iterdir()) == ["rows.json"]
    run, sizes = real_run(flags, monkeypatch)
    assert (plan["steps"], plan["tokens"]) == (run.state.global_step, run.state.num_input_tokens_seen)
    assert (plan["tokens_after_sharing"], plan["largest_micro_batch"]) == (sum(sizes), max(sizes))
    assert (plan["tokens_are"], plan["fits"], plan["advice"]) == ("exact", True, [])
    parts = {"start-up", "training", "saving", *["evaluation"] * ("eval" in more)}
    assert set(plan["seconds_by_part"]) - {"reference"} == parts
    assert plan["seconds"] == pytest.approx(sum(plan["seconds_by_part"].values()), abs=0.05)


@slow
@pytest.mark.parametrize(
    ("method", "more"),
    [
        ("grpo", f"{POLICY} --beta 0.1 --generation_batch_size 8 --num_iterations 2 --eval_fraction 0.2"),
        ("rloo", f"{POLICY} --reward_model_name_or_path judge"),
        ("distill", f"--teacher_model MODEL {ENDLESS}"),
    ],
)
def test_sampled_tokens_are_those_of_full_completions(method, more, model_folder, planned, monkeypatch):
    for it in (AutoModelForSequenceClassification.from_pretrained(model_folder, num_labels=1), tokenizer()):
        it.save_pretrained("judge")
    flags = f"{method} --model MODEL {written('prompts')} --global_batch_size 4 --num_train_epochs 1 {more}"
    plan = planned(flags := flags.replace("MODEL", model_folder) + " --output_dir out")
    run, sizes = real_run(flags, monkeypatch)
    assert (plan["steps"], plan["tokens"]) == (run.state.global_step, run.state.num_input_tokens_seen)
    assert sum(sizes) <= plan["tokens_after_sharing"] < plan["tokens"]
    assert plan["tokens_are"] == "at most"
    assert ("reward models" in plan["bytes_by_part"]) == ("judge" in more)
    assert "sampling" in plan["seconds_by_part"]


@slow
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "mixtral", "qwen3_next", "mamba"])
def test_other_families_are_counted_as_they_run(family, planned, monkeypatch):
    tiny_model(family).save_pretrained("model")
    tokenizer().save_pretrained("model")
    flags = f"dpo --model model {written('chat pair')} --global_batch_size 4 --max_steps 2 --output_dir out"
    assert planned(flags, "--device h100")["fits"]
    assert planned(flags)["tokens_after_sharing"] == sum(real_run(flags, monkeypatch)[1])


@slow
def test_a_stream_is_counted_across_its_epochs(model_folder):
    class Stream:
        def __iter__(self):
            return iter(rows("chat pair", 10))

    args = DPOConfig("out", max_steps=5, global_batch_size=4)
    plan = plan_of(Setup(DPOTrainer, model_folder, args, {"train_dataset": Stream()}))
    (run := DPOTrainer(model_folder, args=args, train_dataset=Stream())).train()
    assert (plan.tokens, plan.tokens_are) == (run.state.num_input_tokens_seen, "exact")
    assert "reference" in plan.bytes_by_part  # which scores the rows as they come


def test_a_long_run_is_judged_by_some_of_its_steps(model_folder, planned, monkeypatch):
    flags = f"sft --model {model_folder} {written('messages', 40)} --num_train_epochs 10 --device h100"
    whole = planned(flags)
    monkeypatch.setattr("truestep.planning.plan._MOST_EXAMPLES", 100)
    some = planned(flags)
    assert (some["steps"], some["tokens_are"], whole["tokens_are"]) == (50, "estimated", "exact")
    assert some["tokens"] == pytest.approx(whole["tokens"], rel=0.1)


@slow
def test_rows_with_images_are_counted(planned, monkeypatch):
    for it in seeing("idefics3"):
        it.save_pretrained("model")
    picture(0).save("picture.png")
    Path("rows.json").write_text(json.dumps([it | {"images": ["picture.png"]} for it in rows("chat pair", 4)]))
    plan = planned(flags := "dpo --model model --data rows.json --max_steps 1 --output_dir out")
    run, sizes = real_run(flags, monkeypatch)
    assert (plan["tokens"], plan["tokens_after_sharing"]) == (run.state.num_input_tokens_seen, sum(sizes))
    assert "vision tower" in plan["notes"][-1]


@slow
def test_an_earlier_run_is_left_as_it_is_and_its_adapter_can_be_planned(model_folder, planned):
    flags = f"sft --model {model_folder} {written('messages')} --output_dir out --max_steps 1 --use_peft"
    assert main(flags.split()) == 0
    files = {it: (it.stat().st_mtime_ns, it.stat().st_size) for it in (Path("out"), *Path("out").rglob("*"))}
    new = planned(flags, "--overwrite_output_dir --report_to tensorboard")
    stored = planned(f"sft --model out {written('messages')} --max_steps 1")
    assert files == {it: (it.stat().st_mtime_ns, it.stat().st_size) for it in (Path("out"), *Path("out").rglob("*"))}
    assert all(stored["bytes_by_part"][it] == new["bytes_by_part"][it] for it in ("weights", "gradients"))


@pytest.mark.parametrize(
    ("more", "parts"),
    [
        ("sft", {"weights": 4 * WEIGHTS, "gradients": 4 * WEIGHTS, "optimizer": 8 * WEIGHTS}),
        ("dpo --fsdp --nproc_per_node 4", {"weights": WEIGHTS, "optimizer": 2 * WEIGHTS, "reference": 0}),
        ("dpo --use_peft --load_in_4bit", {"weights": IN_LAYERS * 9 / 16 + 2 * (WEIGHTS - IN_LAYERS)}),
        pytest.param("dpo --use_peft --ref_model large", {"reference": 2 * WEIGHTS}, marks=slow),
        pytest.param("dpo --sync_ref_model", {"reference": 4 * WEIGHTS}, marks=slow),
        pytest.param("dpo --nproc_per_node 2", {"exchange among processes": 4 * WEIGHTS}, marks=slow),
        pytest.param("sft --dtype bfloat16 --optim sgd", {"weights": 2 * WEIGHTS, "optimizer": 0}, marks=slow),
        pytest.param("distill --teacher_model large", {"teacher": 2 * WEIGHTS}, marks=slow),
        pytest.param("reward", {"weights": 4 * (WEIGHTS - VOCABULARY * WIDTH)}, marks=slow),
    ],
)
def test_memory_comes_from_the_config_alone(more, parts, large, planned):
    written("messages" if more.startswith(("sft", "distill")) else "chat pair", 40)
    plan = planned(more, large, "--device h100")
    assert {it: plan["bytes_by_part"].get(it, 0) for it in parts} == pytest.approx(parts, rel=0.01)
    assert plan["peak_bytes"] == pytest.approx(sum(plan["bytes_by_part"].values()))
    assert (plan["seconds"], plan["fits"], plan["usable_bytes"]) == (None, True, 72e9)
    assert plan["step_size"] == 8 * plan["processes"]


@slow
def test_samples_keep_keys_and_values(large, planned):
    written("prompts", 40)
    a_token = 2 * KEYS * LAYERS * 2
    longer = "--max_completion_length 2000 --max_tokens_per_micro_batch 256"
    plan = planned(
        "grpo", large, "--device h200 --use_peft --reward_funcs length(3) --generation_batch_size 320", longer
    )
    assert plan["bytes_by_part"]["cache of keys and values"] == pytest.approx(320 * 2000 * a_token, rel=0.05)


@slow
@pytest.mark.parametrize(
    ("given", "changes"),
    [
        ("--device 25GB", ["sharding over 8 GPUs", "an 8-bit optimizer", "LoRA", "LoRA + 4-bit weights"]),
        ("--device 3.3GB", ["LoRA + 4-bit weights"]),
        ("--device 1GB", []),
    ],
)
def test_each_advice_gives_the_plan_that_it_promises(given, changes, large, planned):
    plan = planned("dpo", large, given)
    assert not plan["fits"]
    assert [it["change"] for it in plan["advice"]] == changes
    for advice in plan["advice"]:
        changed = planned("dpo", large, given, advice["flags"])
        assert (changed["fits"], changed["peak_bytes"], changed["steps"]) == (True, advice["peak_bytes"], plan["steps"])


@slow
def test_long_rows_are_advised_on_activations(large, planned):
    ids = np.random.RandomState(0).randint(400, size=(8, 2000)).tolist()
    Path("rows.json").write_text(json.dumps([{"input_ids": it} for it in ids]))
    flags = (
        "sft",
        large,
        "--use_peft --max_length 2000 --gradient_checkpointing false --max_tokens_per_micro_batch 16000",
    )
    flags += (f"--device {planned(*flags, '--device h100')['peak_bytes'] / 1e9:.1f}GB",)
    advice = {it["change"]: it for it in planned(*flags)["advice"]}
    assert {"smaller micro-batches", "shorter sequences"} <= set(advice)
    for it in advice.values():
        assert planned(*flags, it["flags"])["peak_bytes"] == it["peak_bytes"]


def test_a_model_that_does_not_fit_here_is_not_loaded(large, capsys, monkeypatch):
    monkeypatch.setattr("truestep.planning.devices.free_bytes", lambda _: 10**10)
    assert main(["plan", "dpo", *large.split(), "--optim", "sgd"]) == 0
    shown = capsys.readouterr().out
    assert all(it in shown for it in ("does not fit: this CPU", "LoRA: --use_peft", "No time is given"))


@slow
@pytest.mark.parametrize(
    "settings",
    [{"bf16": False}, {"bf16": True}, {"bf16": True, "gradient_checkpointing": True}, {"bf16": True, "lora": True}],
    ids=str,
)
def test_the_peak_is_that_of_a_runs_tensors(settings):
    from peft import LoraConfig

    shape = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 12, "max_position_embeddings": 512}
    tiny_model(**shape, vocab_size=4096, head_dim=32).save_pretrained("model")
    ids = np.random.RandomState(0).randint(400, size=(16, 256)).tolist()
    arguments = {"train_dataset": [{"input_ids": it} for it in ids]}
    arguments |= {"peft_config": LoraConfig(target_modules="all-linear")} if settings.get("lora") else {}
    args = SFTConfig("out", max_steps=2, save_strategy="no", **{k: v for k, v in settings.items() if k != "lora"})
    parts = plan_of(Setup(SFTTrainer, "model", args, arguments), is_timed=False).bytes_by_part
    del parts["Python, libraries and data"]
    run = SFTTrainer("model", args, **arguments)
    gc.collect()  # or an earlier test's tensors, when they are freed, would count against this run's
    weights = sum(it.nbytes for it in run.model.parameters())
    assert sum(parts.values()) == pytest.approx(weights + peak_bytes(run.train), rel=0.2)


@slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"eval_strategy": "epoch", "save_strategy": "epoch"},
        {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 3},
    ],
    ids=str,
)
def test_evaluations_and_checkpoints_are_counted(settings, model_folder):
    class Counting(TrainerCallback):
        def on_evaluate(self, *_, **__):
            events.append("evaluation")

        def on_save(self, *_, **__):
            events.append("checkpoint")

    args, data, events = (
        DPOConfig("out", global_batch_size=4, num_train_epochs=2.3, **settings),
        rows("chat pair", 11),
        [],
    )
    run = DPOTrainer(model_folder, args=args, train_dataset=data, eval_dataset=data[:2], callbacks=[Counting()])
    counted = evaluations_and_checkpoints(run._schedule(run._task.sampler(run._task.train_set)))
    run.train()
    assert counted == (events.count("evaluation") or 1, events.count("checkpoint"))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--device h1000", "Did you mean 'h100'?"),
        ("--device t4 --bf16", "Set fp16 instead"),
        ("--device h100 --use_cpu", "use_cpu is set"),
        ("--device h100 --nproc_per_node auto", "give a number"),
        ("--devise h100", "Did you mean '--device'?"),
        ("--fsdp --nproc_per_node 2 --optim adamw_8bit", "cannot update weights that fsdp has sharded"),
        ("--fsdp --nproc_per_node 2 --use_peft --load_in_4bit", "fsdp cannot shard quantised weights"),
        ("--device h100 --ref_model encoder", "'encoder' is a bert, not a causal language model"),
        ("--torch_compile", "With torch_compile, a run takes padded batches"),
    ],
)
def test_mistakes_are_named(more, message, large, capsys):
    AutoConfig.for_model("bert").save_pretrained("encoder")
    assert main(["plan", "dpo", *large.split(), *more.split(), "--json"]) == 2
    said = capsys.readouterr()
    assert message in said.err
    assert not said.out
