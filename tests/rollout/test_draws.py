"""The keyed draws, and the distribution that the options of sampling leave."""

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import GenerationConfig, PreTrainedTokenizerFast

from support.models import tiny_model
from support.sampling import CPU, batch, ids_of, sampled, settings
from support.text import tokenizer
from truestep.errors import InputError
from truestep.rollout.sampling import drafts, draws
from truestep.rollout.sampling.rules import Rules

FIRST = torch.zeros(1, dtype=torch.long)


def seeds(count):
    return torch.from_numpy(draws.seeds_of([(3, 1, it // 8, it % 8) for it in range(count)]))


def assert_distributed_as(tokens, probabilities):
    """By Pearson's statistic, within five deviations of its mean. Rare tokens are pooled."""
    counts, expected = np.bincount(tokens, minlength=len(probabilities)), np.asarray(probabilities) * len(tokens)
    assert not counts[expected == 0].any()
    is_rare = expected < 5
    counts, expected = (np.append(it[~is_rare], it[is_rare].sum()) for it in (counts, expected))
    assert ((counts - expected) ** 2 / expected.clip(min=1)).sum() < len(counts) + 5 * (2 * len(counts)) ** 0.5


def test_the_bits_are_those_of_splitmix64():
    found = draws.random_bits(torch.tensor([1234567]), torch.arange(1, 4))[0].tolist()
    assert [it % 2**64 for it in found] == [6457827717110365317, 3203168211198807973, 9817491932198370423]


def test_a_key_keeps_its_draws_from_release_to_release():
    drawn = [draws.draw(torch.ones(1, 1000), seeds(1), FIRST + place).item() for place in range(5)]
    assert drawn == [883, 44, 586, 647, 526]  # or a resumed run would sample other completions


def test_draws_follow_the_weights_across_keys_and_across_places():
    weights = torch.randn(700, generator=torch.Generator().manual_seed(0)).mul(1.5).exp()  # not whole blocks
    weights[256:512:2] = 0
    assert_distributed_as(draws.draw(weights.expand(8000, -1), seeds(8000), FIRST).numpy(), weights / weights.sum())
    few = torch.zeros(1000, 600)
    few[:, [0, 1, 300, 599]] = 1
    first, second = (draws.draw(few, seeds(1000), FIRST + it).unique(return_inverse=True)[1] for it in (0, 1))
    assert_distributed_as((4 * first + second).numpy(), np.full(16, 1 / 16))


def test_a_small_change_of_the_logits_seldom_flips_a_draw():
    generator = torch.Generator().manual_seed(0)
    logits, noise = torch.randn(2, 500, 4096, generator=generator)
    weights = [logits.softmax(1), (logits + 0.01 * noise).softmax(1)]
    flips = (draws.draw(weights[0], seeds(500), FIRST) != draws.draw(weights[1], seeds(500), FIRST)).sum()
    uniform = torch.rand(500, 1, generator=generator)
    by_inverse_cdf = torch.ne(*(torch.searchsorted(it.cumsum(1), uniform) for it in weights)).sum()
    assert flips < 10 < by_inverse_cdf / 5


@torch.no_grad()
def scores_of_generate(model, prompt, options, count):
    """A sequence that `generate` samples, and at each token its raw logits and what it then drew from."""
    torch.manual_seed(0)
    config = {"do_sample": True, "top_k": 0, "eos_token_id": 399, "pad_token_id": 0, "max_new_tokens": count}
    config = GenerationConfig(**config | options, return_dict_in_generate=True, output_scores=True, output_logits=True)
    ids = torch.tensor(prompt)[None].long()
    output = model.generate(ids, attention_mask=torch.ones_like(ids), generation_config=config)
    return output.sequences[0, len(prompt) :], output.logits, [it.softmax(1) for it in output.scores]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.4},
        {"top_k": 7},
        {"top_p": 0.2},
        {"top_p": 0.9},  # more tokens than a first look has
        {"min_p": 0.3},
        {"temperature": 1.7, "top_k": 60, "top_p": 0.6, "min_p": 0.35, "repetition_penalty": 1.8},
        {"repetition_penalty": 0.3, "top_k": 5},
        {"typical_p": 0.5, "top_p": 0.9},
        {"epsilon_cutoff": 0.004},
        {"epsilon_cutoff": 0.9},  # which would leave no token
        {"eta_cutoff": 0.3},
        {"eta_cutoff": 0.002, "temperature": 0.1},  # where it is less than what the entropy gives
        {"top_k": 90, "typical_p": 0.3, "epsilon_cutoff": 0.04, "eta_cutoff": 0.9},
        {"typical_p": 0.3, "epsilon_cutoff": 0.9},  # the likeliest token is gone by then
        {"min_new_tokens": 3, "eos_token_id": [5, 6], "suppress_tokens": [8, 9], "begin_suppress_tokens": [10]},
        {"no_repeat_ngram_size": 2, "sequence_bias": [[[12], 7.0], [[12, 4], 2.0]], "repetition_penalty": 1.2},
        {"bad_words_ids": [[3], [12, 13]], "sequence_bias": [[[12], 7.0]]},
    ],
    ids=" ".join,
)
def test_each_option_leaves_the_distribution_that_generate_draws_from(options, monkeypatch):
    prompt = np.array([11, 12, 13, 40, 12], dtype=np.int32)
    tokens, logits, expected = scores_of_generate(tiny_model(), prompt, options, 6)
    found, forced = [], iter(tokens.split(1))
    monkeypatch.setattr(drafts, "draw", lambda weights, *_: found.append(weights / weights.sum()) or next(forced))
    written = drafts.Drafts(Rules(max_new_tokens=6, **options), [prompt], np.arange(1), CPU.device)
    for it in logits:
        written.extend(it)
    assert torch.equal(torch.cat(found) > 0, torch.cat(expected) > 0)
    assert torch.allclose(torch.cat(found), torch.cat(expected), rtol=1e-4)


@pytest.mark.parametrize(
    "options", [{"temperature": 0.5}, {"temperature": 0.7, "top_k": 40, "top_p": 0.8}], ids=" ".join
)
def test_sampled_tokens_follow_the_models_distribution(options):
    model, prompt = tiny_model(), np.array([11, 12, 13], dtype=np.int32)
    completions = sampled(model, [prompt] * 3000, [(it,) for it in range(3000)], max_completion_length=1, **options)
    assert_distributed_as(np.ravel(ids_of(completions)), scores_of_generate(model, prompt, options, 1)[2][0][0])


def test_without_do_sample_completions_are_those_of_greedy_generate():
    model, (prompts, keys) = tiny_model(), batch(1)
    options = {"do_sample": False, "repetition_penalty": 1.3, "max_new_tokens": 5}
    expected = [scores_of_generate(model, it, options | {"top_k": None}, 5)[0].tolist() for it in prompts]
    assert ids_of(sampled(model, prompts, keys, generation_kwargs=options)) == expected


@pytest.mark.parametrize("every", [1, 8])
def test_a_completion_ends_with_the_token_that_completes_a_stop_string(every, monkeypatch):
    model, (prompts, keys), words = tiny_model(vocab_size=len(tokenizer())), batch(2), tokenizer()
    prompts = [it % len(words) for it in prompts]
    whole = sampled(model, prompts, keys, max_completion_length=20, generation_kwargs={"min_new_tokens": 20})
    texts = [words.decode(it.ids[start : start + 3])[1:] for it, start in zip(whole, [6, 11], strict=False)]
    monkeypatch.setattr(drafts, "is_a_gpu", lambda _: every > 1)
    options = {"min_new_tokens": 20, "stop_strings": texts}
    found = sampled(model, prompts, keys, tokenizer=words, max_completion_length=20, generation_kwargs=options)
    for ids, completion in zip(ids_of(whole), found, strict=True):
        ends = [it for it in range(1, 21) if any(text in words.decode(ids[:it]) for text in texts)]
        assert (completion.ids.tolist(), completion.is_truncated) == (ids[: min(ends, default=20)], not ends)
    assert [it.is_truncated for it in found[:2]] == [False, False]


@pytest.mark.parametrize("every", [1, 3, 8])
@pytest.mark.parametrize("text", ["a🙂🙂\nbbbbbbbb", "aaaa\n🙂🙂🙂b", "🙂🙂a\n🙂🙂b"])
def test_a_stop_string_is_found_beside_characters_that_take_several_tokens(text, every):
    """Llama 2 writes a newline as a byte too, and decodes no part of a run of bytes that opens or ends midway."""
    pieces = [*(f"<0x{it:02X}>" for it in range(256)), "a", "b"]
    backend = Tokenizer(models.BPE({it: at for at, it in enumerate(pieces)}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    ids, words = backend.encode(text).ids, PreTrainedTokenizerFast(tokenizer_object=backend)
    rules = Rules(max_new_tokens=len(ids), stop_strings=["\n"], tokenizer=words)
    written = drafts.Drafts(rules, [np.zeros(1, dtype=np.int32)], np.arange(1), CPU.device)
    for count, token in enumerate(ids, 1):
        written.extend(torch.eye(len(pieces))[[token]].log())
        if count % every == 0 or count == len(ids):
            written.unfinished()
    [completion] = written.completions()
    assert (completion.ids.tolist(), completion.is_truncated) == (ids[: ids.index(ord("\n")) + 1], False)


def test_the_models_config_fills_in_only_what_it_does_in_trl(said):
    model, (prompts, keys) = tiny_model(), batch()
    plain = sampled(model, prompts, keys)
    expected = sampled(model, prompts, keys, generation_kwargs={"suppress_tokens": [*range(200)], "eos_token_id": 250})
    model.generation_config.update(do_sample=True, temperature=0.1, top_k=2, top_p=0.5, repetition_penalty=2.0)
    assert ids_of(sampled(model, prompts, keys)) == ids_of(plain)
    model.generation_config.update(suppress_tokens=[*range(200)], eos_token_id=[250], num_beams=3)
    for layout in ("auto", "padded"):
        assert ids_of(sampled(model, prompts, keys, generation_kwargs=None, layout=layout)) == ids_of(expected)
    assert "takes suppress_tokens from" in said()
    assert "does not apply num_beams of" in said()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 4}, "num_beams=4 is not supported"),
        ({"stop_string": "x"}, "Did you mean 'stop_strings'"),
        ({"top_p": 1.5}, "top_p must be a number above 0 and at most 1"),
        ({"suppress_tokens": ["a"]}, "suppress_tokens must be a list of token ids"),
    ],
)
def test_unsupported_options_are_refused_with_the_settings(options, message):
    with pytest.raises(InputError, match=message):
        settings(generation_kwargs=options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eos_token_id": 400}, "eos_token_id has the token id 400"),
        ({"suppress_tokens": [*range(400)]}, "rule out the whole vocabulary for token 1"),
        ({"stop_strings": "x"}, "needs a tokenizer"),
    ],
)
def test_options_that_do_not_suit_the_model_are_named(options, message):
    with pytest.raises(InputError, match=message):
        sampled(tiny_model(), *batch(1), generation_kwargs=options)
