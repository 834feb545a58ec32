import pytest
import torch

from support.models import tiny_model
from support.oracle import gap, loss_and_gradient
from support.runs import first_step, trainer
from support.text import rows, token_rows
from truestep import InputError, SFTConfig
from truestep.models.precision import choose_precision
from truestep.versions import is_checkpointing


def compute_dtypes(run):
    seen = set()
    run.model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    run.train()
    return seen


@pytest.mark.parametrize(("native", "dtype"), [({}, torch.float32), ({"amx_bf16": True}, torch.bfloat16)])
def test_a_cpu_uses_bf16_only_where_it_is_native(monkeypatch, native, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, **native})
    run = trainer("sft", rows("text", 2), bf16=None)
    assert compute_dtypes(run) == {dtype}
    assert {weight.dtype for weight in run.model.parameters()} == {torch.float32}


@pytest.mark.parametrize(("use_cpu", "device"), [(False, "mps"), (True, "cpu")])
def test_an_accelerator_is_chosen_unless_the_cpu_is_asked_for(monkeypatch, use_cpu, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_precision(SFTConfig(use_cpu=use_cpu)).device.type == device


@pytest.mark.parametrize(("setting", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_half_precision_gives_the_gradient_to_its_own_rounding(family, setting, dtype):
    data, model = token_rows("sft", 6), tiny_model(family)
    _, gradient, _ = first_step("sft", data, model, gradient_checkpointing=True, **{setting: True})
    assert torch.finfo(dtype).eps / 10 < gap(gradient, loss_and_gradient(model, data)[1]) < 5 * torch.finfo(dtype).eps


def test_an_fp16_overflow_takes_the_same_step_again_at_a_lower_scale():
    data, model = [{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}], tiny_model()
    _, gradient, forwards = first_step("sft", data, model, fp16=True)
    assert len(forwards.calls) > 1
    assert gap(gradient, loss_and_gradient(model, data)[1]) < 5 * torch.finfo(torch.float16).eps


@pytest.mark.parametrize(("learning_rate", "warns"), [(1e-5, True), (1e-2, False)])
def test_a_model_in_bf16_stays_so_with_a_warning_where_updates_round_away(said, learning_rate, warns):
    run = trainer("dpo", rows("pair", 2), tiny_model().bfloat16(), learning_rate=learning_rate)
    assert compute_dtypes(run) == {weight.dtype for weight in run.model.parameters()} == {torch.bfloat16}
    assert ("would round away" in said()) == warns


def test_a_model_given_by_name_is_loaded_in_fp32_unless_a_dtype_is_asked_for():
    tiny_model().bfloat16().save_pretrained("half")
    assert trainer("sft", None, "half").model.dtype == torch.float32
    assert trainer("sft", None, "half", model_init_kwargs={"dtype": "bfloat16"}).model.dtype == torch.bfloat16


def test_fp16_weights_get_fp32_masters_and_bf16_weights_refuse_fp16(said):
    assert trainer("sft", None, tiny_model().half(), fp16=True).model.dtype == torch.float32
    assert "converted from fp16 to fp32" in said()
    with pytest.raises(InputError, match="fp16 is set, but the trained weights are bf16"):
        trainer("sft", None, tiny_model().bfloat16(), fp16=True)


@pytest.mark.parametrize("objective", ["sft", "dpo"])
@pytest.mark.parametrize(("settings", "passes"), [({}, 1), ({"gradient_checkpointing": True}, 2)])
def test_checkpointing_runs_the_layers_twice_and_is_off_again_afterwards(objective, settings, passes):
    run, calls = trainer(objective, token_rows(objective, 2), **settings), []
    run.model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    run.train()
    assert sum(calls) == passes
    assert not is_checkpointing(run.model)
