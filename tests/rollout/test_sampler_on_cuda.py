"""What only a GPU can show of the sampler."""

import numpy as np
import pytest
import torch

from support.cuda import needs_cuda
from support.models import tiny_model
from support.sampling import assert_scored_as_by_the_plain_model, batch, ids_of, sampled
from truestep.distributed.base import ALONE
from truestep.models.precision import Precision
from truestep.rollout.sampler import PolicySampler
from truestep.rollout.sampling import draws

pytestmark = [pytest.mark.cuda, needs_cuda]
CUDA = torch.device("cuda", 0)


def test_random_bits_are_the_cpus():
    seeds, counters = torch.from_numpy(draws.seeds_of([(it,) for it in range(64)])), torch.arange(512) + 2**32
    assert torch.equal(draws.random_bits(seeds.to(CUDA), counters.to(CUDA)).cpu(), draws.random_bits(seeds, counters))


@pytest.mark.parametrize("layout", ["auto", "padded"])
def test_deterministic_algorithms_leave_the_way_as_it_is(layout, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    model, sampler = tiny_model(head_dim=16).to(CUDA), PolicySampler(ALONE)
    torch.use_deterministic_algorithms(True)
    try:
        sampled(model, *batch(), precision=Precision(CUDA), sampler=sampler, layout=layout, top_p=0.9)
    finally:
        torch.use_deterministic_algorithms(False)
    assert sampler.findings["way"] == ("shared keys" if layout == "auto" else "generate")


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["fp32", "bf16"])
def test_completions_are_the_cpus(dtype):
    model, (prompts, keys), sampler = tiny_model("mistral", head_dim=16), batch(5), PolicySampler(ALONE)
    options = {"max_completion_length": 30, "top_p": 0.9, "repetition_penalty": 1.2}
    expected = sampled(model, prompts, keys, **options)
    found = sampled(model.to(CUDA), prompts, keys, precision=Precision(CUDA, dtype), sampler=sampler, **options)
    assert sampler.findings["way"] == "shared keys"
    assert_scored_as_by_the_plain_model(model, prompts, found, tolerance=0.15 if dtype else 1e-3)
    assert np.mean([ours == its for ours, its in zip(ids_of(found), ids_of(expected), strict=True)]) > (
        0.4 if dtype else 0.9
    )


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "lfm2", "bloom"])
def test_other_families_sample_what_the_plain_model_scores(family):
    model, (prompts, keys) = tiny_model(family, head_dim=16) if family != "bloom" else tiny_model(family), batch()
    found = sampled(model.to(CUDA), prompts, keys, precision=Precision(CUDA))
    assert_scored_as_by_the_plain_model(model, prompts, found, tolerance=1e-3)
