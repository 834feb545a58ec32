"""Time truestep beside TRL, or beside transformers' Trainer, on the same rows in the same order.

Each run has a fresh process and cold caches, and is timed from building the trainer to the end of training, so that
loading, tokenising and the reference pass all count. GRPO takes one step, so that step's own time is given too.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, geometric_mean, median

from workloads import FURTHER_METHODS, HEADLINE, MODEL, WORKLOADS

from losses import LOSS_TOLERANCE, loss_gap

HERE = Path(__file__).parent


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add, as_json = parser.add_argument, {"type": json.loads, "default": {}, "metavar": "JSON"}
    add("data", type=Path, help="the folder with the files that workloads.py names")
    add("--workloads", nargs="+", choices=WORKLOADS, default=[*HEADLINE, *FURTHER_METHODS])
    add("--repeats", type=int, default=3)
    precision = parser.add_mutually_exclusive_group()
    for name, text in [("bf16", "the default on a device that is fast at it"), ("fp32", "the default elsewhere")]:
        precision.add_argument(
            f"--{name}", dest="precision", action="store_const", const=name, help=f"for both; {text}"
        )
    add("--no_onednn", action="store_true", help="leave truestep's fp32 products to the library that torch picks")
    add("--json", type=Path, metavar="FILE", help="add a line to it for each run, as it ends")
    add("--alone", action="store_true", help="run only truestep")
    add("--settings", **as_json, help="for truestep")
    add("--peer_settings", **as_json)
    add("--peer_defaults", action="store_true", help="leave TRL its own micro-batch, checkpointing and padding")
    add("--times_the_rows", type=int, default=1)
    add("--tune_allocator", action="store_true", help="for both, as the truestep command does")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--config", type=Path, help="of a model with random weights; on cuda, llama-1b.json unless given")
    options = parser.parse_args()
    options.precision = options.precision or default_precision(options.device)
    return options


def default_precision(device):
    """What truestep would choose."""
    if device == "cuda":
        return "bf16"
    import torch

    from truestep.models.precision import has_fast_bf16

    return "bf16" if has_fast_bf16(torch.device(device)) else "fp32"


def model_for(options, folder):
    if config := options.config or (options.device == "cuda" and HERE / "llama-1b.json"):
        from random_model import learnt_tokenizer, read_config, save_random_model

        config, files = read_config(config), [options.data / it.file for it in HEADLINE.values()]
        save_random_model(config, learnt_tokenizer(files, config.vocab_size), folder, "cpu")
        return folder
    from huggingface_hub import snapshot_download

    for name in {name for it in options.workloads for name in WORKLOADS[it].models}:
        snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns="*/*")
    return MODEL


def run(library, name, model, options, counts_work=False):
    is_ours = library == "truestep"
    request = {
        "library_name": library,
        "name": name,
        "data": str(options.data),
        "model": model,
        "device": options.device,
        "precision": options.precision,
        "settings": options.settings if is_ours else options.peer_settings,
        "times_the_rows": options.times_the_rows,
        "with_defaults": options.peer_defaults and not is_ours,
        "counts_work": counts_work,
        "tunes_allocator": options.tune_allocator,
        "without_onednn": options.no_onednn and is_ours,
    }
    command = [sys.executable, HERE / "one_run.py", json.dumps(request)]
    done = subprocess.run(command, env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{library} failed with status {done.returncode}:\n{done.stderr}")
    result = json.loads(done.stdout.splitlines()[-1])
    if options.json:
        with options.json.open("a", encoding="utf-8") as file:
            print(json.dumps(request | result), file=file)
    print(
        f"  {library:12} {result['seconds']:6.1f} s, {median(result['step_seconds']):.2f} s a step, "
        f"{result['peak_gb']:.2f} GB, losses {' '.join(f'{loss:.5f}' for loss in result['losses'][:3])}",
        flush=True,
    )
    if "sampling_seconds" in result:
        sampling, rest = parts_of_a_step(result)
        print(
            f"{'':15}sampling {sampling:.1f} s, the rest {rest:.1f} s; {median(result['completion_tokens']):,} "
            f"completion tokens a step, after prompts of {fmean(result['prompt_tokens']):.0f}",
            flush=True,
        )
    return result


def parts_of_a_step(result):
    """The mean seconds of sampling, and of the rest."""
    sampling = fmean(result["sampling_seconds"])
    return sampling, fmean(result["step_seconds"]) - sampling


def compare_steps(ours, theirs):
    """For a method that samples. The losses say nothing there: on fresh samples of one length they are 0."""
    if len({tuple(it["completion_tokens"]) for it in ours + theirs}) > 1:
        sys.exit("The numbers of sampled tokens differ, so the two libraries did not do the same work.")
    pairs = [(parts_of_a_step(a), parts_of_a_step(b)) for a, b in zip(ours, theirs, strict=True)]
    whole = [sum(b) / sum(a) for a, b in pairs]
    sampling, rest = (median(b[part] / a[part] for a, b in pairs) for part in range(2))
    print(
        f"  a step without the start-up: ratio {median(whole):.2f} ({', '.join(f'{it:.2f}' for it in whole)}); "
        f"sampling {sampling:.2f}, the rest {rest:.2f}",
        flush=True,
    )


def measure(name, model, options):
    """Prints a workload's figures, and gives its ratio and the largest gap between the two libraries' losses."""
    print(f"{name}, {options.precision}", flush=True)
    ours, theirs = [], []
    for _ in range(options.repeats):
        ours.append(run("truestep", name, model, options, counts_work=not ours))
        if not options.alone:
            theirs.append(run(WORKLOADS[name].peer, name, model, options))
    if "flop" in (work := ours[0]):
        share = work["flop"] / median(it["seconds"] for it in ours) / work["matmul_rate"]
        rate = work["matmul_rate"] / 1e9
        print(f"  {work['tokens']:,} tokens, {work['nodes']:,} in trees; {share:.0%} of {rate:.0f} GFLOP/s")
    if options.alone:
        return None, 0.0
    gap = loss_gap(*([loss for it in runs for loss in it["losses"]] for runs in (ours, theirs)))
    ratios = [b["seconds"] / a["seconds"] for a, b in zip(ours, theirs, strict=True)]
    memory = median(it["peak_gb"] for it in ours) / median(it["peak_gb"] for it in theirs)
    print(f"  ratio {median(ratios):.2f} ({', '.join(f'{it:.2f}' for it in ratios)}), with {memory:.0%} of the memory")
    if "sampling_seconds" in ours[0]:
        compare_steps(ours, theirs)
    else:
        print(f"  the losses differ by at most {gap:.1e}", flush=True)
    return median(ratios), gap


def main():
    options = parse_options()
    with tempfile.TemporaryDirectory() as folder:
        model = model_for(options, folder)
        ratios, gaps = zip(*(measure(name, model, options) for name in options.workloads), strict=True)
    of_headline = [ratio for name, ratio in zip(options.workloads, ratios, strict=True) if name in HEADLINE]
    if len(of_headline) > 1 and not options.alone:
        print(f"geometric mean of SFT and DPO on text {geometric_mean(of_headline):.2f}")
    if max(gaps) > LOSS_TOLERANCE[options.precision]:
        sys.exit(f"The losses differ by {max(gaps):.1e}, so the two libraries did not do the same work.")


if __name__ == "__main__":
    main()
