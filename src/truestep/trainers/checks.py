"""What a trainer refuses before it does any work."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from truestep.config.base import own_values
from truestep.config.training import RunArguments
from truestep.distributed.agreement import require_same
from truestep.distributed.base import Processes
from truestep.distributed.launch import launch_refusals, process_count, unused_slurm_tasks
from truestep.distributed.starting import gpu_count
from truestep.errors import InputError, suggestion
from truestep.tasks.sequences.causal_lm import ONLY_AN_ADAPTER
from truestep.tracking.run_files import as_json

log = logging.getLogger(__name__)

# Read while a trainer is built, to place the model and to prepare the data.
_SETTLED = (
    *("use_cpu", "bf16", "fp16", "fsdp", "model_init_kwargs", "layout", "disable_dropout", "router_aux_loss_coef"),
    *("max_length", "truncation_mode", "dataset_text_field", "eos_token", "completion_only_loss"),
    *("assistant_only_loss", "shuffle_dataset", "packing", "packing_strategy", "eval_packing"),
    *("columns", "encoding", "as_chat", "chat_template_path", "on_bad_row", "freeze_vision_tower"),
    *("tf32", "neftune_noise_alpha", "dataset_kwargs", "max_prompt_length", "generation_config", "weight_column"),
    *("full_determinism", "teacher_model_name_or_path", "teacher_model_revision", "teacher_model_init_kwargs"),
    "chat_template_kwargs",
)
# Between processes. `device_map` names each one's GPU, and the check of output_dir is by what it holds.
_MAY_DIFFER = (
    *("disable_tqdm", "model_init_kwargs", "teacher_model_init_kwargs", "output_dir"),
    *("report_to", "run_name", "use_wandb", "wandb_init_kwargs"),
)


def launch_is_honoured(args: RunArguments) -> None:
    if refusals := "\n".join(launch_refusals()):
        raise InputError(refusals)
    if unused := unused_slurm_tasks():
        log.warning(
            f"SLURM has allotted {unused + 1} tasks, but only this process was started, so it trains alone. "
            "For several, put `srun` or `torchrun` before the command."
        )
    if process_count() == 1 and (gpus := gpu_count(use_cpu=args.use_cpu)) > 1:
        log.info(
            f"{gpus} GPUs are visible, and one is used. For all, give the command --nproc_per_node auto, or start a "
            f"script with `torchrun --nproc_per_node {gpus}`."
        )
    if args._shards and process_count() == 1:
        log.info("fsdp has no effect: there is one process.")
    launchers = {
        "ACCELERATE_MIXED_PRECISION": ("no", "bf16" if args.bf16 else "fp16" if args.fp16 else "no"),
        "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": ("1", "auto", str(args.gradient_accumulation_steps)),
    }
    for variable, harmless in launchers.items():
        if os.environ.get(variable, harmless[0]) not in harmless:
            log.warning(
                f"The launcher's {variable}={os.environ[variable]} has no effect: set it in the trainer's args."
            )


def settings_are_shared(args: RunArguments, processes: Processes) -> None:
    settings = as_json(own_values(args)) | {"fsdp": args._shards}
    for name in _MAY_DIFFER:
        settings.pop(name, None)
    require_same(processes, "settings", settings)


def something_is_trained(model: nn.Module, optimizer: Optimizer | None) -> None:
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError("The model has no weight to train: none has requires_grad=True.")
    if getattr(model, "is_quantized", False) and not hasattr(model, "peft_config"):
        raise InputError(ONLY_AN_ADAPTER)
    own = set(model.parameters())
    if optimizer is not None and all(own.isdisjoint(group["params"]) for group in optimizer.param_groups):
        raise InputError("optimizers: the optimizer holds none of the model's weights.")


def evaluation_fits(args: RunArguments, eval_set_names: Sequence[str], names: Sequence[str] | None) -> None:
    """Require the data that the settings evaluate, and the metric that they watch if its `names` are known."""
    if not eval_set_names and (args.eval_strategy != "no" or args.eval_on_start):
        setting = "eval_on_start" if args.eval_strategy == "no" else f"eval_strategy={args.eval_strategy!r}"
        raise InputError(f"{setting} needs an eval_dataset (on the command line, --eval_data or --eval_fraction).")
    metric = (args.metric_for_best_model or "").removeprefix("eval_")
    if metric and any(eval_set_names) and not metric.startswith(tuple(f"{name}_" for name in eval_set_names)):
        raise InputError(f"metric_for_best_model must name one of the eval sets, as in '{eval_set_names[0]}_{metric}'.")
    known = [f"{eval_set}_{name}" if eval_set else name for eval_set in eval_set_names for name in names or ()]
    if metric and known and metric not in known:
        raise InputError(f"metric_for_best_model: evaluation gives no {metric!r}.{suggestion(metric, known)}")


def settled_settings_are_unchanged(first: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    if changed := [name for name in _SETTLED if first.get(name) != now.get(name)]:
        raise InputError(f"{', '.join(changed)} cannot be changed once the trainer is built. Build a new one.")
