"""Kill training processes with SIGKILL at random moments, resume each time, and compare with an unbroken run.

A run is DPO of a tiny GPT-2 with dropout, which saves after every step and keeps one checkpoint. Half of the kills
wait for a save to begin. Processes are forked, which spares each start the imports.
"""

import argparse
import json
import logging
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, set_seed

from truestep import DPOConfig, DPOTrainer

STEPS = 24


def train(folder, fsdp, variables):
    os.environ.update(variables)
    logging.getLogger("truestep").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    set_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=1))
    sides = ("prompt_ids", "chosen_ids", "rejected_ids")
    pairs = [{side: random.choices(range(2, 64), k=random.randint(2, 9)) for side in sides} for _ in range(22)]
    args = DPOConfig(
        folder,
        max_steps=STEPS,
        global_batch_size=4,
        learning_rate=1e-3,
        disable_dropout=False,
        bf16=False,
        use_cpu=True,
        fsdp=fsdp,
        logging_steps=1,
        save_steps=1,
        save_total_limit=1,
        ref_cache_dir=str(folder / "cache"),
    )
    trainer = DPOTrainer(model, args=args, train_dataset=pairs)
    trainer.train(resume_from_checkpoint=True)
    trainer.save_model()
    os._exit(0)


def start(folder, size, fsdp):
    with socket.create_server(("127.0.0.1", 0)) as server:
        meeting = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=train, args=(folder, fsdp, meeting | {"RANK": str(rank)})) for rank in range(size)]
    for process in processes:
        process.start()
    return processes


def finish(processes):
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        sys.exit("A run that was not killed has failed.")


def kill(processes, folder, rng, seconds):
    """Says where the kill fell, or None if the run ended first."""
    deadline, aims_at_a_save = time.monotonic() + rng.uniform(0, seconds), rng.random() < 0.5
    old = set(folder.glob(".staging-*"))

    def is_saving():
        return bool(set(folder.glob(".staging-*")) - old)

    while time.monotonic() < deadline or (aims_at_a_save and not is_saving()):
        if not all(process.is_alive() for process in processes):
            return finish(processes)
        time.sleep(0.001)
    time.sleep(rng.uniform(0, 0.02) * aims_at_a_save)
    for process in rng.sample(processes, len(processes)):
        process.kill()
    for process in processes:
        process.join()
    return "inside a save" if is_saving() else "elsewhere"


def result(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    losses = [(row["step"], row["loss"]) for row in rows if "loss" in row]
    return (folder / "model.safetensors").read_bytes(), losses


def soak(kills, size=1, fsdp=False, seed=0):
    """Counts the kills by where they fell, and the runs by how they ended."""
    rng, counts = random.Random(seed), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        started = time.monotonic()
        finish(start(unbroken := Path(scratch, "unbroken"), size, fsdp))
        seconds = time.monotonic() - started
        while (left := kills - counts["inside a save"] - counts["elsewhere"]) > 0:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            for _ in range(left):
                if (where := kill(start(folder, size, fsdp), folder, rng, 0.6 * seconds)) is None:
                    break
                counts[where] += 1
            else:
                finish(start(folder, size, fsdp))
            counts["runs equal" if result(folder) == result(unbroken) else "runs that differ"] += 1
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    seed, any_differs = parser.parse_args().seed, False
    for name, job in {"one process": (100, 1), "DDP": (30, 2), "FSDP2": (30, 2, True)}.items():
        counts = soak(*job, seed=seed)
        any_differs |= bool(counts["runs that differ"])
        print(f"{name}: {', '.join(f'{count} {what}' for what, count in sorted(counts.items()))}", flush=True)
    sys.exit(any_differs)


if __name__ == "__main__":
    main()
