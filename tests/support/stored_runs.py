"""The runs under bf16 in `tests/checkpoint/version-1`, which a release that held every weight in fp32 has stored."""

from peft import LoraConfig

from support.runs import trainer

TEXTS = [[(n * m) % 8 for m in range(1, 3 + n)] for n in range(1, 8)]
PAIRS = [{"prompt_ids": [1], "chosen_ids": ids, "rejected_ids": ids[::-1]} for ids in TEXTS]


def bf16_run(kind, **changes):
    """`kind` is the run's folder: `sft-lora-bf16`, `dpo-lora-bf16` or `dpo-ref-bf16`."""
    options = {"bf16": True, "global_batch_size": 3, "num_train_epochs": 2, "processing_class": None}
    options |= {"peft_config": LoraConfig(r=2, target_modules=["v_proj"])} if "lora" in kind else {"ref_model": "base"}
    data = PAIRS if "dpo" in kind else [{"input_ids": ids} for ids in TEXTS]
    run = trainer(kind[:3], data, "base", **options | changes)
    run.args.output_dir = kind
    return run
