"""Time DPO of SmolLM2-135M-Instruct in truestep and in TRL, on the same pairs in the same order.

Each trainer runs in a fresh process, timed from building the trainer to the end of training, so that loading,
tokenising and the reference pass all count.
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

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = 48
STEP_SIZE = 16
LOSS_TOLERANCE = 1e-3


def read_pairs(path):
    def turn(role, *parts):
        return [{"role": role, "content": "\n\n".join(part for part in parts if part)}]

    return [
        {
            "prompt": turn("user", row["instruction"], row["input"]),
            "chosen": turn("assistant", row["chosen"]),
            "rejected": turn("assistant", row["rejected"]),
        }
        for row in json.loads(path.read_text(encoding="utf-8"))[:PAIRS]
    ]


def train_here(library_name, data, micro_batch):
    import datasets
    import transformers

    library = importlib.import_module(library_name)
    config_class, trainer_class = library.DPOConfig, library.DPOTrainer
    transformers.LlamaForCausalLM  # noqa: B018  (a lazy import, which belongs outside the timing)
    pairs = datasets.Dataset.from_list(read_pairs(data))
    with tempfile.TemporaryDirectory() as folder:
        args = config_class(
            output_dir=folder,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=STEP_SIZE // micro_batch,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            pad_to_multiple_of=None,  # TRL's default pads to 128, which only slows a CPU
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        os.environ["XDG_CACHE_HOME"] = folder  # a cold cache of reference scores
        started = time.perf_counter()
        trainer = trainer_class(model=MODEL, args=args, train_dataset=pairs)
        trainer.train()
        seconds = time.perf_counter() - started
    return {
        "seconds": seconds,
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20),
        "losses": [row["loss"] for row in trainer.state.log_history if "loss" in row],
    }


def train_in_new_process(library_name, data, micro_batch):
    command = [sys.executable, __file__, str(data), "--only", library_name, "--trl_micro_batch", str(micro_batch)]
    done = subprocess.run(command, env={**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{library_name} failed:\n{done.stderr}")
    result = json.loads(done.stdout.splitlines()[-1])
    losses = " ".join(f"{loss:.5f}" for loss in result["losses"])
    print(f"{library_name:9} {result['seconds']:6.1f} s  {result['peak_gb']:4.1f} GB  losses {losses}", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="instruction-data-with-preference.json from rasbt/LLMs-from-scratch")
    parser.add_argument("--trl_micro_batch", type=int, default=2, choices=[1, 2, 4, 8, 16])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["truestep", "trl"], help="run one trainer here and print its result")
    options = parser.parse_args()
    if options.only:
        micro_batch = options.trl_micro_batch if options.only == "trl" else STEP_SIZE
        print(json.dumps(train_here(options.only, options.data, micro_batch)))
        return

    from huggingface_hub import snapshot_download

    snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns="*/*")
    ratios = []
    for _ in range(options.repeats):
        ours, theirs = (
            train_in_new_process(name, options.data, options.trl_micro_batch) for name in ("truestep", "trl")
        )
        gap = max(abs(a - b) for a, b in zip(ours["losses"], theirs["losses"], strict=True))
        if gap > LOSS_TOLERANCE:
            sys.exit(f"The losses differ by {gap:.1e}, so the two runs did not do the same work.")
        ratios.append(theirs["seconds"] / ours["seconds"])
    print(f"ratios {' '.join(f'{ratio:.2f}' for ratio in ratios)}; median {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()
