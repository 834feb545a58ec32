"""Times DPO on short pairs in the `tree` layout against `padded`, for five families of hybrid models.

The models have random weights and few layers. Their widths, head sizes and mix of layers are modelled on each family's
small models. Qwen3-Next and Nemotron-H have none that small, so they are narrowed, and Qwen3-Next has 16 experts.
"""

import argparse
import copy
import gc
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from against_trl import LOSS_TOLERANCE, default_precision
from runs import checkpointing_setting, common_settings, now
from workloads import MAX_LENGTH, MODEL, WORKLOADS

from truestep import DPOConfig, DPOTrainer
from truestep.cli.allocator import tune_allocator

TARGET = 1.5

DELTA_RULE = {
    "hidden_size": 1024,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
FAMILIES = {
    "Qwen3.5": DELTA_RULE
    | {"model_type": "qwen3_5_text", "intermediate_size": 3584}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    "Qwen3-Next": DELTA_RULE
    | {"model_type": "qwen3_next", "linear_num_key_heads": 8, "linear_num_value_heads": 16}
    | {"num_experts": 16, "num_experts_per_tok": 10, "moe_intermediate_size": 256}
    | {"shared_expert_intermediate_size": 256},
    "LFM2": {"model_type": "lfm2", "hidden_size": 1024, "intermediate_size": 4608, "block_auto_adjust_ff_dim": False}
    | {"num_hidden_layers": 5, "layer_types": ["conv", "conv", "full_attention", "conv", "full_attention"]}
    | {"num_attention_heads": 16, "num_key_value_heads": 8},
    "Granite-4.0-H": {"model_type": "granitemoehybrid", "hidden_size": 768, "shared_intermediate_size": 2048}
    | {"num_hidden_layers": 5, "layer_types": ["linear_attention"] * 4 + ["full_attention"], "num_local_experts": 0}
    | {"num_attention_heads": 12, "num_key_value_heads": 4, "attention_multiplier": 1 / 64}
    | {"mamba_n_heads": 48, "mamba_d_head": 32, "mamba_d_state": 128, "mamba_chunk_size": 256},
    "Nemotron-H": {"model_type": "nemotron_h", "hidden_size": 1024, "intermediate_size": 4096}
    | {"layers_block_type": ["mamba", "mlp", "mamba", "mlp", "mamba", "attention", "mlp"]}
    | {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 128, "chunk_size": 128}
    | {"mamba_num_heads": 32, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 4},
}


def random_model(family, tokenizer):
    tokens = {name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    common = {"vocab_size": len(tokenizer), "tie_word_embeddings": True}
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(**FAMILIES[family], **common, **tokens)
    return transformers.AutoModelForCausalLM.from_config(config)


def timed(model, tokenizer, rows, layout, step_size, options):
    """Train a copy of the model. Returns the seconds of `train`, with the reference's passes, and the losses."""
    clock = time.process_time if options.cpu_time else lambda: now(options.device)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder  # so that each run scores its own reference
        settings = common_settings(step_size, step_size, options.device, options.precision)
        settings |= {checkpointing_setting(DPOConfig): False, "max_length": MAX_LENGTH, "disable_tqdm": True}
        args = DPOConfig(folder, layout=layout, **settings)
        trainer = DPOTrainer(copy.deepcopy(model), args=args, train_dataset=rows, processing_class=tokenizer)
        started = clock()
        trainer.train()
        return clock() - started, [row["loss"] for row in trainer.state.log_history if "loss" in row]


def main():
    workload = WORKLOADS["short-pairs"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the files that workloads.py names")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--rows", type=int, default=2 * workload.step_size)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=LOSS_TOLERANCE, help="bf16 where the device is fast at it")
    parser.add_argument("--cpu-time", action="store_true", help="count the process's CPU time, on a busy machine")
    options = parser.parse_args()
    options.precision = options.precision or default_precision(options.device)

    tune_allocator()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rows = replace(workload, rows=options.rows).read(options.data, tokenizer)
    lines, differing = [], []
    for family in options.families:
        model, seconds, losses = random_model(family, tokenizer), {}, {}
        for layout in ("tree", "padded"):  # what a first run pays for imports counts against the tree
            seconds[layout], losses[layout] = timed(model, tokenizer, rows, layout, workload.step_size, options)
            gc.collect()
        gap = torch.tensor(losses["tree"]).sub(torch.tensor(losses["padded"])).abs().max().item()
        differing += [] if gap <= LOSS_TOLERANCE[options.precision] else [family]
        ratio = seconds["padded"] / seconds["tree"]
        cells = f"{model.num_parameters() / 1e6:.0f}M | {seconds['padded']:.1f} s | {seconds['tree']:.1f} s"
        lines.append(f"| {family} | {cells} | {ratio:.2f}{'' if ratio >= TARGET else ' (short)'} | {gap:.0e} |")

    print(f"\n| Family | Weights | `padded` | `tree` | Speed-up (target {TARGET}) | Largest gap in loss |")
    print("|---" * 6 + "|", *lines, sep="\n")
    if differing:
        sys.exit(f"The two layouts' losses differ for {', '.join(differing)}.")


if __name__ == "__main__":
    main()
