"""Sampling on two real processes, with the model whole or sharded."""

import pytest
import torch
from torch.distributed.fsdp._fully_shard import _fsdp_param_group

from support import processes
from support.models import tiny_model
from support.sampling import CPU, assert_scored_as_by_the_plain_model, batch, ids_of, sampled, settings
from truestep.distributed.joining import join
from truestep.models.precision import Precision
from truestep.parallel.placing import between_steps, place
from truestep.parallel.tensors import is_sharded
from truestep.rollout import sampler as sampler_module
from truestep.rollout.sampler import PolicySampler
from truestep.rollout.sampling import ways
from truestep.scoring.probe import probe


def on_a_rank(family, *, in_shards, precision=CPU):
    model, ranks = tiny_model(family), join()
    place(model, ranks, CPU.device, in_shards=in_shards)
    with between_steps(model):
        scorer, sampler = probe(model, precision, "auto"), PolicySampler(ranks)

    def sample(prompts, keys):
        with between_steps(model):
            return sampler.sample(scorer, prompts, keys, settings(), None)

    return model, sampler, sample


@pytest.mark.parametrize(
    ("family", "weights"),
    [
        *(("llama", it) for it in ("whole", "sharded", "too large to gather")),
        *(pytest.param("lfm2", it, marks=pytest.mark.slow) for it in ("sharded", "too large to gather")),
    ],
)
def test_two_ranks_sample_what_one_does(family, weights):
    prompts, keys = batch()

    def run(_):
        if weights == "too large to gather":
            sampler_module.bytes_to_hold = lambda *_: 2**60
        model, _, sample = on_a_rank(family, in_shards=weights != "whole")
        alone = sample(prompts[:1], keys[:1])  # which leaves rank 1 nothing to sample
        gathers, gather = [], _fsdp_param_group.foreach_all_gather
        _fsdp_param_group.foreach_all_gather = lambda *given, **named: gathers.append(1) or gather(*given, **named)
        return alone, sample(prompts, keys), len(gathers), set(map(is_sharded, model.parameters()))

    expected = ids_of(sampled(model := tiny_model(family), prompts, keys))
    for alone, completions, gathers, are_sharded in processes.values(2, run):
        assert (ids_of(alone), ids_of(completions)) == (expected[:1], expected)
        assert_scored_as_by_the_plain_model(model, prompts, completions)
        assert gathers > 20 if weights == "too large to gather" else gathers == 3 * (weights == "sharded")
        assert are_sharded == {weights != "whole"}


@pytest.mark.slow
def test_sharded_weights_round_under_autocast_as_whole_ones_do():
    def run(_):
        both = (
            on_a_rank("llama", in_shards=it, precision=Precision(CPU.device, torch.bfloat16)) for it in (False, True)
        )
        return [(sample(*batch()), sampler.findings["way"]) for _, sampler, sample in both]

    (whole, _), (sharded, way) = processes.values(2, run)[0]
    assert way == "shared keys"
    assert [it.log_probs.tolist() for it in sharded] == [it.log_probs.tolist() for it in whole]


def test_all_ranks_take_the_slowest_way_that_any_needs():
    def run(rank):
        if rank:
            ways.RUN["shared keys"] = lambda *_: 1 / 0
        _, sampler, sample = on_a_rank("llama", in_shards=False)
        sample(*batch(1))
        return sampler.findings["way"]

    assert processes.values(2, run) == ["generate"] * 2
