"""What only a GPU can show."""

import importlib.util
import warnings

import pytest
import torch

from support.models import tiny_model
from support.oracle import gap, loss_and_gradient
from support.runs import first_step, trainer
from support.text import token_rows

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


@pytest.mark.parametrize("implementation", ["sdpa", "flex_attention"])
@pytest.mark.parametrize("objective", ["sft", "dpo"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
def test_the_tree_gives_the_plain_gradient(family, objective, implementation, said):
    data, model = token_rows(objective, 6), tiny_model(family, head_dim=16)
    model.config._attn_implementation = "eager"
    expected = loss_and_gradient(model, data, model if objective == "dpo" else None)[1]
    model.config._attn_implementation = implementation
    assert gap(first_step(objective, data, model, use_cpu=False)[1], expected) <= 1e-5
    assert f"tree. Attention: {implementation}." in said()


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
        options = {"global_batch_size": 8, "max_tokens_per_micro_batch": budget, "use_cpu": False}
        run = trainer(objective, token_rows(objective, 8), **options)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True, action="always") as seen:
                run.train()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(it.message) for it in seen)

    waits(1)  # which fills the caches
    assert 0 < waits(1) == waits(10_000)
