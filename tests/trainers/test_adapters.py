"""LoRA and QLoRA in all three trainers, from the command line, and merged."""

import copy
import json
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, pipeline

from support.models import tiny_model
from support.oracle import flat_weights, gap, loss_and_gradient
from support.processes import values
from support.runs import first_step, history, trainer
from support.tasks import pad, task
from support.text import rows, token_rows, tokenizer
from truestep import InputError
from truestep.cli.main import main

IDS = torch.tensor([[5, 9, 33, 7, 12]])
ADAPTERS = {
    "linear": {"target_modules": "all-linear"},
    "dora": {"target_modules": ["q_proj", "down_proj"], "use_dora": True},
    "on the ends": {"target_modules": ["q_proj", "lm_head", "embed_tokens"]},
    "whole ends": {"modules_to_save": ["lm_head", "embed_tokens"]},
    "whole head": {"modules_to_save": ["lm_head"]},
    "tied ends": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
}


def adapted(kind, base=None):
    model = get_peft_model(base or tiny_model("qwen3"), LoraConfig(r=2, task_type="CAUSAL_LM", **ADAPTERS[kind]))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight) * weight.requires_grad
    return model


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("objective", ["sft", "dpo", "any"])
@pytest.mark.parametrize("kind", ADAPTERS)
@pytest.mark.slow_unless(
    lambda kind, objective, checkpointing: kind == "linear" or checkpointing == (objective == "dpo")
)
def test_an_adapters_gradient_is_the_plain_one(kind, objective, checkpointing):
    model, data = adapted(kind), token_rows("dpo" if objective == "dpo" else "sft", 5)
    options = {"data_collator": pad} if objective == "any" else {"layout": "tree"}
    gradient = first_step(objective, data, model, gradient_checkpointing=checkpointing, **options)[1]
    assert gap(gradient, loss_and_gradient(model, data, copy.deepcopy(model) if objective == "dpo" else None)[1]) < 1e-5


@pytest.mark.parametrize("fsdp", [False, True])
@pytest.mark.parametrize("objective", ["sft", "dpo", "any"])
@pytest.mark.slow_unless(lambda objective, fsdp: fsdp != (objective == "any"))
def test_on_two_processes_with_checkpointing(objective, fsdp):
    def train(_, **more):
        config = LoraConfig(r=2, target_modules="all-linear", modules_to_save=["lm_head", "embed_tokens"])
        options = {"peft_config": config, "gradient_checkpointing": True, "global_batch_size": 3, **more}
        options |= {"data_collator": pad} if objective == "any" else {}
        run = trainer(objective, token_rows("dpo" if objective == "dpo" else "sft", 7), tiny_model("qwen3"), **options)
        start = flat_weights(run.model)
        run.train()
        return flat_weights(run.model) - start

    assert gap(values(2, lambda rank: train(rank, fsdp=fsdp))[1], train(0)) < 1e-4


def test_trainer_takes_a_peft_config_for_any_task():
    it = task("sequence classification")
    run = trainer(
        "any",
        it.rows,
        it.model,
        data_collator=pad,
        peft_config=LoraConfig(r=2, task_type="SEQ_CLS"),
        num_train_epochs=3,
    )
    run.train()
    run.save_model()
    again = PeftModel.from_pretrained(task("sequence classification").model, "out").eval()
    assert history(run)[-1] < history(run)[0]
    torch.testing.assert_close(torch.tensor(run.predict(it.rows).predictions), again(**pad(it.rows)).logits.detach())


def command(name, model, output_dir, *flags):
    Path("data.json").write_text(json.dumps(rows("chat pair" if name == "dpo" else "messages", 8)))
    common = ["--data", "data.json", "--learning_rate", "1e-2", "--no_bf16", "--logging_steps", "1"]
    return main([name, "--model", model, "--output_dir", output_dir, *common, *flags])


@pytest.mark.parametrize("flags", [[], ["--use_peft"], ["--use_peft", "--lora_r", "4"]], ids=str)
def test_sft_with_lora_then_dpo_from_that_folder_then_merge(flags, model_folder):
    assert (
        command("sft", model_folder, "sft", "--use_peft", "--lora_r", "4", "--lora_target_modules", "all-linear") == 0
    )
    assert command("dpo", "sft", "dpo", *flags) == 0
    first, *_, last, _ = map(json.loads, Path("dpo/metrics.jsonl").read_text().splitlines())
    assert (first["rewards/chosen"], last["rewards/margins"] > 0.1) == (pytest.approx(0, abs=1e-6), True)
    assert json.loads(Path("dpo/adapter_config.json").read_text())["r"] == 4

    assert main(["merge", "--model", "dpo", "--output_dir", "plain"]) == 0
    expected = AutoPeftModelForCausalLM.from_pretrained("dpo")(IDS).logits
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("plain")(IDS).logits, expected, atol=1e-4, rtol=0)
    assert pipeline("text-generation", "plain")("the red", max_new_tokens=2)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_merging_keeps_the_logits_of_a_model_with_tied_weights(kind):
    tiny_model("qwen3").save_pretrained("base")
    tokenizer().save_pretrained("base")
    (model := adapted(kind, AutoModelForCausalLM.from_pretrained("base"))).save_pretrained("adapter")
    assert main(["merge", "--model", "adapter", "--output_dir", "plain"]) == 0
    assert gap(AutoModelForCausalLM.from_pretrained("plain")(IDS).logits, model(IDS).logits) < 1e-5
    assert Path("plain/tokenizer.json").exists()


def test_mistakes_are_named(model_folder, capsys):
    assert command("sft", model_folder, "sft", "--use_peft") == 0
    for run, message in [
        (lambda: command("dpo", "sft", "dpo", "--use_peft", "--lora_r", "2"), "its r is 16, not 2"),
        (lambda: command("sft", model_folder, "out", "--lora_r", "2"), "lora_r has no effect without use_peft"),
        (lambda: command("sft", model_folder, "out", "--load_in_4bit"), "only an adapter on them"),
        (lambda: command("sft", model_folder, "out", "--use_peft", "--lora_target_modules", "nope"), "does not suit"),
        (lambda: main(["merge", "--model", model_folder, "--output_dir", "out"]), "holds no adapter"),
        (lambda: main(["merge", "--model", "sft", "--output_dir", "sft"]), "holds an earlier run"),
        (lambda: main(["merge", "--model", "sft"]), "--output_dir must be given"),
    ]:
        assert run() == 2
        assert message in capsys.readouterr().err


@pytest.fixture
def wide_model():
    tiny_model(hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained("wide")
    tokenizer().save_pretrained("wide")
    return "wide"


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_qlora_takes_the_plain_step_on_4_bit_weights(objective, wide_model):
    quantised = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    config, data = LoraConfig(r=2, target_modules="all-linear"), token_rows(objective, 6)

    def train(_):
        run = trainer(
            objective,
            data,
            wide_model,
            quantization_config=quantised,
            peft_config=config,
            num_train_epochs=3,
            global_batch_size=6,
        )
        expected = loss_and_gradient(run.model, data, run.model if objective == "dpo" else None)
        run.train()
        assert run.model.base_model.model.model.layers[0].mlp.up_proj.base_layer.weight.dtype == torch.uint8
        assert history(run, "grad_norm")[0] == pytest.approx(expected[1].norm().item(), rel=1e-4)
        assert history(run)[-1] < history(run)[0] == pytest.approx(expected[0], rel=1e-5)

    train(0)
    values(2, train)
    with pytest.raises(InputError, match="the model is loaded already"):
        trainer(objective, data, quantization_config=quantised, peft_config=config)


@pytest.mark.parametrize("bits", ["--load_in_4bit", "--load_in_8bit"])
def test_qlora_from_the_command_line(bits, wide_model):
    assert command("sft", wide_model, "sft", "--use_peft", bits) == 0
    assert command("dpo", "sft", "dpo", bits) == 0
    assert main(["merge", "--model", "dpo", "--output_dir", "plain", "--dtype", "bfloat16"]) == 0
    assert AutoModelForCausalLM.from_pretrained("plain").dtype == torch.bfloat16
