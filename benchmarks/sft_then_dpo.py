"""SFT and then DPO of SmolLM2-135M-Instruct with the `truestep` command, judged on every tenth row."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from workloads import MODEL

FLAGS = ["--num_train_epochs", "1", "--per_device_train_batch_size", "16", "--eval_on_start", "--save_strategy", "no"]
STAGES = {
    "sft": ("rasbt_instruction-data.json", 1e-4, ["loss", "mean_token_accuracy"]),
    "dpo": (
        "rasbt_instruction-data-with-preference.json",
        5e-6,
        ["loss", "rewards/accuracies", "rewards/margins", "logps/chosen", "logps/rejected"],
    ),
}


def split(source, held_out_prompts, folder):
    """By prompt, so that neither stage trains on what the other is judged on."""
    rows, paths = json.loads(source.read_bytes()), (folder / f"train-{source.name}", folder / f"test-{source.name}")
    for is_held_out, path in enumerate(paths):
        path.write_text(json.dumps([row for row in rows if (prompt_of(row) in held_out_prompts) == is_held_out]))
    return paths


def prompt_of(row):
    return row["instruction"], row["input"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the two rasbt files")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/sft-then-dpo"))
    options, further_flags = parser.parse_known_args()
    options.output_dir.mkdir(parents=True, exist_ok=True)
    held_out = set(map(prompt_of, json.loads((options.data / STAGES["sft"][0]).read_bytes())[::10]))

    model = MODEL
    for method, (file, learning_rate, metrics) in STAGES.items():
        train, test = split(options.data / file, held_out, options.output_dir)
        folder, started = options.output_dir / method, time.perf_counter()
        flags = ["--model", model, "--data", train, "--eval_data", test, "--output_dir", folder, *FLAGS]
        flags += ["--learning_rate", str(learning_rate), "--overwrite_output_dir", *further_flags]
        subprocess.run([sys.executable, "-m", "truestep", method, *flags], check=True)
        log = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        before, after = (row for row in log if "eval_loss" in row)
        print(f"{method}: {after['step']} steps, {time.perf_counter() - started:.0f} s in all")
        for name in metrics:
            print(f"  held-out {name}: {before[f'eval_{name}']:.3f} before, {after[f'eval_{name}']:.3f} after")
        model = folder


if __name__ == "__main__":
    main()
