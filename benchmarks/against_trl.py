"""Time SmolLM2-135M-Instruct in truestep and in TRL, on the same rows in the same order.

Each trainer runs in a fresh process with cold caches, timed from building the trainer to the end of training, so that
loading, tokenising and the reference pass all count.
"""

import argparse
import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workloads import MAX_LENGTH, MODEL, WORKLOADS

LOSS_TOLERANCE = 1e-3


def peak_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def train_here(library_name, workload, data):
    import datasets
    import transformers

    library = importlib.import_module(library_name)
    config_class, trainer_class = (getattr(library, workload.method + kind) for kind in ("Config", "Trainer"))
    transformers.LlamaForCausalLM  # noqa: B018  (a lazy import, which belongs outside the timing)
    rows = datasets.Dataset.from_list(workload.read(data, transformers.AutoTokenizer.from_pretrained(MODEL)))
    micro_batch = workload.trl_micro_batch if library_name == "trl" else workload.step_size
    with tempfile.TemporaryDirectory() as folder:
        args = config_class(
            output_dir=folder,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=workload.step_size // micro_batch,
            num_train_epochs=1,
            max_length=MAX_LENGTH,
            train_sampling_strategy="sequential",
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            pad_to_multiple_of=None,  # TRL's default pads to 128, which only slows a CPU
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        os.environ["XDG_CACHE_HOME"] = folder
        started = time.perf_counter()
        trainer = trainer_class(model=MODEL, args=args, train_dataset=rows)
        trainer.train()
        seconds = time.perf_counter() - started
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    return {"seconds": seconds, "peak_gb": peak_gb(), "losses": losses}


def train_in_new_process(library_name, name, data):
    command = [sys.executable, __file__, str(data), "--only", library_name, "--workloads", name]
    done = subprocess.run(command, env={**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{library_name} failed:\n{done.stderr}")
    result = json.loads(done.stdout.splitlines()[-1])
    losses = " ".join(f"{loss:.5f}" for loss in result["losses"])
    print(f"{library_name:9} {result['seconds']:6.1f} s  {result['peak_gb']:4.1f} GB  losses {losses}", flush=True)
    return result


def ratio_of_one_pair_of_runs(name, data):
    ours, theirs = (train_in_new_process(library_name, name, data) for library_name in ("truestep", "trl"))
    gap = max(abs(a - b) for a, b in zip(ours["losses"], theirs["losses"], strict=True))
    if gap > LOSS_TOLERANCE:
        sys.exit(f"The losses differ by {gap:.1e}, so the two runs did not do the same work.")
    return theirs["seconds"] / ours["seconds"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the files that workloads.py names")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["truestep", "trl"], help="run one trainer here and print its result")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(train_here(options.only, WORKLOADS[options.workloads[0]], options.data)))
        return

    from huggingface_hub import snapshot_download

    snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns="*/*")
    medians = []
    for name in options.workloads:
        ratios = [ratio_of_one_pair_of_runs(name, options.data) for _ in range(options.repeats)]
        medians.append(statistics.median(ratios))
        print(f"{name}: ratios {' '.join(f'{ratio:.2f}' for ratio in ratios)}; median {medians[-1]:.2f}\n", flush=True)
    print(f"geometric mean {statistics.geometric_mean(medians):.2f}")


if __name__ == "__main__":
    main()
