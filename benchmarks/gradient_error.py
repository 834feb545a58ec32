"""How far splitting a step moves its gradient, in truestep and in the installed transformers and TRL.

Each library's gradient of 8 uneven rows, one at a time, is compared with its own of all 8 at once. The models are
the tiny random ones of the tests. In brackets is what is left of a large error once both gradients have length 1.
"""

import copy
import logging
import os
import sys
import tempfile
import warnings
from contextlib import redirect_stdout
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import datasets
import transformers
import trl

import truestep
from support import tasks
from support.models import tiny_model
from support.oracle import gap
from support.runs import NO_CHECKPOINTING, PLAIN, GradientWatcher
from support.text import rows, tokenizer

FAMILIES = ("llama", "qwen3", "gpt2", "gemma2", "mixtral")
METHODS = {"SFT": ("completion", {}), "DPO": ("pair", {}), "DPO + SFT": ("pair", {"loss_type": ["sigmoid", "sft"]})}


def error(build):
    """`build` makes a trainer from its settings and its callbacks."""
    watcher = GradientWatcher()
    for micro_batch in (8, 1):
        split = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": 8 // micro_batch}
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
            quiet = {"output_dir": folder, "report_to": "none", "disable_tqdm": True, "log_level": "error"}
            build(PLAIN | split | quiet, [watcher]).train()
    whole, split = watcher.gradients
    size, direction = gap(split, whole), gap(split / split.norm(), whole / whole.norm())
    return f"{size:.0e}" if size < 0.01 else f"**{size:.2f}** ({direction:.2f})"


def error_of_trainer(library, task):
    def build(settings, callbacks):
        args = library.TrainingArguments(**settings)
        return library.Trainer(copy.deepcopy(task.model), args, tasks.pad, task.rows, callbacks=callbacks)

    return error(build)


def error_of_method(library, method, family):
    kind, more = METHODS[method]
    trainer_class, config_class = (getattr(library, method[:3] + part) for part in ("Trainer", "Config"))

    def build(settings, callbacks):
        if library is truestep:  # which would otherwise size its micro-batches by tokens
            settings["max_tokens_per_micro_batch"] = 1 if settings["per_device_train_batch_size"] == 1 else 100_000
        return trainer_class(
            tiny_model(family),
            args=config_class(**settings, **more, **NO_CHECKPOINTING),
            train_dataset=datasets.Dataset.from_list(rows(kind, 8)),
            processing_class=tokenizer(),
            callbacks=callbacks,
            **({} if method == "SFT" else {"ref_model": tiny_model(family, seed=1)}),
        )

    return error(build)


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    datasets.disable_progress_bars()
    print(f"| `Trainer` | truestep | transformers {transformers.__version__} |\n|---|---|---|")
    for name in tasks.NAMES:
        errors = [error_of_trainer(library, tasks.task(name)) for library in (truestep, transformers)]
        print(f"| {name} | {' | '.join(errors)} |", flush=True)
    print(f"\n| Family | {' | '.join(f'{it}: truestep, TRL {trl.__version__}' for it in METHODS)} |\n|---|---|---|---|")
    for family in FAMILIES:
        errors = [", ".join(error_of_method(library, it, family) for library in (truestep, trl)) for it in METHODS]
        print(f"| {family} | {' | '.join(errors)} |", flush=True)


if __name__ == "__main__":
    main()
