"""Fused layers stand in only for modules that compute the same, and leave no trace."""

import copy
from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional
from transformers import TrainerCallback
from transformers.models.llama import modeling_llama

from support.counting import Operations
from support.models import tiny_model
from support.oracle import flat_gradient, gap, loss_and_gradient
from support.runs import GradientWatcher, first_step, trainer
from support.text import token_rows
from truestep.models import casts
from truestep.scoring import products
from truestep.scoring.fusing import FusedLayers, find_fused_layers, using_fused_layers


def stood_in_for(model):
    found = find_fused_layers(model)
    names = {type(it).__name__ for it in found.modules} - {"Linear", "Embedding"}
    return names | ({"rotary"} if found.rotaries else set())


def with_mlps_changed(change):
    model = tiny_model()

    class Changed(type(model.model.layers[0].mlp)):
        def forward(self, x):
            return self.down_proj(change(self, self.act_fn(self.gate_proj(x))) * self.up_proj(x))

    for layer in model.model.layers:
        layer.mlp.__class__ = Changed
    return model


def test_modules_qualify_by_what_they_compute():
    assert stood_in_for(tiny_model()) == {"LlamaRMSNorm", "LlamaMLP", "rotary"}
    assert stood_in_for(tiny_model(hidden_act="gelu", mlp_bias=True).bfloat16()) == stood_in_for(tiny_model())
    assert stood_in_for(tiny_model(hidden_act="relu")) == {"LlamaRMSNorm", "rotary"}
    assert stood_in_for(tiny_model("gemma2")) == {"Gemma2RMSNorm", "Gemma2MLP", "rotary"}
    assert stood_in_for(tiny_model("cohere")) == {"CohereMLP"}  # whose norms centre, and which rotates neighbours
    assert "Changed" in stood_in_for(with_mlps_changed(lambda _, gates: gates))
    assert "Changed" not in stood_in_for(with_mlps_changed(lambda _, gates: gates.clamp(max=70)))
    assert "Changed" not in stood_in_for(with_mlps_changed(lambda mlp, it: functional.dropout(it, 0.01, mlp.training)))


def test_dropout_at_a_rate_in_the_config_is_not_fused_away():
    model = with_mlps_changed(lambda mlp, it: functional.dropout(it, mlp.config.hidden_dropout, mlp.training))
    model.config.hidden_dropout = 0.5
    assert len({first_step("sft", token_rows("sft", 2), model, seed=seed)[0] for seed in (1, 2)}) == 2


@pytest.mark.parametrize(("dtype", "checkpointing"), [(torch.float16, False), (torch.float32, True)])
def test_no_copy_is_kept_of_half_precision_weights_or_under_checkpointing(dtype, checkpointing):
    class Looking(TrainerCallback):
        def on_substep_end(self, *_, **__):
            kept.extend(weight for weight in casts._scopes[-1] or () if not weight.requires_grad)
            looks.append(1)

    kept, looks, options = [], [], {"max_tokens_per_micro_batch": 1, "gradient_checkpointing": checkpointing}
    model = with_lora(tiny_model().to(dtype))
    trainer("sft", token_rows("sft", 2), model, bf16=True, callbacks=[Looking()], **options).train()
    assert (len(kept), len(looks)) == (0, 1)


@pytest.fixture(params=["PyTorch's choice", "oneDNN"])
def _by_either_library(request, monkeypatch):
    if request.param == "oneDNN":
        if not torch.backends.mkldnn.is_available():
            pytest.skip("needs oneDNN")
        monkeypatch.setattr(products, "LEAST_WEIGHTS", 0)
        monkeypatch.setattr(products, "prefers_onednn", lambda: True)


@pytest.mark.usefixtures("_by_either_library")
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("frozen", ["nothing", "norm", "up_proj", "embed", "bias"])
def test_the_gradient_is_the_plain_one(frozen, checkpointing):
    rows = token_rows("sft", 6)
    model = tiny_model("qwen3", attention_bias=True, pad_token_id=rows[0]["input_ids"][1])
    for name, weight in model.named_parameters():
        weight.data += 0.3 * torch.randn_like(weight) * (weight.ndim == 1)  # norms and biases begin as 1 and 0
        weight.requires_grad_(frozen not in name)
    found = first_step("sft", rows, model, max_tokens_per_micro_batch=30, gradient_checkpointing=checkpointing)[1]
    assert gap(found, loss_and_gradient(model, rows)[1]) < 1e-5


def with_lora(model, **options):
    return get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options))


@pytest.mark.parametrize(
    "options", [{}, {"use_rslora": True}, {"bias": "all"}, {"use_dora": True}, {"lora_bias": True}]
)
def test_the_gradient_of_an_adapter_is_the_plain_one(options):
    rows, model = token_rows("sft", 6), with_lora(tiny_model("qwen3", attention_bias=True), **options)
    found = first_step("sft", rows, model, max_tokens_per_micro_batch=30)[1]
    assert gap(found, loss_and_gradient(model, rows)[1]) < 1e-5


def test_an_adapters_dropout_draws_as_pefts_does():
    def gradient(fused):
        model.zero_grad()
        torch.manual_seed(0)
        with using_fused_layers(fused):
            model(ids, labels=ids).loss.backward()
        return flat_gradient(model)

    model, ids = with_lora(tiny_model(), lora_dropout=0.5).train(), torch.arange(20)[None]
    assert gap(gradient(find_fused_layers(model)), gradient(FusedLayers())) < 1e-5


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "lora", "lora on bf16"])
def test_under_autocast_a_weight_is_cast_once_a_step_and_the_layers_are_fused(kind):
    class Counting(TrainerCallback):
        def on_step_begin(self, *_, **__):
            steps.append(Operations().__enter__())

        def on_pre_optimizer_step(self, *_, **__):
            steps[-1].__exit__(None, None, None)

    model = tiny_model("llama" if "lora" in kind else kind).to(torch.bfloat16 if "bf16" in kind else torch.float32)
    model, steps = with_lora(model) if "lora" in kind else model, []
    options = {"global_batch_size": 4, "max_tokens_per_micro_batch": 1, "bf16": True, "optim": "adamw_torch_fused"}
    trainer("sft", token_rows("sft", 8), model, callbacks=[Counting()], **options).train()
    names = {it.data_ptr(): name for name, it in model.named_parameters() if it.ndim == 2}
    matrices = [
        name for name in names.values() if not name.endswith(("embed_tokens.weight", "wte.weight", "wpe.weight"))
    ]
    assert len(steps) == 2
    for step in steps:
        cast = Counter(names.get(it.inputs[0].data_ptr()) for it in step.named("aten::_to_copy"))
        del cast[None]
        assert set(cast.values()) == {1}
        assert set(cast) >= {name for name in matrices if model.get_parameter(name).dtype == torch.float32}
        fused = Counter(it.name.removeprefix("truestep::") for it in step.seen)
        per_pass = [fused[name] / 4 for name in ("gate", "gate_backward", "rotate", "rms_norm")]
        assert per_pass == {"gpt2": [0] * 4, "gemma2": [2, 2, 4, 9]}.get(kind, [2, 2, 4, 5])


@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "lora"])
def test_in_bf16_later_steps_are_as_close_to_fp32_as_plain_autocast_is(kind):
    """A copy of a weight that outlived an update would give the gradient at the old weights."""

    class Comparing(GradientWatcher):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            exact = loss_and_gradient(copy_of(model), rows)[1]
            with torch.autocast("cpu", torch.bfloat16):
                rounded = loss_and_gradient(copy_of(model), rows)[1]
            ratios.append(gap(flat_gradient(model), exact) / gap(rounded, exact))

    def copy_of(model):
        twin = copy.deepcopy(model)
        twin.zero_grad()
        return twin

    rows, ratios = token_rows("sft", 6), []
    model = with_lora(tiny_model()) if kind == "lora" else tiny_model(kind, attn_logit_softcapping=None)
    options = {"max_tokens_per_micro_batch": 30, "optim": "adamw_torch_fused", "learning_rate": 3e-3}
    trainer("sft", rows, model, bf16=True, num_train_epochs=2, callbacks=[Comparing()], **options).train()
    assert len(ratios) == 2
    assert max(ratios) < 1.5


def test_hooks_that_a_user_adds_still_run_and_the_model_is_left_as_it_was():
    run, seen = trainer("sft", token_rows("sft", 2)), set()
    layers, rotary = run.model.model.layers, modeling_llama.apply_rotary_pos_emb
    layers[0].mlp.act_fn.register_forward_hook(lambda *_: seen.add("activation"))
    layers[0].input_layernorm.register_forward_hook(lambda *_: seen.add("norm"))
    layers[1].mlp.up_proj.weight.register_hook(lambda grad: seen.add("gradient") if grad is not None else None)
    run.model.lm_head.weight.register_post_accumulate_grad_hook(lambda _: seen.add("head"))
    run.train()
    assert seen == {"activation", "norm", "gradient", "head"}
    assert not any("forward" in vars(module) for module in run.model.modules())
    assert modeling_llama.apply_rotary_pos_emb is rotary


@pytest.mark.parametrize("family", ["llama", "qwen3"], ids=["untied", "tied"])
@pytest.mark.parametrize("change", ["activation", "epsilon", "vocabulary"])
def test_a_model_that_is_changed_after_it_was_measured_is_trained_as_it_now_is(family, change):
    rows, watcher = token_rows("sft", 4), GradientWatcher()
    run = trainer("sft", rows, tiny_model(family), callbacks=[watcher])
    if change == "activation":
        run.model.model.layers[0].mlp.act_fn = nn.Tanh()
    elif change == "epsilon":
        run.model.model.norm.variance_epsilon = 0.5
    else:
        run.model.resize_token_embeddings(700, mean_resizing=False)
    expected = loss_and_gradient(run.model, rows)[1]
    run.train()
    assert gap(watcher.gradients[0], expected) < 1e-5


def test_a_layer_keeps_a_third_less_for_its_backward_pass():
    def kept(fused):
        storages = {}

        def pack(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda it: it), using_fused_layers(fused):
            _ = model.model(torch.arange(400)[None])
        return sum(storages.values())

    model = tiny_model(intermediate_size=86)
    assert kept(find_fused_layers(model)) < 0.7 * kept(FusedLayers())


def test_an_output_may_be_changed_in_place():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
    states = torch.randn(2, 3, 4)
    expected = torch.autograd.grad(model(states).sum(), model[0].weight)[0]
    with using_fused_layers(find_fused_layers(model)):
        model(states).sum().backward()
    torch.testing.assert_close(model[0].weight.grad, expected)
