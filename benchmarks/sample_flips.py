"""How often rounding flips a draw: a whole batch against the shares that several ranks would sample of it.

    python benchmarks/sample_flips.py DATA

After a flip the two completions have other tokens to go on from, so each is compared up to its first flip. The gap
between the log-probs of the tokens that both drew shows how far rounding moves a draw, also where none flips.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from truestep.config.sampling import SamplingArguments
from truestep.data.examples import shared_length
from truestep.distributed.base import ALONE
from truestep.models.precision import Precision
from truestep.rollout.sampler import PolicySampler
from truestep.rollout.sampling.waves import share_of
from truestep.scoring.probe import probe

DTYPES = {"fp32": None, "bf16": torch.bfloat16}


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="the folder with gsm8k_test.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--prompts", type=int, default=4, help="in a batch")
    parser.add_argument("--group", type=int, default=8, help="completions of each prompt")
    parser.add_argument("--ranks", type=int, nargs="*", default=[2, 8], help="the layouts to compare with one rank's")
    parser.add_argument("--padded", action="store_true", help="also compare with sampling by `generate`")
    for name, batches, tokens in (("fp32", 8, 64), ("bf16", 2, 64)):
        parser.add_argument(f"--{name}-batches", type=int, default=batches)
        parser.add_argument(f"--{name}-tokens", type=int, default=tokens, help="at most, in a completion")
    return parser.parse_args()


def compared(expected, found):
    """Count the flips and the draws up to them, and average the gap in the log-probs before them."""
    pairs = [(one, other, shared_length(one.ids, other.ids)) for one, other in zip(expected, found, strict=True)]
    flips = sum(same < len(one.ids) for one, _, same in pairs)
    gaps = np.concatenate([np.abs(one.log_probs[:same] - other.log_probs[:same]) for one, other, same in pairs])
    return flips, len(gaps) + flips, gaps.mean()


def sampled(scorer, batches, tokenizer, args, ranks, sampler):
    """Sample each rank's share in turn, as that rank would."""
    found = {}
    for step, prompts in enumerate(batches):
        for rows in (share_of(prompts, rank, ranks) for rank in range(ranks)):
            keys = [(0, step, row) for row in rows]
            completions = sampler.sample(scorer, [prompts[row] for row in rows], keys, args, tokenizer)
            found.update(zip(keys, completions, strict=True))
    return [found[key] for key in sorted(found)]


def main():
    options = arguments()
    tokenizer, device = AutoTokenizer.from_pretrained(options.model), torch.device(options.device)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    lines = (options.data / "gsm8k_test.jsonl").read_text(encoding="utf-8").splitlines()

    def batch(step):
        own = lines[step * options.prompts : (step + 1) * options.prompts]
        chats = [[{"role": "user", "content": json.loads(line)["question"]}] for line in own]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
        return [np.array(it, dtype=np.int32) for it in prompts for _ in range(options.group)]

    print("| Precision | Against | Draws | Flips | Flips a draw | Completions changed | Mean gap in log-prob |")
    print("|---|---|---|---|---|---|---|")
    layouts = [(f"{it} ranks", it, "auto") for it in options.ranks] + [("`generate`", 1, "padded")] * options.padded
    for name, dtype in DTYPES.items():
        count, tokens = getattr(options, f"{name}_batches"), getattr(options, f"{name}_tokens")
        if not count:
            continue
        given = probe(model, Precision(device, dtype), "auto"), list(map(batch, range(count))), tokenizer
        sampler = PolicySampler(ALONE)
        expected = sampled(*given, SamplingArguments(max_completion_length=tokens), 1, sampler)
        for label, ranks, layout in layouts:
            found = sampled(*given, SamplingArguments(max_completion_length=tokens, layout=layout), ranks, sampler)
            flips, draws, gap = compared(expected, found)
            rate = f"{flips / draws:.1e}" if flips else f"under {3 / draws:.1e}, at 95% confidence"
            changed = f"{flips / len(found):.0%} of {len(found)}, of up to {tokens} tokens"
            print(f"| {name} | {label} | {draws:,} | {flips} | {rate} | {changed} | {gap:.1e} |", flush=True)


if __name__ == "__main__":
    main()
