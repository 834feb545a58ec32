import random

import numpy as np
import pytest
import torch
from torch import nn
from transformers import BertConfig, BertLMHeadModel, LlamaForCausalLM

from support.models import tiny_model
from support.oracle import gap, loss_and_gradient
from support.runs import first_step
from support.text import token_rows
from truestep import InputError
from truestep.models.precision import Precision
from truestep.scoring.probe import probe

CPU = Precision(torch.device("cpu"))


def variant(forward):
    """A Llama whose forward pass goes through `forward(plain_forward, **inputs)`."""

    class Variant(LlamaForCausalLM):
        def forward(self, **inputs):
            return forward(super().forward, **inputs)

    return Variant(tiny_model().config).eval()


def drops_extra_arguments(plain, tree_pattern=None, **inputs):
    return plain(**inputs)


def ignores_positions(plain, position_ids=None, **inputs):
    return plain(**inputs)


def sees_its_batch(plain, input_ids, **inputs):
    return plain(input_ids=input_ids + (input_ids.numel() > input_ids.shape[1] or "position_ids" in inputs), **inputs)


def bends_its_logits(plain, **inputs):
    output = plain(**inputs)
    output.logits = output.logits * output.logits.sigmoid()
    return output


@pytest.mark.parametrize(
    ("forward", "layout", "message"),
    [
        (drops_extra_arguments, "packed", "packed (not tree, as its layers do not hand extra arguments on"),
        (ignores_positions, "padded", "not packed, as sequences would see each other"),
        (sees_its_batch, "alone", "not padded, as its output would be off by"),
        (bends_its_logits, "tree", "cannot be done in chunks"),
    ],
)
def test_an_odd_model_gets_the_fastest_path_that_is_exact(said, forward, layout, message):
    model, rows = variant(forward), token_rows("sft", 5)
    _, gradient, _ = first_step("sft", rows, model)
    assert f"Layout of the model: {layout}" in said()
    assert message in said()
    assert gap(gradient, loss_and_gradient(model, rows)[1]) <= 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", "tree"),
        ("gemma2", "tree"),
        ("mixtral", "tree"),
        ("bloom", "padded"),
        ("mamba", "padded"),
        ("lfm2", "tree"),
    ],
)
def test_the_verdict_holds_for_small_weights_in_either_precision(family, layout, dtype):
    assert probe(tiny_model(family, initializer_range=0.02).to(dtype), CPU, "auto").planner.layout == layout


def leaks_a_little(plain, **inputs):
    """Each token gets a fiftieth of the one before it in its row, which is less than bf16's tolerance for rounding."""
    states = plain.__self__.model.embed_tokens(inputs.pop("input_ids"))
    return plain(inputs_embeds=states + 0.02 * nn.functional.pad(states, (0, 0, 1, -1)), **inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [12, 32_000, 128_256, 151_936, 262_144])
@pytest.mark.slow_unless(lambda size: size in (12, 262_144))
def test_rounding_is_told_from_leaking_at_any_vocabulary_and_precision(size, dtype):
    model = tiny_model(hidden_size=256, head_dim=64, initializer_range=0.02).to(dtype)
    model.model.embed_tokens = nn.Embedding.from_pretrained(torch.randn(997, 256).to(dtype).repeat(263, 1)[:size] / 50)
    model.config.vocab_size = size
    assert probe(model, CPU, "auto").planner.layout == "tree"
    model.__class__ = type(variant(leaks_a_little))
    assert probe(model, CPU, "auto").planner.layout == "padded"


def test_fused_layers_are_left_out_where_the_model_cannot_run_with_them(said):
    def needs_fp32(_, __, inputs):
        assert inputs["hidden_states"].dtype == torch.float32

    model, rows = tiny_model(), token_rows("sft", 5)
    model.model.layers[1].self_attn.register_forward_pre_hook(needs_fp32, with_kwargs=True)
    gradient = first_step("sft", rows, model, bf16=True)[1]
    assert said().count("runs without fused layers") == 1
    assert gap(gradient, loss_and_gradient(model, rows)[1]) < 5 * torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize(
    ("family", "scale", "cap"),
    [("llama", 1, None), ("gemma2", 1, 1.5), ("granite", 1 / 3, None), ("cohere", 0.25, None)],
)
def test_the_logit_transform_is_measured(family, scale, cap):
    model = tiny_model(family)
    head = probe(model, CPU, "auto").head
    assert head.module is model.lm_head
    assert (head.transform.scale, head.transform.cap) == pytest.approx((scale, cap))


@pytest.mark.parametrize(("family", "layout"), [("bloom", "tree"), ("mamba", "tree"), ("mamba", "packed")])
def test_a_layout_that_was_asked_for_is_refused_if_it_would_be_wrong(family, layout):
    with pytest.raises(InputError, match=f"layout='{layout}' does not suit"):
        probe(tiny_model(family), CPU, layout)


@pytest.mark.parametrize("family", ["gpt2", "mamba"])
def test_the_probe_leaves_no_trace(family):
    model = tiny_model(family, resid_pdrop=0.5).train()

    def snapshot():
        return (
            {name: tensor.tolist() for name, tensor in model.state_dict().items()},
            [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()],
            [weight.grad for weight in model.parameters()],
            (model.config.to_dict(), model.config._attn_implementation),
            (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        )

    before = snapshot()
    probe(model, CPU, "auto")
    assert snapshot() == before


def test_a_model_that_sees_ahead_is_refused():
    encoder = BertLMHeadModel(
        BertConfig(vocab_size=60, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, initializer_range=0.15)
    )
    with pytest.raises(InputError, match="BertLMHeadModel is not causal"):
        probe(encoder, CPU, "auto")
