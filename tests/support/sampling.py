"""Sampling from a tiny model, and the plain computation of what the sampler reports."""

import numpy as np
import torch

from truestep.config.sampling import SamplingArguments
from truestep.distributed.base import ALONE
from truestep.models.precision import Precision
from truestep.rollout.sampler import PolicySampler
from truestep.scoring.probe import probe

CPU = Precision(torch.device("cpu"))
STOPS = list(range(300, 345))  # so many that a tiny model's completions end at all lengths


def batch(group=3):
    """Prompts that all open alike, of which one is another's prefix; and a key for each completion."""
    tokens = np.random.RandomState(0).randint(2, 300, size=40).astype(np.int32)
    distinct = [tokens[:9], tokens[:4], np.append(tokens[:3], tokens[20:]), np.append(tokens[:7], tokens[12:14])]
    keys = [(7, 0, place, number) for place in range(len(distinct)) for number in range(group)]
    return [it for it in distinct for _ in range(group)], keys


def settings(**changes):
    return SamplingArguments(**{"max_completion_length": 10, "generation_kwargs": {"eos_token_id": STOPS}} | changes)


def sampled(model, prompts, keys, *, precision=CPU, sampler=None, tokenizer=None, **changes):
    args = settings(**changes)
    scorer = probe(model, precision, args.layout)
    return (sampler or PolicySampler(ALONE)).sample(scorer, prompts, keys, args, tokenizer)


def ids_of(completions):
    return [it.ids.tolist() for it in completions]


@torch.no_grad()
def assert_scored_as_by_the_plain_model(model, prompts, completions, temperature=1.0, tolerance=1e-4):
    for prompt, completion in zip(prompts, completions, strict=True):
        ids = torch.tensor(np.append(prompt, completion.ids), device=model.device)[None].long()
        logits = model(input_ids=ids[:, :-1], use_cache=False).logits[0, len(prompt) - 1 :].double().cpu()
        expected = torch.distributions.Categorical(logits=logits / temperature)
        assert np.abs(completion.log_probs - expected.log_prob(ids[0, len(prompt) :].cpu()).numpy()).max() < tolerance
        assert np.abs(completion.entropies - expected.entropy().numpy()).max() < tolerance
