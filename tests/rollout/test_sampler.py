"""The sampler against the plain model: the same completions in every way of running it, and the work that it takes."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from support.counting import peak_bytes
from support.models import tiny_model
from support.sampling import CPU, STOPS, assert_scored_as_by_the_plain_model, batch, ids_of, sampled, settings
from truestep.data.examples import Example, TokenSequence
from truestep.distributed.base import ALONE
from truestep.errors import InputError, NonFiniteError, TruestepError
from truestep.models.modes import checkpointing_activations
from truestep.models.noise import noisy_embeddings
from truestep.models.precision import Precision
from truestep.randomness import random_state
from truestep.rollout import sampler as sampler_module
from truestep.rollout.sampler import PolicySampler
from truestep.rollout.sampling import drafts, draws, shared_keys, ways
from truestep.rollout.sampling.decoding import on_shared_keys
from truestep.rollout.sampling.rules import Rules
from truestep.rollout.sampling.waves import share_of
from truestep.scoring import products
from truestep.scoring.fusing import find_fused_layers
from truestep.scoring.head import VocabularyHead
from truestep.scoring.planner import Planner, SequenceBatch
from truestep.scoring.probe import probe
from truestep.scoring.scorer import Scorer
from truestep.scoring.scores import LogitTransform


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@torch.no_grad()
def plainly_sampled(model, prompts, keys, most=10, stops=(1, *STOPS)):
    """One whole pass for each token of each completion."""
    completions = []
    for prompt, seed in zip(prompts, torch.from_numpy(draws.seeds_of(keys)), strict=True):
        ids = []
        while len(ids) < most and not (ids and ids[-1] in stops):
            weights = model(input_ids=torch.tensor([[*prompt, *ids]]).long(), use_cache=False).logits[:, -1].softmax(1)
            ids.append(draws.draw(weights, seed[None], torch.tensor([len(ids)])).item())
        completions.append(ids)
    return completions


def assert_as_the_plain_model(model, way, group=2, **changes):
    (prompts, keys), sampler = batch(group), PolicySampler(ALONE)
    completions = sampled(model, prompts, keys, sampler=sampler, **changes)
    assert sampler.findings["way"] == way
    assert ids_of(completions) == plainly_sampled(model, prompts, keys)
    assert_scored_as_by_the_plain_model(model, prompts, completions)
    return completions


@contextlib.contextmanager
def shapes_read(model):
    shapes = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape)):
        yield shapes


def probed_sampler(model, precision=CPU):
    """A function that samples, with both probes done."""
    scorer, sampler = probe(model, precision, "auto"), PolicySampler(ALONE)
    sampler.sample(scorer, *batch(1), settings(max_completion_length=1), None)
    return lambda prompts, keys, **changes: sampler.sample(scorer, prompts, keys, settings(**changes), None)


@pytest.mark.parametrize(
    ("family", "way"),
    [
        *((it, "shared keys") for it in ("llama", "gpt2", "gemma2", "gpt_oss")),
        *(slow(it, "shared keys") for it in ("qwen3", "mistral", "granite", "cohere", "phi", "mixtral", "llama4_text")),
        *((it, "generate") for it in ("bloom", "lfm2")),
        *(slow(it, "generate") for it in ("falcon", "mamba", "qwen3_5_text", "bamba", "jamba")),
        slow("recurrent_gemma", "generate without padding"),
    ],
)
def test_completions_are_the_plain_models(family, way, said):
    completions = assert_as_the_plain_model(tiny_model(family), way)
    assert [it.is_truncated for it in completions] == [it.ids[-1] not in (1, *STOPS) for it in completions]
    assert said().count("Sampling: ") == 1
    assert ("which is slower, as " in said()) == (way != "shared keys")


@pytest.mark.slow
def test_layers_may_differ_in_width_and_share_keys():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"head_dim": 8, "global_head_dim": 16, "hidden_size_per_layer_input": 8, "sliding_window": 4}
    sizes |= {"vocab_size": 400, "vocab_size_per_layer_input": 400, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model("gemma4_text", **sizes, layer_types=["sliding_attention", "full_attention"] * 2)
    assert_as_the_plain_model(AutoModelForCausalLM.from_config(config).eval(), "shared keys")


def test_the_padded_layout_samples_by_generate(said):
    assert_as_the_plain_model(tiny_model(), "generate", layout="padded")
    assert "as layout='padded' is set" in said()


def test_log_probs_are_the_trainers_at_the_temperature_and_before_any_filter():
    model, (prompts, keys) = tiny_model("gemma2"), batch()
    options = {"top_k": 9, "repetition_penalty": 1.5, "generation_kwargs": {"temperature": 2.0, "min_new_tokens": 3}}
    assert_scored_as_by_the_plain_model(model, prompts, sampled(model, prompts, keys, temperature=0.6, **options), 0.6)

    completions, scorer = sampled(model, prompts, keys, **options), probe(model, CPU, "auto")
    whole = [(np.append(it, its.ids), len(it)) for it, its in zip(prompts, completions, strict=True)]
    examples = [Example((TokenSequence(ids, np.arange(len(ids)) >= start),), "") for ids, start in whole]
    with scorer.ready_for(trained := SequenceBatch("tree", examples)), torch.no_grad():
        scores = scorer(trained, scorer.head)[0]
    for name in ("log_probs", "entropies"):
        assert (
            np.abs(np.concatenate([getattr(it, name) for it in completions]) - getattr(scores, name).numpy()).max()
            < 1e-5
        )


def test_a_completion_does_not_depend_on_its_batch_and_no_random_state_is_touched():
    sample, (prompts, keys) = probed_sampler(tiny_model("mistral")), batch()
    before = random_state()
    whole, order = ids_of(sample(prompts, keys)), np.random.RandomState(0).permutation(len(keys))
    for part in (order, order[:5], order[5:6], [0, 1]):
        assert ids_of(sample([prompts[it] for it in part], [keys[it] for it in part])) == [whole[it] for it in part]
    assert len({tuple(it) for it in whole}) == len(whole)
    after = random_state()
    assert torch.equal(before.pop("cpu"), after.pop("cpu"))
    assert before == after


def test_each_prefix_is_read_once_and_finished_rows_leave():
    sample, (prompts, keys) = probed_sampler(model := tiny_model()), batch()
    with shapes_read(model) as shapes:
        lengths = np.array([len(it.ids) for it in sample(prompts, keys)])
    prefixes = {tuple(it[: end + 1]) for it in prompts for end in range(len(it))}
    assert shapes == [(1, len(prefixes)), *((1, (lengths > count).sum()) for count in range(1, lengths.max()))]
    assert len(set(lengths)) > 4


def test_shared_keys_are_held_once():
    sample, tokens = probed_sampler(tiny_model(num_hidden_layers=8, head_dim=32)), np.arange(2, 330, dtype=np.int32)
    prompts = [np.append(tokens[:300], it) for it in tokens[300:316] for _ in range(4)]
    one_copy = 300 * 8 * 2 * 2 * 32 * 4
    assert peak_bytes(lambda: sample(prompts, [(it,) for it in range(64)], max_completion_length=3)) < 8 * one_copy


@pytest.mark.parametrize("family", ["gemma2", slow("gpt2"), slow("gpt_oss")])
def test_a_gpus_buckets_and_late_checks_change_no_completion(family, monkeypatch):
    model, (prompts, keys) = tiny_model(family, max_position_embeddings=60), batch(5)
    sample, options = probed_sampler(model), {"generation_kwargs": {"eos_token_id": STOPS[:16]}}
    options |= {"max_completion_length": 50, "repetition_penalty": 1.3}
    expected = sample(prompts, keys, **options)
    monkeypatch.setattr(shared_keys, "_LEAST_ROOM", 8)
    for module in (drafts, shared_keys):
        monkeypatch.setattr(module, "is_a_gpu", lambda _: True)
    with shapes_read(model) as shapes:
        found = sample(prompts, keys, **options)
    assert ids_of(found) == ids_of(expected)
    assert [it.is_truncated for it in found] == [it.is_truncated for it in expected]
    assert_scored_as_by_the_plain_model(model, prompts, found)
    assert {20, 16} < {rows for _, rows in shapes[1:]} <= {20, 16, 8, 4, 2, 1}


class Launches(TorchDispatchMode):
    """Records each operation with all that a CUDA graph would fix: shapes, strides and plain arguments."""

    def __init__(self):
        super().__init__()
        self.by_token = [[]]

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        given = tree_leaves((args, kwargs))
        self.by_token[-1].append(
            (operator, *((it.shape, it.stride(), it.is_meta) if torch.is_tensor(it) else it for it in given))
        )
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mistral", {"top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.2, "min_new_tokens": 4}),
        ("gemma2", {"top_k": 9, "top_p": 0.9, "typical_p": 0.9, "epsilon_cutoff": 0.1, "eta_cutoff": 0.1}),
    ],
)
def test_on_a_gpu_each_token_takes_the_same_operations_and_none_waits(family, options, monkeypatch):
    meta, (prompts, _) = torch.device("meta"), batch(4)
    model = tiny_model(family, num_hidden_layers=1)
    head, fused = VocabularyHead(model.lm_head, LogitTransform(), 400), find_fused_layers(model)
    model.to(meta, torch.bfloat16)
    # The meta device has no autocast, which the rotary layer asks for. Nor has it values: reading one would raise.
    model.model.rotary_emb.forward = lambda states, position_ids: states.new_empty(2, *position_ids.shape, 8).unbind()
    monkeypatch.setattr(Precision, "autocast", lambda _: contextlib.nullcontext())
    checks, launches = [], Launches()

    class Scripted(drafts.Drafts):
        def unfinished(self):
            checks.append(self.count)
            return np.arange(16) < {8: 7, 16: 0}[self.count]

        def extend(self, logits):
            tokens = super().extend(logits)
            launches.by_token.append([])
            return tokens

    rules = Rules(max_new_tokens=99, eos_token_id=[1], **options)
    written = Scripted(rules, prompts, np.arange(16), meta)
    with torch.no_grad(), launches:
        on_shared_keys(Scorer(model, head, Planner("tree"), Precision(meta), fused), written)
    assert checks == [8, 16]
    for steady in (launches.by_token[2:8], launches.by_token[9:16]):
        assert all(it == steady[0] for it in steady)
        tensors = [it for launch in steady[0] for it in launch if type(it) is tuple]
        assert all(is_on_device or not shape for shape, _, is_on_device in tensors)  # nothing is copied to it
    assert launches.by_token[2] != launches.by_token[9]


def test_waves_bound_the_memory_and_change_no_completion(monkeypatch):
    sample, (prompts, keys) = probed_sampler(model := tiny_model()), batch(8)
    expected, found = sample(prompts, keys), []
    monkeypatch.setattr(sampler_module, "least_free_bytes", lambda *_: 2**19)
    with shapes_read(model) as shapes:
        assert peak_bytes(lambda: found.extend(sample(prompts, keys))) < 2**18
    assert ids_of(found) == ids_of(expected)
    assert len(shapes) > 20


def test_running_out_of_memory_halves_the_waves(monkeypatch, said):
    sample, (prompts, keys) = probed_sampler(tiny_model()), batch()
    expected, extend, most = sample(prompts, keys), drafts.Drafts.extend, 4

    def short_of_memory(self, logits):
        if len(self.prompts) > most and self.count == 1:
            raise torch.OutOfMemoryError
        return extend(self, logits)

    monkeypatch.setattr(drafts.Drafts, "extend", short_of_memory)
    assert [ids_of(sample(prompts, keys)) for _ in range(2)] == [ids_of(expected)] * 2
    assert said().count("Sampling ran out of memory") == 2
    most = 0
    with pytest.raises(TruestepError, match=r"on one completion .* Lower max_completion_length"):
        sample(prompts, keys)


@pytest.mark.parametrize("layout", ["auto", "padded"])
def test_no_completion_goes_past_the_models_positions(layout):
    model, (prompts, keys) = tiny_model("gpt2", n_positions=26), batch(1)
    options = {"max_completion_length": None, "generation_kwargs": {"min_new_tokens": 99}, "layout": layout}
    completions = sampled(model, prompts, keys, **options)
    assert [(len(it.ids), it.is_truncated) for it in completions] == [(26 - len(it), True) for it in prompts]
    assert_scored_as_by_the_plain_model(model, prompts, completions)
    with pytest.raises(InputError, match="26 tokens, which leaves none of the model's 26 positions"):
        sampled(model, [np.arange(26)], [(0,)], **options)


def test_a_model_without_a_limit_needs_a_length():
    with pytest.raises(InputError, match="Set max_completion_length"):
        sampled(tiny_model("bloom"), *batch(1), max_completion_length=None)


def test_only_prompts_that_may_reach_an_unhandled_window_go_to_generate(said):
    assert_as_the_plain_model(tiny_model("phimoe", sliding_window=20), "shared keys")
    assert "may grow too long for the usual way: by `generate`" in said()


def test_dynamic_rope_at_length_does_not_depend_on_the_batch():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10.0}
    sample, (prompts, keys) = probed_sampler(tiny_model(max_position_embeddings=20, rope_parameters=rope)), batch(1)
    prompts[0], options = prompts[2][:20] + 1, {"generation_kwargs": {"min_new_tokens": 10}}
    for prompt, key, completion in zip(prompts, keys, sample(prompts, keys, **options), strict=True):
        assert np.abs(sample([prompt], [key], **options)[0].log_probs - completion.log_probs).max() < 1e-5


def test_logits_that_are_not_finite_are_named():
    sample, scorer = probed_sampler(model := tiny_model()), probe(model, CPU, "auto")
    model.lm_head.weight.data[7] = torch.nan
    with pytest.raises(NonFiniteError, match="logits are NaN or infinite for token 1 after the prompt"):
        sample(*batch(), top_p=0.9)
    with pytest.raises(NonFiniteError):  # also where the probe is the first to meet them
        PolicySampler(ALONE).sample(scorer, *batch(), settings(), None)


@pytest.mark.parametrize(("layout", "is_hooked"), [("auto", False), ("auto", True), slow("padded", True)])
def test_an_adapter_is_sampled_without_noise_and_left_as_it_was(layout, is_hooked):
    adapter = LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5)
    model, (prompts, keys) = get_peft_model(tiny_model(attention_dropout=0.5), adapter).eval(), batch(1)
    if is_hooked:  # then it is sampled in training mode
        model.get_base_model().model.norm.register_forward_hook(lambda _, __, output: 2 * output)
    expected, before = (
        plainly_sampled(model, prompts, keys),
        {name: it.clone() for name, it in model.state_dict().items()},
    )
    scorer, sampler = probe(model.train(), CPU, layout), PolicySampler(ALONE)
    with noisy_embeddings(model, 50.0), checkpointing_activations(model, None):
        assert ids_of(sampler.sample(scorer, prompts, keys, settings(layout=layout), None)) == expected
    assert sampler.findings["way"] == ("shared keys" if layout == "auto" else "generate")
    assert all(it.training for it in model.modules())
    assert all(torch.equal(it, before[name]) for name, it in model.state_dict().items())


@pytest.mark.parametrize(
    ("place", "hook", "way"),
    [
        ("model.layers.0.mlp", lambda module, _, output: 3 * output if module.training else output, "shared keys"),
        ("lm_head", lambda _, __, output: output.masked_fill(torch.arange(400) % 2 == 0, -torch.inf), "shared keys"),
        ("model.layers.0.mlp", lambda _, __, output: output.cumsum(dim=1), "no cache"),
    ],
    ids=["in training mode only", "on the logits", "across tokens"],
)
def test_a_hooked_model_is_sampled_as_it_is_trained(place, hook, way):
    model = tiny_model().train()
    model.get_submodule(place).register_forward_hook(hook)
    assert_as_the_plain_model(model, way, group=1)


def test_a_hook_that_begins_to_act_gets_the_plain_computation():
    model, (prompts, keys), acts = tiny_model(), batch(1), False
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(dim=1) if acts else None)
    sample, acts = probed_sampler(model), True
    assert ids_of(sample(prompts, keys)) == plainly_sampled(model, prompts, keys)


def test_the_probe_rejects_a_faulty_fast_path_and_runs_again_for_another_scorer(monkeypatch):
    model, sampler = tiny_model(), PolicySampler(ALONE)
    assert sampled(model, *batch(1), sampler=sampler)
    assert sampler.findings == {"way": "shared keys", "not_taken": {}}
    begin = shared_keys.SharedKeys.begin_pass
    monkeypatch.setattr(shared_keys.SharedKeys, "begin_pass", lambda *given: begin(*given) - 1)
    assert ids_of(sampled(model, *batch(1), sampler=sampler)) == plainly_sampled(model, *batch(1))
    assert "its logits would be off by" in sampler.findings["not_taken"]["shared keys"]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["alone", "under autocast"])
def test_the_probe_tells_a_bf16_models_own_rounding_from_a_fault(dtype, monkeypatch):
    model, sampler = tiny_model(num_hidden_layers=10, initializer_range=0.4).bfloat16(), PolicySampler(ALONE)
    scorer = Scorer(model, VocabularyHead(model.lm_head, LogitTransform(), 400), Planner("tree"), CPU)
    scorer = replace(scorer, precision=Precision(CPU.device, dtype), fused=find_fused_layers(model))
    sampler.sample(scorer, *batch(1), settings(max_completion_length=1), None)
    assert sampler.findings["way"] == "shared keys"
    begin = shared_keys.SharedKeys.begin_pass
    monkeypatch.setattr(shared_keys.SharedKeys, "begin_pass", lambda *given: begin(*given) - 1)
    assert ways.probe_sampling(scorer, "auto").way == "generate"


def test_under_autocast_each_weight_is_cast_once():
    model, (prompts, keys) = tiny_model(), batch()
    sample, weight = (
        probed_sampler(model, Precision(CPU.device, torch.bfloat16)),
        model.model.layers[0].mlp.up_proj.weight,
    )
    with Launches() as launches:
        completions = sample(prompts, keys)
    casts = [it for it in launches.by_token[0] if it[0] is torch.ops.aten._to_copy.default and it[1][0] == weight.shape]
    assert len(casts) == 4  # of the gates and the values, in two layers
    assert_scored_as_by_the_plain_model(model, prompts, completions, tolerance=0.1)


def test_casts_are_not_kept_where_they_do_not_fit_nor_past_a_call(monkeypatch):
    model, (prompts, keys) = tiny_model(hidden_size=128, intermediate_size=512, num_hidden_layers=4), batch(1)
    precision, casts = Precision(CPU.device, torch.bfloat16), 2 * sum(map(torch.numel, model.parameters()))
    sample = probed_sampler(model.requires_grad_(False), precision)
    model.lm_head.weight.data.neg_()  # which leaves no trace on the weight, like a fused optimizer
    expected, found, scorer = sample(prompts, keys), [], probe(model, precision, "auto")
    assert_scored_as_by_the_plain_model(model, prompts, expected, tolerance=0.3)

    monkeypatch.setattr(sampler_module, "least_free_bytes", lambda *_: casts)
    arguments = scorer, prompts[:1], keys[:1], settings(max_completion_length=2), None
    assert peak_bytes(lambda: found.extend(PolicySampler(ALONE).sample(*arguments))) < casts / 2
    assert ids_of(found) == [ids_of(expected)[0][:2]]


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="needs oneDNN")
@pytest.mark.parametrize("count", [5, 16])
def test_a_product_with_swapped_operands_is_the_plain_one(count, monkeypatch):
    monkeypatch.setattr(products, "_has_onednn_on_amd", lambda: True)
    monkeypatch.setattr(products, "prefers_onednn", lambda: False)
    rows, weight, bias = torch.randn(count, 256), torch.randn(300, 256), torch.randn(300)
    with products.decoding():
        assert torch.allclose(products.linear(rows, weight, bias), rows @ weight.T + bias, atol=1e-4)


@pytest.mark.parametrize(
    ("groups", "size", "ranks", "shares"),
    [(4, 8, 2, [16, 16]), (3, 8, 2, [12, 12]), (9, 8, 2, [32, 40]), (1, 8, 4, [2] * 4), (1, 2, 3, [1, 1, 0])],
)
def test_groups_are_split_only_to_keep_the_ranks_even(groups, size, ranks, shares):
    prompts = [np.array([5, it % groups], dtype=np.int32) for it in range(groups * size)]
    found = [share_of(prompts, rank, ranks) for rank in range(ranks)]
    assert list(map(len, found)) == shares
    assert sorted(row for it in found for row in it) == list(range(len(prompts)))
    assert sum(len({row % groups for row in it}) for it in found) < groups + ranks
