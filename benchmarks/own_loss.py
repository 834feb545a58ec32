"""The time of a step of SFT under the built-in loss and under functions of one's own, on the same rows.

The losses take turns, so that a drift of the machine's speed falls on all alike.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import transformers
from workloads import WORKLOADS

from truestep import SFTConfig, SFTTrainer


def focal(tokens, args):
    return -((1 - tokens.log_prob.exp()) ** 2) * tokens.log_prob * tokens.column("trust")


def with_an_entropy_bonus(tokens, args):
    return -tokens.log_prob - 0.01 * tokens.entropy


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_step_begin(self, *_, **__):
        self.started = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.seconds.append(time.perf_counter() - self.started)


def step_seconds(model, tokenizer, rows, loss, bf16):
    """Take the same step twice, and time the second. The first makes the optimizer's state."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"per_device_train_batch_size": len(rows), "max_steps": 2, "learning_rate": 0, "use_cpu": True}
        args = SFTConfig(folder, loss_type=loss, bf16=bf16, save_strategy="no", log_level="error", **settings)
        SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer, callbacks=[clock := Clock()]).train()
    return clock.seconds[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--fp32", action="store_true")
    flags = parser.parse_args()

    tokenizer, workload = transformers.AutoTokenizer.from_pretrained(flags.model), WORKLOADS["short-sft"]
    model = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype="float32")
    rows = [row | {"trust": 0.5} for row in workload.read(flags.data, tokenizer)[: workload.step_size]]
    losses = {"built-in": None, "focal, with a column": focal, "with an entropy bonus": with_an_entropy_bonus}
    rounds = [
        {name: step_seconds(model, tokenizer, rows, loss, not flags.fp32) for name, loss in losses.items()}
        for _ in range(flags.rounds)
    ]
    for name in losses:
        ratios = sorted(it[name] / it["built-in"] for it in rounds)
        seconds, spread = statistics.median(it[name] for it in rounds), f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"{name}: {seconds:.2f} s a step, {statistics.median(ratios):.2f} times the built-in ({spread})")


if __name__ == "__main__":
    main()
