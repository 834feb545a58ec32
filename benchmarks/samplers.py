"""Time truestep's sampler beside transformers' `generate` and its continuous batching, on GRPO's two workloads.

    python benchmarks/samplers.py DATA

Each then samples the second half of the batch alone, under the same seed, as the second of two ranks would.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from runs import now
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig
from workloads import COMPLETION_TOKENS, GROUP_SIZE, MODEL, WORKLOADS

from truestep.config.sampling import SamplingArguments
from truestep.distributed.base import ALONE
from truestep.models.precision import Precision
from truestep.rollout.sampler import PolicySampler
from truestep.scoring.probe import probe

TOKENS_TO_COMPARE, CACHED_TOKENS = 8, 16384


def by_truestep(sampler, scorer, tokenizer, prompts, tokens):
    """Each sampler takes the prompts by their place in the batch, and writes exactly so many tokens after each."""
    args = SamplingArguments(max_completion_length=tokens, generation_kwargs={"min_new_tokens": tokens})
    arrays, keys = [np.array(it) for it in prompts.values()], [(0, place) for place in prompts]
    return [it.ids.tolist() for it in sampler.sample(scorer, arrays, keys, args, tokenizer)]


def without_a_stop(tokenizer, tokens):
    ids = {"eos_token_id": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    return GenerationConfig(do_sample=True, top_k=0, max_new_tokens=tokens, **ids)


def by_generate(model, tokenizer, prompts, tokens):
    inputs = tokenizer.pad({"input_ids": list(prompts.values())}, padding_side="left", return_tensors="pt")
    torch.manual_seed(0)
    written = model.generate(**inputs.to(model.device), generation_config=without_a_stop(tokenizer, tokens))
    return written[:, -tokens:].tolist()


def by_continuous_batching(model, tokenizer, settings, prompts, tokens):
    config = ContinuousBatchingConfig(seed=0, num_blocks=CACHED_TOKENS // settings["page_size"], **settings)
    outputs = model.generate_batch(list(prompts.values()), without_a_stop(tokenizer, tokens), config)
    return [it.generated_tokens for it in outputs.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="the folder with gsm8k_test.jsonl")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--page_size", type=int, default=16, help="of continuous batching, which shares whole pages")
    parser.add_argument("--max_batch_tokens", type=int, default=256, help="of continuous batching")
    parser.add_argument("--samplers", nargs="+", default=["truestep", "generate", "continuous_batching"])
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(options.device)
    scorer = probe(model, Precision(model.device), "auto")
    settings = {"page_size": options.page_size, "max_batch_tokens": options.max_batch_tokens}
    samplers = {
        "truestep": partial(by_truestep, PolicySampler(ALONE), scorer, tokenizer),
        "generate": partial(by_generate, model, tokenizer),
        "continuous_batching": partial(by_continuous_batching, model, tokenizer, settings),
    }
    for workload in "grpo", "grpo-examples":
        chats = [row["prompt"] for row in WORKLOADS[workload].read(options.data, tokenizer) for _ in range(GROUP_SIZE)]
        prompts = dict(enumerate(tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]))
        half = {place: it for place, it in prompts.items() if place >= len(prompts) // 2}
        for name in options.samplers:
            sample = samplers[name]
            alone = sample(half, TOKENS_TO_COMPARE)  # which also warms up
            started = now(options.device)
            whole = sample(prompts, COMPLETION_TOKENS)
            seconds = now(options.device) - started
            if list(map(len, whole)) != [COMPLETION_TOKENS] * len(prompts):
                raise RuntimeError(f"{name} did not write {COMPLETION_TOKENS} tokens after each prompt.")
            same = sum(it == whole[place][:TOKENS_TO_COMPARE] for place, it in zip(half, alone, strict=True))
            print(f"{workload}, {name}: {seconds:.1f} s; {same} of {len(half)} open alike in half a batch", flush=True)


if __name__ == "__main__":
    main()
