"""The divergence as a GPU computes it: compiled, and a whole chunk at a time."""

import pytest
import torch
from torch import _inductor

from support.distilling import our_step, plain_step, tiny_teacher
from support.models import tiny_model
from support.oracle import gap
from truestep.scoring import compiling, linear_divergence


@pytest.fixture(autouse=True)
def _compiling_anew(monkeypatch):
    monkeypatch.setattr(compiling.Kernel, "has_failed", False)
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(compiling, "compiles_on", lambda _: True)
    monkeypatch.setattr(linear_divergence, "is_a_gpu", lambda _: True)


@pytest.mark.slow
@pytest.mark.usefixtures("_as_on_a_gpu")
def test_it_is_traced_once_for_micro_batches_of_any_size(monkeypatch, said):
    graphs = []
    monkeypatch.setattr(_inductor, "compile", lambda graph, *_: graphs.append(graph) or graph)
    found = our_step(tiny_model(), tiny_teacher(), beta=0.3, max_tokens_per_micro_batch=30)
    assert gap(found[2], plain_step(tiny_model(), tiny_teacher(), beta=0.3)[2]) < 1e-5
    assert sum("logaddexp" in it.code for it in graphs) == 1
    assert "uncompiled" not in said()


@pytest.mark.real
@pytest.mark.usefixtures("_as_on_a_gpu")
@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_inductor_passes_the_check_where_the_student_is_near_the_teacher(beta, said):
    raw = (4 * torch.randn(33, 4096)).bfloat16()
    linear_divergence.row_divergences(
        raw, raw + 0.03 * torch.randn_like(raw), torch.rand(33), 0.5, 15.0, 0.5, 15.0, beta, True
    )
    assert not compiling.Kernel.has_failed, said()


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize(("beta", "bf16"), [(0, False), (0.3, False), (1, True)])
def test_on_cuda_a_step_is_the_papers(beta, bf16):
    found = our_step(tiny_model(), tiny_teacher(), beta=beta, bf16=bf16, use_cpu=False)
    assert gap(found[2], plain_step(tiny_model(), tiny_teacher(), beta=beta)[2]) < (5e-2 if bf16 else 1e-4)
    assert not compiling.Kernel.has_failed
