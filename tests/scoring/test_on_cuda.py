"""What only a GPU can show."""

import importlib.util
import warnings

import pytest
import torch
from peft import LoraConfig, get_peft_model

from support.cuda import assert_as_close_as_bf16_is, needs_cuda
from support.models import tiny_model
from support.oracle import gap, loss_and_gradient
from support.runs import first_step, trainer
from support.text import rows_of_a_wide_tree, token_rows
from truestep.scoring import kernel_check

pytestmark = [pytest.mark.cuda, needs_cuda, pytest.mark.usefixtures("nothing_falls_back")]


@pytest.mark.parametrize(("family", "objective"), [("llama", "sft"), ("llama", "dpo"), ("mistral", "sft")])
def test_bf16_runs_on_varlen_attn(family, objective, said):
    assert_as_close_as_bf16_is(objective, token_rows(objective, 6), tiny_model(family, head_dim=16))
    assert "tree. Attention: varlen_attn." in said()


@pytest.mark.parametrize(
    "family", ["qwen3", "gpt2", "gemma2", "granite", "cohere", "phi", "gpt_oss", "mixtral", "llama4_text"]
)
def test_other_families_keep_the_tree_in_bf16(family, said):
    model = tiny_model(family) if family == "gpt2" else tiny_model(family, head_dim=16)
    assert_as_close_as_bf16_is("sft", token_rows("sft", 6), model)
    assert "Layout of the model: tree" in said()


@pytest.mark.parametrize("family", ["bloom", "falcon", "mamba"])
def test_families_without_a_tree_run_in_bf16(family):
    assert_as_close_as_bf16_is("sft", token_rows("sft", 6), tiny_model(family))


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_checkpointing": True},
        {"layout": "packed"},
        {"layout": "padded"},
        {"max_tokens_per_micro_batch": 1},
        {"fp16": True, "bf16": False},
        {"dataloader_num_workers": 2},
        {"torch_empty_cache_steps": 1},
    ],
    ids=lambda it: next(iter(it)),
)
def test_a_setting_leaves_the_gradient_as_it_is(options):
    assert_as_close_as_bf16_is("dpo", token_rows("dpo", 6), tiny_model(head_dim=16), **options)


def test_an_adapter_runs_on_fused_layers():
    adapter = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    assert_as_close_as_bf16_is("sft", token_rows("sft", 6), get_peft_model(tiny_model(head_dim=16), adapter))


def test_a_wide_tree_runs_on_flexattention():
    assert_as_close_as_bf16_is("sft", rows_of_a_wide_tree(), tiny_model(head_dim=16))
    assert "flex_attention" in {kernel for kernel, _ in kernel_check._verdicts}


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_fp32_gives_the_plain_gradient_with_windows_caps_and_sinks(family, said):
    data, model = token_rows("sft", 6), tiny_model(family, head_dim=16)
    model.config._attn_implementation = "flex_attention"  # older versions of transformers leave a cap out of SDPA
    found = first_step("sft", data, model, use_cpu=False)[1]
    model.config._attn_implementation = "eager"
    assert gap(found, loss_and_gradient(model, data)[1]) <= 1e-5
    assert "tree. Attention: flex_attention." in said()


@pytest.mark.skipif(not importlib.util.find_spec("flash_attn"), reason="needs flash-attn")
def test_flashattention_is_as_close_as_bf16_is_anyway():
    data, model = token_rows("sft", 6), tiny_model("mistral")
    expected = loss_and_gradient(model, data)[1]
    with_sdpa = first_step("sft", data, model, use_cpu=False, bf16=True)[1]
    model.config._attn_implementation = "flash_attention_2"
    assert gap(first_step("sft", data, model, use_cpu=False, bf16=True)[1], expected) < 2 * gap(with_sdpa, expected)


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_more_micro_batches_make_the_host_wait_no_more_often(objective):
    def waits(budget):
        options = {"global_batch_size": 8, "max_tokens_per_micro_batch": budget, "use_cpu": False, "bf16": True}
        run = trainer(objective, token_rows(objective, 8), tiny_model(head_dim=16), **options)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True, action="always") as seen:
                run.train()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(it.message) for it in seen)

    waits(1), waits(10_000)  # which compile and check the kernels
    assert 0 < waits(1) == waits(10_000)
