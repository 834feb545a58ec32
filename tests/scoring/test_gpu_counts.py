"""What a GPU would be given to do for a model of a billion weights, counted on the meta device.

A fused operator counts as one operation that reads its inputs once; `test_compiling.py` shows that it compiles so.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gpu_check.shapes import SHAPES, steps_of
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from support.counting import Operations
from truestep.models import casts
from truestep.scoring import flash
from truestep.scoring.attention import attending_over_trees, kernel_for_trees
from truestep.scoring.fusing import find_fused_layers, using_fused_layers
from truestep.scoring.head import VocabularyHead, workspace_bytes
from truestep.scoring.layouts import lay_out
from truestep.scoring.scorer import head_input
from truestep.scoring.scores import LogitTransform
from truestep.scoring.tree import build_tree

META = torch.device("meta")
CONFIG = json.loads((Path(__file__).parents[2] / "benchmarks/llama-1b.json").read_text(encoding="utf-8"))


def sequences_of(name, rows=None):
    [step] = steps_of(SHAPES[name], 1)
    return [np.array(row.prompt + answer, dtype=np.int32) for row in step[:rows] for answer in row.answers]


def operations_of(sequences, layers, layout="tree"):
    """Of a forward and a backward pass through the model's layers, in bf16."""
    with META:
        config = AutoConfig.for_model(**CONFIG | {"num_hidden_layers": layers})
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.model.rotary_emb.forward = lambda states, position_ids: states.new_empty(2, *position_ids.shape, 64).unbind()
    inputs = lay_out(sequences, layout, META, kernel_for_trees("sdpa", META), "pattern").model_inputs
    with using_fused_layers(find_fused_layers(model)), attending_over_trees(model), Operations() as seen:
        head_input(model, model.lm_head, inputs)[0].sum().backward()
    return seen


@pytest.mark.parametrize("layout", ["tree", "packed"])
@pytest.mark.parametrize("name", SHAPES)
def test_attention_scores_at_most_1_3_times_the_pairs_that_are_needed(name, layout, monkeypatch):
    monkeypatch.setattr(flash, "sent_to", lambda _, values, dtype=None: torch.as_tensor(values, dtype=dtype))
    monkeypatch.setattr(flash, "varlen_attn", lambda query, *rest, **_: bounds.append(rest[2:4]) or query)
    bounds, sequences = [], sequences_of(name)
    operations_of(sequences, 1, layout)
    [(queries, keys)] = [[it.diff().long() for it in call] for call in bounds]
    scored = (queries * keys - queries * (queries - 1) // 2).sum()  # under a causal mask that ends at the last key
    needed = (build_tree(sequences, shares=layout == "tree").depths + 1).sum()
    assert 1 <= scored / needed <= 1.3


def test_a_layer_launches_few_kernels_however_large_the_tree():
    def launches(rows):
        one, two = (operations_of(sequences_of("long-pairs", rows), layers) for layers in (1, 2))
        assert len(two.named("torch_attn::_varlen_attn", "torch_attn::_varlen_attn_backward")) == 4
        assert not two.named("aten::_local_scalar_dense", "aten::nonzero")  # which would wait for the device
        return len(two.seen) - len(one.seen)

    assert launches(1) == launches(32) < 75  # forward and backward, with its 21 matrix products


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(2.0, 30.0)], ids=["plain", "soft cap"])
def test_the_head_takes_at_most_200_operations_and_60_gb_for_16k_tokens(transform, monkeypatch):
    monkeypatch.setattr(casts, "autocast_dtype", lambda _: torch.bfloat16)  # the meta device has no autocast
    count, size, width = 16_384, CONFIG["vocab_size"], CONFIG["hidden_size"]
    linear = nn.Linear(width, size, bias=False, device=META)
    states = torch.empty(count, width, device=META, requires_grad=True)
    tokens = np.random.RandomState(0).randint(size, size=count)
    with casts.keeping_casts(), Operations() as seen:
        VocabularyHead(linear, transform, size, True).score(states, np.arange(count), tokens).log_probs.sum().backward()
    assert linear.weight.grad is not None
    assert len(seen.seen) <= 200
    assert sum(it.traffic for it in seen.seen) <= 60e9
    logits = [it.outputs[0] for it in seen.named("aten::mm") if len(it.outputs[0]) == count]
    assert max(it.nbytes for it in logits) <= workspace_bytes(META) / 4 < count * size / 3
