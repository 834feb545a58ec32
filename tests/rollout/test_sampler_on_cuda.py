"""What only a GPU can show of the sampler."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from support.cuda import needs_cuda
from support.models import tiny_model
from support.sampling import assert_scored_as_by_the_plain_model, batch, ids_of, sampled, settings
from truestep.distributed.base import ALONE
from truestep.models.precision import Precision
from truestep.rollout.sampler import PolicySampler
from truestep.rollout.sampling import draws
from truestep.rollout.sampling.replaying import Replayer
from truestep.scoring.probe import probe

pytestmark = [pytest.mark.cuda, needs_cuda]
CUDA = torch.device("cuda", 0)
IN_BF16 = Precision(CUDA, torch.bfloat16)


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


@pytest.fixture
def replays(monkeypatch):
    """Gets an item for each replay of a graph."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(None) or replay(graph))
    return seen


def long_samples(model):
    """Some end early, so that the batch shrinks, and some outgrow their first room for keys."""
    options = {"max_completion_length": 150, "generation_kwargs": {"eos_token_id": list(range(300, 308))}}
    return sampled(model, *batch(8), precision=IN_BF16, **options)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "lora"])
def test_graphs_change_no_bit_of_a_completion(kind, replays, monkeypatch, said):
    model = tiny_model("llama" if kind == "lora" else kind, head_dim=16).to(CUDA)
    if kind == "lora":
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    found = long_samples(model)
    lengths = [len(it.ids) for it in found]
    assert min(lengths) < 16 < 64 < max(lengths)
    assert len(replays) > 0.8 * max(lengths), said()

    monkeypatch.setattr(Replayer, "__call__", lambda _, function, given: function(given))
    expected = long_samples(model)
    assert ids_of(found) == ids_of(expected)
    assert all(np.array_equal(ours.log_probs, its.log_probs) for ours, its in zip(found, expected, strict=True))


def test_graphs_read_the_weights_of_the_moment_and_keep_no_memory(replays):
    model, sampler, (prompts, keys) = tiny_model(head_dim=16).to(CUDA), PolicySampler(ALONE), batch()
    scorer, reserved = probe(model, IN_BF16, "auto"), []
    for _ in range(5):
        model.model.layers[0].mlp.up_proj.weight.data.neg_()
        found = sampler.sample(scorer, prompts, keys, settings(), None)
        assert_scored_as_by_the_plain_model(model, prompts, found, tolerance=0.15)
        reserved.append(torch.cuda.memory_reserved())
    assert replays
    assert reserved[4] <= reserved[2]


def test_a_hook_that_only_watches_sees_every_token(replays, said):
    model, seen = tiny_model(head_dim=16).to(CUDA), []
    model.model.norm.register_forward_hook(lambda *_: seen.append(None))
    longest = max(len(it.ids) for it in long_samples(model))
    assert (len(seen) > longest, replays) == (True, [])
    assert "without CUDA graphs, which is slower: the model has hooks or layers of yours" in said()


def test_a_layer_that_waits_for_the_gpu_is_not_captured(replays, said):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    model = tiny_model(head_dim=16, rope_parameters=rope | {"original_max_position_embeddings": 256}).to(CUDA)
    assert_scored_as_by_the_plain_model(model, batch(8)[0], long_samples(model), tolerance=0.15)
    assert "without CUDA graphs, which is slower: its layers wait for the GPU" in said()
    assert not replays
    assert torch.rand(8, device=CUDA).sum() > 0  # a broken capture would have left the generator unusable
    torch.cuda.empty_cache()


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "lfm2", "bloom"])
def test_other_families_sample_what_the_plain_model_scores(family):
    model, (prompts, keys) = tiny_model(family, head_dim=16) if family != "bloom" else tiny_model(family), batch()
    found = sampled(model.to(CUDA), prompts, keys, precision=Precision(CUDA))
    assert_scored_as_by_the_plain_model(model, prompts, found, tolerance=1e-3)
