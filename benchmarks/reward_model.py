"""A reward model from SmolLM2-135M-Instruct, by truestep and by TRL: the same rows, settings and first head."""

import argparse
import json
import os
import random
import tempfile
import time
from pathlib import Path

from sft_then_dpo import STAGES, prompt_of
from workloads import MODEL, instruction_pair

STEP_SIZE, PEERS_MICRO_BATCH = 16, 4


def pairs(folder, count):
    """Hold out the prompts that sft_then_dpo.py does. A pair whose answers are the same has no better one."""
    prompts, rows = (json.loads((folder / STAGES[it][0]).read_bytes()) for it in ("sft", "dpo"))
    held_out, rows = set(map(prompt_of, prompts[::10])), [it for it in rows if it["chosen"] != it["rejected"]]
    train = random.Random(0).sample([it for it in rows if prompt_of(it) not in held_out], count)
    return train, [it for it in rows if prompt_of(it) in held_out]


def trained(library, model, train, test, learning_rate):
    """Each library seeds itself before it loads the model, so both draw the same head."""
    import datasets
    from runs import checkpointing_setting, common_settings

    import truestep
    from truestep.models.precision import choose_precision

    train, test = (datasets.Dataset.from_list(list(map(instruction_pair, it))) for it in (train, test))
    with tempfile.TemporaryDirectory() as folder:
        precision = choose_precision(truestep.RewardConfig(folder))
        size = STEP_SIZE if library is truestep else PEERS_MICRO_BATCH
        settings = common_settings(
            STEP_SIZE, size, precision.device.type, "bf16" if precision.autocast_dtype else "fp32"
        )
        settings |= {checkpointing_setting(library.RewardConfig): False, "learning_rate": learning_rate}
        # TRL averages its batches' accuracies, which is the rows' own only if all batches are of one size.
        settings["per_device_eval_batch_size"] = max(it for it in range(1, 17) if len(test) % it == 0)
        args = library.RewardConfig(folder, logging_strategy="epoch", disable_tqdm=True, **settings)
        trainer = library.RewardTrainer(model, args, train_dataset=train, eval_dataset=test)
        head, started = trainer.model.score.weight.detach().clone(), time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - started
        trainer.evaluate()
        return head, seconds, trainer.state.log_history[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the two rasbt files")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rows", type=int, default=192, help=f"pairs to train on, a multiple of {STEP_SIZE}")
    parser.add_argument("--held_out", type=int, help="the most pairs to judge on")
    parser.add_argument("--learning_rate", type=float, default=1e-4)
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import trl

    import truestep

    train, test = pairs(options.data, options.rows)
    test = test[: options.held_out]
    results = {it.__name__: trained(it, options.model, train, test, options.learning_rate) for it in (truestep, trl)}
    assert results["truestep"][0].equal(results["trl"][0]), "the two libraries have started from different heads"

    longer = sum(len(it["chosen"]) > len(it["rejected"]) for it in test) / len(test)
    print(f"reward: {len(train)} pairs trained, {len(test)} held out, in {longer:.3f} of which the longer answer wins")
    for name, (_, seconds, row) in results.items():
        figures = ", ".join(f"{it} {row[f'eval_{it}']:.3f}" for it in ("accuracy", "loss", "margin"))
        print(f"  {name}: held-out {figures}; {seconds:.0f} s of training")


if __name__ == "__main__":
    main()
