"""Whole runs on a GPU: any kind of model, saving, resuming, and really running out of memory."""

import copy
import io
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback

import truestep
from support import tasks
from support.cuda import IN_BF16, assert_as_close_as_bf16_is, needs_cuda
from support.models import tiny_model
from support.oracle import flat_gradient, flat_weights, gap, sft_loss
from support.runs import PLAIN, GradientWatcher, first_step, history, trainer
from support.text import rows, token_rows, tokenizer, user
from truestep.cli.main import main
from truestep.tracking.console import printable

pytestmark = [pytest.mark.cuda, needs_cuda]


@pytest.fixture(autouse=True)
def _with_torchs_switches_put_back():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # convolutions use TF32 unasked
        yield
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def base():
    tiny_model(hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained("base")
    tokenizer().save_pretrained("base")
    return "base"


@pytest.mark.parametrize("name", tasks.NAMES)
def test_any_model_gets_the_step_and_the_evaluation_of_the_cpu(name):
    task = tasks.task(name)

    def results(**options):
        options |= {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3, "data_collator": tasks.pad}
        run = trainer("any", task.rows, copy.deepcopy(task.model), callbacks=[watcher := GradientWatcher()], **options)
        loss = run.evaluate(task.rows)["eval_loss"]
        run.train()
        return loss, watcher.gradients[0]

    (loss, gradient), found, rounded = results(), results(use_cpu=False), results(**IN_BF16)
    assert found[0] == pytest.approx(loss, rel=1e-5)
    assert gap(found[1], gradient) < 1e-4
    assert gap(rounded[1], gradient) < 0.1


def test_predictions_and_generated_tokens_come_to_the_host():
    task = tasks.task("T5")

    def predicted(use_cpu, generates):
        settings = PLAIN | {"use_cpu": use_cpu, "predict_with_generate": generates, "per_device_eval_batch_size": 3}
        args = truestep.Seq2SeqTrainingArguments("out", **settings, generation_max_length=6 if generates else None)
        found = truestep.Seq2SeqTrainer(copy.deepcopy(task.model), args, tasks.pad).predict(task.rows).predictions
        return found[0] if isinstance(found, tuple) else found

    for generates in (False, True):
        np.testing.assert_allclose(predicted(False, generates), predicted(True, generates), atol=1e-4)


@pytest.mark.parametrize("objective", ["sft", "any"])
def test_a_compiled_model_takes_the_same_step(objective):
    options = {"data_collator": tasks.pad} if objective == "any" else {}
    assert_as_close_as_bf16_is(objective, token_rows("sft", 6), tiny_model(head_dim=16), torch_compile=True, **options)


def test_tf32_is_used_only_when_it_is_asked_for():
    task = tasks.task("causal LM")
    expected, found = (
        first_step("any", task.rows, task.model, data_collator=tasks.pad, use_cpu=False, tf32=it)[1]
        for it in (False, True)
    )
    assert 1e-5 < gap(found, expected) < 1e-2


def resumable(objective, model, **options):
    settings = {"global_batch_size": 4, "save_strategy": "steps", "save_steps": 2, "learning_rate": 0.01}
    settings |= {"optim": "adamw_torch_fused", "overwrite_output_dir": "resume_from_checkpoint" not in options}
    settings |= {"data_collator": tasks.pad} if objective == "any" else {}
    run = trainer(objective, token_rows("dpo" if objective == "dpo" else "sft", 16), model, **settings | options)
    run.train(options.get("resume_from_checkpoint"))
    return flat_weights(run.model)


@pytest.mark.parametrize("objective", ["sft", "dpo", "any"])
def test_under_full_determinism_a_resumed_run_is_equal_bit_for_bit(objective):
    def weights(**options):
        model = tiny_model(head_dim=16, attention_dropout=0.1 * (objective == "any"))
        return resumable(objective, model, full_determinism=True, **IN_BF16, **options)

    expected = weights()
    assert torch.equal(weights(resume_from_checkpoint="out/checkpoint-2"), expected)


@pytest.mark.parametrize("starts_on_the_cpu", [False, True])
def test_a_checkpoint_resumes_on_the_other_device(starts_on_the_cpu):
    def weights(**options):
        return resumable("any", tiny_model(), adam_epsilon=1e-3, **options) - flat_weights(tiny_model())

    expected = weights(use_cpu=starts_on_the_cpu)
    assert gap(weights(use_cpu=not starts_on_the_cpu, resume_from_checkpoint="out/checkpoint-2"), expected) < 1e-4


@pytest.mark.parametrize("optim", ["adamw_torch", "adafactor", "adamw_8bit", "lion_8bit"])
def test_an_optimizer_resumes(optim):
    if "8bit" in optim:
        pytest.importorskip("bitsandbytes")

    def weights(**options):
        model = tiny_model(intermediate_size=256)
        return resumable("any", model, optim=optim, use_cpu=False, full_determinism=True, **options)

    expected = weights()
    assert torch.equal(weights(resume_from_checkpoint="out/checkpoint-2"), expected)


def test_the_saved_model_is_the_best_one_that_was_trained(base):
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    options |= {"eval_dataset": token_rows("sft", 4, seed=1), "load_best_model_at_end": True}
    run = trainer("sft", token_rows("sft", 12), base, global_batch_size=4, **options, **IN_BF16)
    run.train()
    run.save_model()
    assert run.evaluate()["eval_loss"] == pytest.approx(min(history(run, "eval_loss")), rel=1e-6)
    assert torch.equal(flat_weights(AutoModelForCausalLM.from_pretrained("out")), flat_weights(run.model))


@pytest.mark.parametrize("bf16", [False, True])
def test_verify_passes(bf16):
    run = trainer("dpo", token_rows("dpo", 8), tiny_model(head_dim=16), global_batch_size=8, use_cpu=False, bf16=bf16)
    assert run.verify()


def test_a_step_that_really_runs_out_of_memory_is_taken_again(said):
    rng, model = random.Random(0), tiny_model(hidden_size=256, intermediate_size=4096, head_dim=16)
    data = [{"input_ids": rng.choices(range(4, 400), k=256)} for _ in range(32)]

    class Squeeze(TrainerCallback):
        """Leaves 300 MB, where the whole step's activations take twice that."""

        def on_step_begin(self, *_, **__):
            torch.cuda.empty_cache()
            limit = torch.cuda.memory_reserved() + 300e6
            torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)

    expected = first_step("sft", data, model, **IN_BF16)[1]
    run = trainer(
        "sft", data, model, global_batch_size=32, callbacks=[Squeeze(), watcher := GradientWatcher()], **IN_BF16
    )
    try:
        run.train()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Step 1 ran out of memory" in said()
    assert gap(watcher.gradients[0], expected) < 2e-2


@pytest.mark.parametrize("bits", [4, 8])
def test_an_adapter_on_quantised_weights_gets_the_plain_gradient(bits, base):
    pytest.importorskip("bitsandbytes")
    quantised, data = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}), token_rows("sft", 6)
    options = {"quantization_config": quantised, "global_batch_size": 6, "callbacks": [watcher := GradientWatcher()]}
    run = trainer("sft", data, base, peft_config=LoraConfig(target_modules="all-linear"), **options, **IN_BF16)
    with torch.device(run.model.device):
        sft_loss(run.model, data).backward()
    expected = flat_gradient(run.model)
    run.model.zero_grad()
    run.train()
    assert gap(watcher.gradients[0], expected) < 0.1


@pytest.mark.usefixtures("nothing_falls_back")
@pytest.mark.parametrize("flags", [[], ["--use_peft"], ["--use_peft", "--load_in_4bit"]], ids=["full", "lora", "qlora"])
def test_the_command_line_goes_from_sft_through_dpo_to_grpo(flags, base, said):
    if "--load_in_4bit" in flags:
        pytest.importorskip("bitsandbytes")
    files = {"sft": rows("messages", 16), "dpo": rows("chat pair", 16)}
    files["grpo"] = [{"prompt": it["prompt"]} for it in files["dpo"]]
    Path("reward.py").write_text(
        "def reward(completion_ids, **_):\n    return [sum(it) % 7 for it in completion_ids]\n"
    )
    more = {"sft": [], "dpo": [], "grpo": ["--reward_funcs", "reward.py:reward", "--max_completion_length", "12"]}
    for model, method in zip([base, "sft", "dpo"], files, strict=True):
        Path("data.jsonl").write_text("\n".join(map(json.dumps, files[method])))
        own = flags if method == "sft" else flags[1:]
        given = ["--model", model, "--data", "data.jsonl", "--output_dir", method, "--max_steps", "2"]
        assert main([method, *given, *own, *more[method]]) == 0
    assert said().count("trained weights on cuda:0: fp32, bf16 autocast") == 3


def test_eval_and_chat_give_what_the_plain_model_does(base, capsys, monkeypatch):
    data = token_rows("sft", 6)
    Path("data.jsonl").write_text("\n".join(map(json.dumps, data)))
    plain = AutoModelForCausalLM.from_pretrained(base)
    assert main(["eval", "--model", base, "--data", "data.jsonl", "--json"]) == 0
    found = [json.loads(line)["loss"] for line in capsys.readouterr().out.splitlines()]
    assert found == pytest.approx([sft_loss(plain, [row]).item() for row in data], rel=2e-2)

    monkeypatch.setattr("sys.stdin", io.StringIO("the red\n"))
    assert main(["chat", "--model", base, "--temperature", "0", "--max_new_tokens", "1"]) == 0
    prompt = tokenizer().apply_chat_template([user("the red")], add_generation_prompt=True, return_tensors="pt")
    likeliest = plain(**prompt).logits[0, -1].argmax()
    assert capsys.readouterr().out.strip() == printable(tokenizer().decode(likeliest)).strip()
