"""One timed run of one library, which `against_trl.py` starts in a process of its own."""

import importlib
import json
import os
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

from workloads import (
    COMPLETION_TOKENS,
    ENCODER,
    FURTHER_METHODS,
    MAX_LENGTH,
    MODEL,
    SEEING,
    TEACHER,
    WORKLOADS,
    Classification,
    Pictures,
)

from truestep.cli.allocator import tune_allocator


def run(library_name, name, data, model, device, precision, settings, times_the_rows, with_defaults, counts_work):
    import datasets
    import peft
    import transformers
    from equal_sampling import Sampling, sampling_settings
    from runs import checkpointing_setting, common_settings, now, peak_gb, watch_autocast

    library, workload = importlib.import_module(library_name), WORKLOADS[name]
    workload = replace(workload, rows=workload.rows * times_the_rows)
    classifies = isinstance(workload, Classification)
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER if classifies else model)
    rows = datasets.Dataset.from_list(workload.read(Path(data), tokenizer))
    config_class = getattr(library, "TrainingArguments" if classifies else f"{workload.method}Config")
    trainer_class = getattr(library, f"{workload.method}Trainer")
    transformers.LlamaForCausalLM  # noqa: B018  (a lazy import, which belongs outside the timing)

    micro_batch = workload.step_size if library_name == "truestep" and not classifies else workload.peers_micro_batch
    if with_defaults:
        micro_batch = config_class.per_device_train_batch_size
    micro_batch = settings.get("per_device_train_batch_size", micro_batch)
    common = common_settings(workload.step_size, micro_batch, device, precision)
    more, sampling = {}, None
    if classifies:
        model, more = classifier(transformers, 1 + max(rows["label"])), {"processing_class": tokenizer}
    else:
        common |= {"max_length": MAX_LENGTH}
        if not with_defaults:
            common |= {checkpointing_setting(config_class): False}
    if isinstance(workload, Pictures):
        from count_shapes import one_tile_processor

        model, more, common["max_length"] = SEEING, {"processing_class": one_tile_processor()}, None
    if workload.method == "Distillation":
        common["teacher_model_name_or_path"] = TEACHER if model == MODEL else model
    if workload.method == "GRPO":
        del common["max_length"]
        common |= sampling_settings(COMPLETION_TOKENS)
        sampling = Sampling(library_name, (common | settings)["max_completion_length"], device)
        more["reward_funcs"] = sampling.reward
    if workload.lora:
        more["peft_config"] = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")

    class Clock(transformers.TrainerCallback):
        """A step lasts from the end of the one before, so that all work between steps counts."""

        def on_step_end(self, *_, **__):
            marks.append(now(device))

        on_epoch_begin = on_step_end

    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        settings, marks = {"output_dir": folder} | common | settings, []
        if (library_name, workload.method) == ("trl", "Distillation"):
            from given_text import distiller, tokens_of

            texts, teacher = [tokens_of(row, tokenizer) for row in rows], settings["teacher_model_name_or_path"]
            build = partial(distiller, model, teacher, texts, settings, processing_class=tokenizer)
        else:
            build = partial(trainer_class, model=model, args=config_class(**settings), train_dataset=rows)
        transformers.set_seed(0)
        timing, started = sampling.timed() if sampling else nullcontext(), now(device)
        trainer = build(callbacks=[Clock()], **more)
        autocasts = None if library_name == "truestep" else watch_autocast(trainer, device)
        with timing:
            trainer.train()
        result = {"seconds": now(device) - started, "step_seconds": [end - start for start, end in pairwise(marks)]}
        if autocasts not in (None, {precision == "bf16"}):
            sys.exit(f"{library_name} was to compute in {precision}, but whether autocast was on is {autocasts}.")
        result["peak_gb"] = peak_gb(device)
        result["losses"] = [row["loss"] for row in trainer.state.log_history if "loss" in row]
        if sampling:
            prompts = tokenizer.apply_chat_template(list(rows["prompt"]), add_generation_prompt=True)["input_ids"]
            result |= {"sampling_seconds": sampling.seconds, "completion_tokens": sampling.tokens}
            result |= {"prompt_tokens": list(map(len, prompts))}
        counts_work &= not classifies and name not in FURTHER_METHODS
        return result | (work_of(trainer, workload, device) if counts_work else {})


def classifier(transformers, class_count):
    """Without dropout, so that the two libraries' losses can be compared."""
    transformers.set_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        ENCODER, num_labels=class_count, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    model.accepts_loss_kwargs = False  # or else transformers leaves this model's loss undivided
    return model


def work_of(trainer, workload, device):
    import torch
    from arithmetic import matmul_rate, necessary_work

    from truestep.data.examples import sequences_of

    examples = trainer._task.train_set.fetch(list(range(len(trainer.train_dataset))))
    steps = [sequences_of(examples[it : it + workload.step_size]) for it in range(0, len(examples), workload.step_size)]
    rate = matmul_rate(device, torch.bfloat16 if trainer.args.bf16 else torch.float32)
    return necessary_work(trainer.model, steps, workload.method == "DPO") | {"matmul_rate": rate}


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    if request.pop("tunes_allocator"):
        tune_allocator()
    if request.pop("without_onednn"):
        patch("truestep.scoring.products.prefers_onednn", lambda: False).start()
    print(json.dumps(run(**request)))
