"""Settings of transformers and TRL that truestep has no field for, and what becomes of each."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class PeerSetting:
    reason: str
    accepted: tuple[Any, ...] | None
    """The values that describe what truestep does anyway; `None` where no value could change the result."""

    def refusal(self, name: str, value: Any) -> str | None:
        if self.accepted is None or value in self.accepted:
            return None
        # The value is not quoted, because it may be a secret.
        return f"{name} is not supported: {self.reason}."


def without_effect(reason: str, *names: str) -> dict[str, PeerSetting]:
    return dict.fromkeys(names, PeerSetting(reason, None))


def only(reason: str, **accepted: Any) -> dict[str, PeerSetting]:
    return {
        name: PeerSetting(reason, (None, *values) if isinstance(values, tuple) else (None, values))
        for name, values in accepted.items()
    }


RUN = {
    **without_effect(
        "steps are prepared in order, in ordinary memory, by workers that last an epoch",
        "dataloader_in_order",
        "dataloader_persistent_workers",
        "dataloader_pin_memory",
        "length_column_name",
    ),
    **without_effect("predictions leave the device after every batch", "eval_accumulation_steps"),
    **without_effect(
        "a loss is always averaged over the whole step, on all processes", "average_tokens_across_devices"
    ),
    **without_effect(
        "DDP runs on NCCL or gloo, as the device needs, and always copes with unused weights",
        "ddp_backend",
        "ddp_broadcast_buffers",
        "ddp_bucket_cap_mb",
        "ddp_find_unused_parameters",
        "ddp_static_graph",
    ),
    **without_effect("the launcher's variables say which process this is", "local_rank"),
    **without_effect("only process 0 prints", "log_level_replica", "log_on_each_node"),
    **only("only process 0 writes, to a folder that all hosts share", save_on_each_node=False),
    **without_effect(
        "a non-finite loss stops the run, or with skip_non_finite_steps is left out", "logging_nan_inf_filter"
    ),
    **without_effect("tokens are always counted, as `num_tokens`", "include_num_input_tokens_seen"),
    **without_effect("it is trackio's; set WANDB_PROJECT or wandb_init_kwargs", "project"),
    **only(
        "report_to takes wandb, tensorboard, mlflow and objects of your own",
        trackio_bucket_id=(),
        trackio_space_id=(),
        trackio_static_space_id=(),
    ),
    **without_effect("it is for a script to read; the command line always trains", "do_eval", "do_predict", "do_train"),
    **only("set the level of the `truestep` logger", log_level="passive", debug=("", [])),
    **only(
        "several processes train under DDP, or with fsdp=True under FSDP2, which shards each layer fully",
        accelerator_config=(),
        deepspeed=(),
        fsdp_config={},
        parallelism_config=(),
    ),
    **without_effect("SIGTERM always finishes the step and saves", "enable_jit_checkpoint"),
    **without_effect("callbacks always get their state back", "restore_callback_states_from_checkpoint"),
    **without_effect("a step that runs out of memory is always split further", "auto_find_batch_size"),
    **only("a resumed run goes on at its place in the data; see allow_changed", ignore_data_skip=False),
    **without_effect("nothing is uploaded; a private model is read with HF_TOKEN", "hub_token"),
    **only(
        "upload the saved folder with `huggingface_hub`",
        hub_always_push=False,
        hub_model_id=(),
        hub_private_repo=(),
        hub_revision=(),
        hub_strategy="every_save",
        push_to_hub=False,
    ),
    **only("pass your own optimizer as `optimizers`", optim_args=(), optim_target_modules=()),
    **only("evaluation runs in the precision of training", bf16_full_eval=False, fp16_full_eval=False),
    **only("call `torch.set_float32_matmul_precision`", tf32=False),
    **only("call `torch.use_deterministic_algorithms`", full_determinism=False),
    **only(
        "lower `max_tokens_per_micro_batch` or set `gradient_checkpointing` to save memory",
        activation_offloading=False,
        torch_empty_cache_steps=(),
    ),
    **only(
        "the model's own layers run, without a cache", liger_kernel_config=(), use_cache=False, use_liger_kernel=False
    ),
    **only("no noise is added to embeddings", neftune_noise_alpha=()),
    **only("memory is not measured", skip_memory_metrics=True),
    **only("it is now `eval_strategy`", evaluation_strategy=()),
    **only("give the ratio as `warmup_steps`, which reads a value below 1 as a share", warmup_ratio=0),
}

TRAINER = {
    **only("set `generation_config` on the model, or pass options to `evaluate`", generation_config=()),
}

DPO = {
    **without_effect(
        "tokenised pairs are memory-mapped, and need no collator",
        "dataloader_multiprocessing_context",
        "dataloader_num_workers",
        "dataloader_prefetch_factor",
        "label_names",
        "remove_unused_columns",
    ),
    **without_effect(
        "evaluation keeps sums, not predictions",
        "batch_eval_metrics",
        "eval_do_concat_batches",
        "eval_use_gather_object",
        "include_for_metrics",
        "prediction_loss_only",
    ),
    **only("the token tree is not compiled", torch_compile=False, torch_compile_backend=(), torch_compile_mode=()),
    **only("set `label_smoothing`, with a loss that reads it", label_smoothing_factor=0),
}
