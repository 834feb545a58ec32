"""KTO on Raschka's pairs taken apart, beside DPO on the same pairs, from SmolLM2-135M-Instruct.

Both take the same number of steps on the same answers. Both are judged by DPO's metrics, on every tenth prompt.
"""

import argparse
import json
import random
import time
from pathlib import Path

from sft_then_dpo import STAGES, prompt_of
from workloads import MODEL

from truestep.cli.allocator import tune_allocator

PAIRS_A_STEP = 16
METRICS = ["rewards/accuracies", "rewards/margins", "logps/chosen", "logps/rejected"]


def taken_apart(pairs):
    return [
        {"instruction": it["instruction"], "input": it["input"], "output": it[side], "label": side == "chosen"}
        for it in pairs
        for side in ("chosen", "rejected")
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the two rasbt files")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/kto-beside-dpo"))
    parser.add_argument("--pairs", type=int, default=192, help="how many to train on")
    parser.add_argument("--held_out", type=int, help="how many to judge by; by default, all")
    options = parser.parse_args()
    tune_allocator()
    from truestep import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer

    prompts = set(map(prompt_of, json.loads((options.data / STAGES["sft"][0]).read_bytes())[::10]))
    pairs = json.loads((options.data / STAGES["dpo"][0]).read_bytes())
    held_out = [it for it in pairs if prompt_of(it) in prompts][: options.held_out]
    pairs = random.Random(0).sample([it for it in pairs if prompt_of(it) not in prompts], options.pairs)
    common = {"learning_rate": STAGES["dpo"][1], "num_train_epochs": 1, "save_strategy": "no"}
    common |= {"overwrite_output_dir": True, "report_to": "none"}

    def judged(model):
        args = DPOConfig(str(options.output_dir / "judge"), **common)
        return DPOTrainer(model, MODEL, args, eval_dataset=held_out).evaluate()

    results = {}
    for name, trainer_class, config_class, rows in (
        ("dpo", DPOTrainer, DPOConfig, pairs),
        ("kto", KTOTrainer, KTOConfig, taken_apart(pairs)),
    ):
        folder, started = str(options.output_dir / name), time.perf_counter()
        args = config_class(folder, per_device_train_batch_size=PAIRS_A_STEP * len(rows) // len(pairs), **common)
        trainer = trainer_class(MODEL, args=args, train_dataset=rows)
        steps, seconds = trainer.train().global_step, time.perf_counter() - started
        trainer.save_model(folder)
        del trainer
        results[f"{name}: {steps} steps, {seconds:.0f} s"] = judged(folder)

    # Against itself, a model's rewards are only rounding.
    shown = {"before": {it: figure for it, figure in judged(MODEL).items() if "rewards" not in it}} | results
    print(f"Trained on {len(pairs)} pairs, and judged on {len(held_out)}")
    for title, figures in shown.items():
        print(title)
        for metric in (it for it in METRICS if f"eval_{it}" in figures):
            print(f"  held-out {metric}: {figures[f'eval_{metric}']:.3f}")


if __name__ == "__main__":
    main()
