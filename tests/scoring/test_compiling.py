"""Fused operators as a GPU runs them: compiled, checked, and given up when they are wrong."""

import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import _inductor
from torch._inductor.utils import run_and_get_code

from support.models import tiny_model
from support.oracle import gap, loss_and_gradient
from support.runs import first_step
from support.text import token_rows
from truestep.scoring import compiling, fused_ops, linear_head

ROWS = token_rows("sft", 6)


@pytest.fixture(autouse=True)
def _compiling_on_the_cpu(monkeypatch):
    monkeypatch.setattr(compiling, "compiles_on", lambda _: True)
    monkeypatch.setattr(compiling.Kernel, "has_failed", False)
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def error_with(compiler, monkeypatch, budget=30):
    """The error of a step's gradient, where `compiler` makes a function of each traced graph."""
    monkeypatch.setattr(_inductor, "compile", lambda graph, *_: compiler(graph))
    found = first_step("sft", ROWS, tiny_model(), max_tokens_per_micro_batch=budget)[1]
    return gap(found, loss_and_gradient(tiny_model(), ROWS)[1])


def test_micro_batches_of_other_sizes_compile_nothing_more(monkeypatch, said):
    graphs, counts = [], []
    for budget in (1000, 1):
        assert error_with(lambda graph: graphs.append(graph) or graph, monkeypatch, budget) < 1e-5
        counts.append(len(graphs))
    assert counts[0] == counts[1] >= 8  # the norm, the gate, the rotation and the head, each forward and backward
    assert "uncompiled" not in said()


def off_in_the_backward_pass(graph):
    is_hit = "silu_backward" in graph.code
    return lambda *inputs: [it * (1.01 if is_hit else 1) for it in graph(*inputs)]


def missing(_):
    raise RuntimeError("Cannot find a working triton installation.")


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [(off_in_the_backward_pass, "gate_backward fails here: its result is off"), (missing, "triton")],
)
def test_a_kernel_that_is_wrong_or_cannot_be_built_costs_one_line_and_never_reaches_the_gradient(
    compiler, cause, monkeypatch, said
):
    assert error_with(compiler, monkeypatch) < 1e-5
    assert said().count("run uncompiled") == 1
    assert cause in said()


@pytest.mark.real
@pytest.mark.parametrize(("family", "has_lora"), [("qwen3", False), ("gemma2", True)])
def test_inductor_gives_the_gradient_in_bf16(family, has_lora, said):
    model = tiny_model(family, attn_logit_softcapping=None)
    if has_lora:
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    found = first_step("sft", ROWS, model, bf16=True, max_tokens_per_micro_batch=30)[1]
    assert gap(found, loss_and_gradient(model, ROWS)[1]) < 5 * torch.finfo(torch.bfloat16).eps
    assert "uncompiled" not in said()


@pytest.mark.real
def test_inductor_makes_no_temporary_of_an_inputs_size():
    """So counting an operator's traffic as that of its inputs and outputs is fair."""
    wide, rows, heads = torch.randn(77, 4096).bfloat16(), torch.randn(77), torch.randn(77, 64, 64).bfloat16()
    calls = {
        linear_head.band_sums: (wide, 1.0, None, True, False),
        linear_head.band_gradient: (wide, rows, rows.clone(), None, 1.0, None),
        fused_ops.gate: (wide, wide.clone(), "silu"),
        fused_ops.rotate: (heads, heads.clone(), torch.randn(77, 64), torch.randn(77, 64), torch.bfloat16, False),
    }
    for operator, inputs in calls.items():
        outputs, [code] = run_and_get_code(operator, *inputs)
        large = re.findall(r"= empty_strided_cpu\(\(\w+, (?:4096|64, 64)\)", code)
        assert len(large) == sum(it.numel() == wide.numel() for it in outputs)
