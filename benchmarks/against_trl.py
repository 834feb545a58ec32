"""Time truestep beside TRL, or beside transformers' Trainer, on the same rows in the same order.

Each run has a fresh process and cold caches, and is timed from building the trainer to the end of training, so that
loading, tokenising and the reference pass all count.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean, median

from workloads import ENCODER, HEADLINE, MODEL, WORKLOADS

HERE = Path(__file__).parent
LOSS_TOLERANCE = {"cpu": 1e-3, "cuda": 2e-2}  # a GPU computes in bf16


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add, as_json = parser.add_argument, {"type": json.loads, "default": {}, "metavar": "JSON"}
    add("data", type=Path, help="the folder with the files that workloads.py names")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(HEADLINE))
    add("--repeats", type=int, default=3)
    add("--alone", action="store_true", help="run only truestep")
    add("--settings", **as_json, help="for truestep")
    add("--peer_settings", **as_json)
    add("--peer_defaults", action="store_true", help="leave TRL its own micro-batch, checkpointing and padding")
    add("--times_the_rows", type=int, default=1)
    add("--tune_allocator", action="store_true", help="for both, as the truestep command does")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--config", type=Path, help="of a model with random weights; on cuda, llama-1b.json unless given")
    return parser.parse_args()


def model_for(options, folder):
    if config := options.config or (options.device == "cuda" and HERE / "llama-1b.json"):
        from random_model import save_random_model

        save_random_model(config, [options.data / it.file for it in HEADLINE.values()], folder)
        return folder
    from huggingface_hub import snapshot_download

    for name in (MODEL, ENCODER):
        snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns="*/*")
    return MODEL


def run(library, name, model, options):
    is_ours = library == "truestep"
    request = {
        "library_name": library,
        "name": name,
        "data": str(options.data),
        "model": model,
        "device": options.device,
        "settings": options.settings if is_ours else options.peer_settings,
        "times_the_rows": options.times_the_rows,
        "with_defaults": options.peer_defaults and not is_ours,
        "tunes_allocator": options.tune_allocator,
    }
    command = [sys.executable, HERE / "one_run.py", json.dumps(request)]
    done = subprocess.run(command, env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{library} failed with status {done.returncode}:\n{done.stderr}")
    result = json.loads(done.stdout.splitlines()[-1])
    print(
        f"  {library:12} {result['seconds']:6.1f} s, {median(result['step_seconds']):.2f} s a step, "
        f"{result['peak_gb']:.2f} GB, losses {' '.join(f'{loss:.5f}' for loss in result['losses'][:3])}",
        flush=True,
    )
    return result


def measure(name, model, options):
    """Prints a workload's figures, and gives its ratio."""
    print(name, flush=True)
    ours, theirs = [], []
    for _ in range(options.repeats):
        ours.append(run("truestep", name, model, options))
        if not options.alone:
            theirs.append(run(WORKLOADS[name].peer, name, model, options))
            gap = max(abs(a - b) for a, b in zip(ours[-1]["losses"], theirs[-1]["losses"], strict=True))
            if not gap <= LOSS_TOLERANCE[options.device]:
                sys.exit(f"The losses differ by {gap:.1e}, so the two runs did not do the same work.")
    if "flop" in (work := ours[0]):
        share = median(it["flop"] / it["seconds"] / it["matmul_rate"] for it in ours)
        rate = median(it["matmul_rate"] for it in ours) / 1e9
        print(f"  {work['tokens']:,} tokens, {work['nodes']:,} in trees; {share:.0%} of {rate:.0f} GFLOP/s")
    if options.alone:
        return None
    ratios = [b["seconds"] / a["seconds"] for a, b in zip(ours, theirs, strict=True)]
    memory = median(it["peak_gb"] for it in ours) / median(it["peak_gb"] for it in theirs)
    print(f"  ratio {median(ratios):.2f} ({', '.join(f'{it:.2f}' for it in ratios)}), with {memory:.0%} of the memory")
    return median(ratios)


def main():
    options = parse_options()
    with tempfile.TemporaryDirectory() as folder:
        model = model_for(options, folder)
        ratios = [measure(name, model, options) for name in options.workloads]
    if len(ratios) > 1 and not options.alone:
        print(f"geometric mean {geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
