"""SmolLM2-360M-Instruct distilled into SmolLM2-135M-Instruct on Raschka's instructions.

It is judged by its KL from the teacher, on the answers to every tenth prompt.
"""

import argparse
import json
import random
import time
from pathlib import Path

from sft_then_dpo import STAGES, prompt_of
from workloads import MODEL

from truestep.cli.allocator import tune_allocator

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
BETAS = {"KL(teacher‖student)": 0, "KL(student‖teacher)": 1}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the rasbt files")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/distil-360m"))
    parser.add_argument("--rows", type=int, default=400, help="how many to train on")
    parser.add_argument("--held_out", type=int, help="how many to judge by; by default, all")
    parser.add_argument("--learning_rate", type=float, default=5e-5)
    options = parser.parse_args()
    tune_allocator()
    from truestep import DistillationConfig, DistillationTrainer

    rows = json.loads((options.data / STAGES["sft"][0]).read_bytes())
    prompts = set(map(prompt_of, rows[::10]))
    held_out = [it for it in rows if prompt_of(it) in prompts][: options.held_out]
    rows = random.Random(0).sample([it for it in rows if prompt_of(it) not in prompts], options.rows)
    args = DistillationConfig(
        str(options.output_dir),
        learning_rate=options.learning_rate,
        warmup_steps=0.1,
        per_device_train_batch_size=16,
        num_train_epochs=1,
        save_strategy="no",
        overwrite_output_dir=True,
        report_to="none",
    )
    trainer = DistillationTrainer(MODEL, TEACHER, args, rows, held_out)

    def divergence(beta):
        trainer.beta = beta
        return trainer.evaluate()["eval_loss"]

    before = list(map(divergence, BETAS.values()))
    trainer.beta, started = 0, time.perf_counter()
    steps, seconds = trainer.train().global_step, time.perf_counter() - started
    after = list(map(divergence, BETAS.values()))
    print(f"distillation by forward KL: {len(rows)} rows, {steps} steps, {seconds:.0f} s; judged on {len(held_out)}")
    for name, first, last in zip(BETAS, before, after, strict=True):
        print(f"  held-out {name}, in nats a token: {first:.3f} before, {last:.3f} after")


if __name__ == "__main__":
    main()
