"""Settings of transformers and TRL that are not truestep's own, and what becomes of each."""

import argparse
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from truestep.config.values import Field, Flag


@dataclass(frozen=True)
class UpstreamSetting:
    reason: str
    accepted: tuple[object, ...] | None
    """The values that describe what truestep does anyway; `None` where no value could change the result."""
    default: object = None
    newer_name: str = ""
    """The name of the field that gets the value, after `translate`."""
    translate: Callable[[object], object] = lambda value: value
    gives_way_to: Callable[[Any], bool] = lambda _: False
    """Whether this value of the newer name wins where both are given, as it did in transformers."""
    is_harmless: Callable[[Any], bool] = lambda _: False
    """Whether a value passes although `accepted` does not list it."""

    def refuses(self, value: object) -> bool:
        return self.accepted is not None and value not in self.accepted and not self.is_harmless(value)

    @property
    def is_without_effect(self) -> bool:
        return self.accepted is None and not self.newer_name

    def as_field(self) -> Field:
        metadata = {"help": argparse.SUPPRESS, "action": lambda **given: Flag(made, **given)}
        made: Any = field(default=self.default, metadata=metadata, repr=False, compare=False, kw_only=True)
        return made


def without_effect(reason: str, *names: str, **defaults: object) -> dict[str, UpstreamSetting]:
    """Declare settings that are taken but change nothing. Those in `names` default to None."""
    return {name: UpstreamSetting(reason, None, default) for name, default in (dict.fromkeys(names) | defaults).items()}


def only(reason: str, **accepted: object) -> dict[str, UpstreamSetting]:
    """Declare settings that are refused unless they are None or have the given value, or one of a tuple.

    The first value is the default, so that a script reads what it would in transformers.
    """
    listed = {name: values if isinstance(values, tuple) else (values,) for name, values in accepted.items()}
    return {
        name: UpstreamSetting(reason, (None, *values), next((it for it in values if it != {}), None))
        for name, values in listed.items()
    }


def older(**newer_names: str) -> dict[str, UpstreamSetting]:
    return {name: UpstreamSetting("", None, newer_name=newer) for name, newer in newer_names.items()}


def _as_a_share(ratio: Any) -> float:
    """Convert `warmup_ratio` to a `warmup_steps` below 1, since that would read 1 as one step."""
    with suppress(TypeError, ValueError):
        if 0 <= float(ratio) <= 1:
            return min(float(ratio), math.nextafter(1, 0))
    raise ValueError(f"it must be a number from 0 to 1, not {ratio!r}.")


def _leaves_the_step_alone(config: object) -> bool:
    """Tell whether an `accelerator_config` says only how accelerate would deliver the batches."""
    options = config if isinstance(config, dict) else getattr(config, "__dict__", None)
    harmless = ("dispatch_batches", "even_batches", "use_seedable_sampler", "non_blocking", "use_configured_state")
    return options is not None and all(name in harmless or not value for name, value in options.items())


RUN = {
    **without_effect(
        "steps are prepared in order, in ordinary memory, by workers that last an epoch",
        dataloader_in_order=True,
        dataloader_persistent_workers=False,
        dataloader_pin_memory=True,
    ),
    **without_effect(
        "length does not decide which examples share a step; within a step, like lengths go together anyway",
        group_by_length=False,
        length_column_name="length",
    ),
    **without_effect("predictions leave the device after every batch", "eval_accumulation_steps"),
    **without_effect(
        "a loss is always averaged over the whole step, on all processes", "average_tokens_across_devices"
    ),
    **without_effect(
        "DDP runs on NCCL or gloo, as the device needs, and always copes with unused weights",
        *("ddp_backend", "ddp_broadcast_buffers", "ddp_bucket_cap_mb"),
        *("ddp_find_unused_parameters", "ddp_static_graph"),
    ),
    **without_effect("the launcher's variables say which process this is", local_rank=-1),
    **without_effect("only rank 0 prints, whatever `should_log` tells your script", log_on_each_node=True),
    **without_effect("TensorBoard writes to `runs` in output_dir, or to TENSORBOARD_LOGGING_DIR", "logging_dir"),
    **only("weights are always saved as safetensors", save_safetensors=True),
    **without_effect(
        "a non-finite loss stops the run, or with skip_non_finite_steps is left out", logging_nan_inf_filter=True
    ),
    **without_effect("tokens are always counted, as `num_tokens`", include_num_input_tokens_seen="no"),
    **without_effect("it is trackio's; set WANDB_PROJECT or wandb_init_kwargs", project="huggingface"),
    **only(
        "report_to takes wandb, tensorboard, mlflow and objects of your own",
        trackio_bucket_id=(),
        trackio_space_id=(),
        trackio_static_space_id=(),
    ),
    **only("a non-finite loss stops the run and names its rows; see also log_level", debug=("", [])),
    **only(
        "several processes train under DDP, or with fsdp=True under FSDP2, which shards each layer fully",
        deepspeed=(),
        fsdp_config={},
        parallelism_config=(),
    ),
    "accelerator_config": UpstreamSetting(
        "set global_batch_size; only the options of how batches are delivered pass, and change nothing",
        (None,),
        is_harmless=_leaves_the_step_alone,
    ),
    **only("no output is carried from one step to the next", past_index=-1),
    **without_effect("there is one loop for evaluation", use_legacy_prediction_loop=False),
    **without_effect("SIGTERM always finishes the step and saves", enable_jit_checkpoint=False),
    **without_effect("a step that runs out of memory is always split further", auto_find_batch_size=False),
    **without_effect("evaluation runs in the precision of training", bf16_full_eval=False, fp16_full_eval=False),
    **only(
        "lower `max_tokens_per_micro_batch` or set `gradient_checkpointing` to save memory",
        activation_offloading=False,
    ),
    **without_effect("training keeps no cache, and the saved model has its own again", use_cache=False),
    **without_effect(
        "truestep has fused layers of its own, and only `Trainer` holds all logits at once",
        "liger_kernel_config",
        use_liger_kernel=False,
    ),
    **without_effect(
        "memory is not measured; read `torch.cuda.max_memory_allocated` in a callback", skip_memory_metrics=True
    ),
    **older(evaluation_strategy="eval_strategy", no_cuda="use_cpu", use_liger="use_liger_kernel"),
    "warmup_ratio": UpstreamSetting(
        "", None, newer_name="warmup_steps", translate=_as_a_share, gives_way_to=lambda steps: steps >= 1
    ),
}
