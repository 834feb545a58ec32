"""Peak memory of full DPO and of SFT on SmolLM2-135M-Instruct, on the same sequences at the same token budget."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from against_trl import peak_gb
from workloads import MODEL, WORKLOADS

TOKEN_BUDGET = 512


def peak_gb_here(method, data):
    from transformers import AutoTokenizer

    from truestep import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    pairs = WORKLOADS["short-pairs"].read(data, AutoTokenizer.from_pretrained(MODEL))[:32]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        settings = {"max_tokens_per_micro_batch": TOKEN_BUDGET, "num_train_epochs": 1, "save_strategy": "no"}
        settings |= {"train_sampling_strategy": "sequential", "use_cpu": True, "bf16": False}
        if method == "dpo":
            DPOTrainer(MODEL, args=DPOConfig(folder, global_batch_size=16, **settings), train_dataset=pairs).train()
        else:
            rows = [{"prompt": it["prompt"], "completion": it[side]} for it in pairs for side in ("chosen", "rejected")]
            SFTTrainer(MODEL, args=SFTConfig(folder, global_batch_size=32, **settings), train_dataset=rows).train()
    return peak_gb()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the files that workloads.py names")
    parser.add_argument("--only", choices=["sft", "dpo"], help="run one trainer here and print its peak")
    options = parser.parse_args()
    if options.only:
        print(peak_gb_here(options.only, options.data))
        return
    command = [sys.executable, __file__, str(options.data), "--only"]
    sft, dpo = (float(subprocess.check_output([*command, method]).split()[-1]) for method in ("sft", "dpo"))
    print(f"SFT {sft:.2f} GB; DPO {dpo:.2f} GB; ratio {dpo / sft:.3f}")


if __name__ == "__main__":
    main()
