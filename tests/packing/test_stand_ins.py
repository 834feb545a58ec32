"""Lean layers stand in only for modules that compute the same, and leave no trace."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from support.models import tiny_model
from support.oracle import gap, loss_and_gradient
from support.runs import GradientWatcher, first_step, trainer
from support.text import token_rows
from truestep.packing import products
from truestep.packing.stand_ins import find_stand_ins, standing_in


def stood_in_for(model):
    return {type(it).__name__ for it in find_stand_ins(model, model.lm_head)} - {"Linear", "Embedding"}


def with_mlps_changed(change):
    model = tiny_model()

    class Changed(type(model.model.layers[0].mlp)):
        def forward(self, x):
            return self.down_proj(change(self, self.act_fn(self.gate_proj(x))) * self.up_proj(x))

    for layer in model.model.layers:
        layer.mlp.__class__ = Changed
    return model


def test_modules_qualify_by_what_they_compute():
    assert stood_in_for(tiny_model()) == {"LlamaRMSNorm", "LlamaMLP"}
    assert stood_in_for(tiny_model(hidden_act="gelu")) == stood_in_for(tiny_model(mlp_bias=True)) == {"LlamaRMSNorm"}
    assert stood_in_for(tiny_model("gemma2")) == set()  # whose norms scale by 1 + weight
    assert stood_in_for(tiny_model("cohere")) == {"CohereMLP"}  # whose norms subtract the mean
    assert "Changed" in stood_in_for(with_mlps_changed(lambda _, gates: gates))
    assert "Changed" not in stood_in_for(with_mlps_changed(lambda _, gates: gates.clamp(max=70)))
    assert "Changed" not in stood_in_for(with_mlps_changed(lambda mlp, it: functional.dropout(it, 0.01, mlp.training)))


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


def test_hooks_that_a_user_adds_still_run_and_the_model_is_left_as_it_was():
    run, seen = trainer("sft", token_rows("sft", 2)), set()
    layers = run.model.model.layers
    layers[0].mlp.act_fn.register_forward_hook(lambda *_: seen.add("activation"))
    layers[0].input_layernorm.register_forward_hook(lambda *_: seen.add("norm"))
    layers[1].mlp.up_proj.weight.register_hook(lambda grad: seen.add("gradient") if grad is not None else None)
    run.model.lm_head.weight.register_post_accumulate_grad_hook(lambda _: seen.add("head"))
    run.train()
    assert seen == {"activation", "norm", "gradient", "head"}
    assert not any("forward" in vars(module) for module in run.model.modules())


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
    def kept(stand_ins):
        storages = {}

        def pack(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda it: it), standing_in(stand_ins):
            _ = model.model(torch.arange(400)[None])
        return sum(storages.values())

    model = tiny_model(intermediate_size=86)
    assert kept(find_stand_ins(model, model.lm_head)) < 0.7 * kept({})


def test_an_output_may_be_changed_in_place():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
    states = torch.randn(2, 3, 4)
    expected = torch.autograd.grad(model(states).sum(), model[0].weight)[0]
    with standing_in(find_stand_ins(model, nn.Identity())):
        model(states).sum().backward()
    torch.testing.assert_close(model[0].weight.grad, expected)
