"""Which kernel a GPU would run, and what happens when one is wrong. Plain stand-ins take the kernels' places."""

import pytest
import torch

from support import flash, gpu_kernels
from support.models import tiny_model
from support.oracle import gap, loss_and_gradient
from support.runs import first_step
from support.text import rows_of_a_wide_tree, token_rows

ROWS, WIDE = token_rows("sft", 6), rows_of_a_wide_tree()


def error_of(model, rows=ROWS, **options):
    if model.config.model_type == "gemma2" and model._supports_sdpa:  # older versions leave its cap out of SDPA
        model.config._attn_implementation = "flex_attention"
    found = first_step("sft", rows, model, **options)[1]
    model.config._attn_implementation = "eager"  # SDPA would leave out a soft cap
    return gap(found, loss_and_gradient(model, rows)[1])


def error_of_bf16(model, rows=ROWS):
    """That of the plain computation under autocast."""
    with torch.autocast("cpu", torch.bfloat16):
        rounded = loss_and_gradient(model, rows)[1]
    return gap(rounded, loss_and_gradient(model, rows)[1])


@pytest.mark.parametrize(
    ("family", "options", "kernel"),
    [
        ("llama", {}, "varlen_attn"),
        ("llama", {"layout": "packed"}, "varlen_attn"),
        ("mistral", {"gradient_checkpointing": True}, "varlen_attn"),
        ("gpt2", {}, "varlen_attn"),
        ("gemma2", {"gradient_checkpointing": True}, "flex_attention"),
    ],
)
def test_half_precision_takes_varlen_attn_unless_the_layer_needs_more(family, options, kernel, monkeypatch, said):
    calls, model = gpu_kernels.install(monkeypatch), tiny_model(family)
    assert error_of(model, bf16=True, **options) < 2 * error_of_bf16(model) < 0.1
    assert set(calls) == {kernel}
    assert f". Attention: {kernel}." in said()
    assert "fails its check" not in said()


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_fp32_takes_flexattention_with_windows_caps_and_sinks(family, monkeypatch):
    calls = gpu_kernels.install(monkeypatch)
    assert error_of(tiny_model(family)) < 1e-5
    assert set(calls) == {"flex_attention"}


def test_a_wide_tree_takes_flexattention_which_is_checked_when_it_is_first_needed(monkeypatch):
    calls, model = gpu_kernels.install(monkeypatch), tiny_model()
    assert error_of(model, WIDE, bf16=True, gradient_checkpointing=True) < 2 * error_of_bf16(model, WIDE)
    assert calls[-4:] == ["flex_attention"] * 4  # two layers, each run twice


def test_attention_dropout_takes_tiles_and_says_so(monkeypatch, said):
    gpu_kernels.install(monkeypatch)
    losses = {first_step("sft", ROWS, tiny_model(attention_dropout=0.5), bf16=True, seed=it)[0] for it in (1, 2)}
    assert len(losses) == 2
    assert "While attention dropout (attention_dropout=0.5) is on, the slower SDPA" in said()


def drops_half_the_keys_gradient(kernel):
    return lambda query, key, *rest, **named: kernel(query, (key + key.detach()) / 2, *rest, **named)


def has_no_window(kernel):
    return lambda *given, window_size, **named: kernel(*given, window_size=(-1, 0), **named)


def raises(_):
    def kernel(*_, **__):
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")

    return kernel


@pytest.mark.parametrize("fault", [drops_half_the_keys_gradient, has_no_window, raises])
def test_a_faulty_varlen_attn_gives_way_in_one_line_before_step_1(fault, monkeypatch, said):
    gpu_kernels.install(monkeypatch, varlen=fault(gpu_kernels.plain_varlen_attn))
    model = tiny_model("mistral")
    assert error_of(model, bf16=True) < 2 * error_of_bf16(model)
    assert said().count("varlen_attn fails its check") == 1
    assert "tree. Attention: flex_attention." in said()


@pytest.mark.parametrize("fault", [drops_half_the_keys_gradient, raises])
def test_a_faulty_flexattention_gives_way_to_tiles(fault, monkeypatch, said):
    gpu_kernels.install(monkeypatch, flex_kernel=fault(gpu_kernels.plain_flex_attention))
    assert error_of(tiny_model("gemma2")) < 1e-5
    assert said().count("flex_attention fails its check") == 1
    assert "tree. Attention: sdpa." in said()


def test_a_packed_pass_on_the_models_own_attention_gives_its_bounds(monkeypatch):
    flash.install(monkeypatch)
    model = tiny_model()
    model.config._attn_implementation = "flash_attention_2"
    [inputs] = first_step("sft", ROWS, model, layout="packed", bf16=True)[2].calls
    starts = (inputs["position_ids"][0] == 0).nonzero().flatten().tolist()
    assert (
        inputs["cu_seq_lens_q"].tolist() == inputs["cu_seq_lens_k"].tolist() == [*starts, inputs["input_ids"].numel()]
    )
    assert inputs["max_length_q"] == inputs["max_length_k"] == inputs["position_ids"].max() + 1
