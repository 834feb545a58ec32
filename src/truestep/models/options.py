"""Turns a user's `model_init_kwargs` into the options for `from_pretrained`."""

import logging
from typing import Any

import torch

from truestep.config.language_model import LanguageModelArguments
from truestep.errors import InputError

log = logging.getLogger(__name__)

HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token", "trust_remote_code")


def loading_options(
    given: dict[str, Any] | None, args: LanguageModelArguments, quantization_config: object, device: torch.device
) -> dict[str, Any]:
    """Turn a user's options for `from_pretrained` into those that load a model where this process trains."""
    options = dict(given or {})
    if quantization_config is not None:
        options["quantization_config"] = quantization_config
    if options.get("use_cache") is False:  # as scripts pass it with gradient checkpointing
        del options["use_cache"]
        log.info("use_cache in model_init_kwargs has no effect: training keeps no cache either way.")
    is_quantised = options.get("quantization_config") is not None
    if options.get("device_map") == "auto" or (is_quantised and options.get("device_map") is None):
        # Left to itself, `auto` would take every GPU in sight. A model that is to be sharded waits on the CPU.
        options["device_map"] = {"": "cpu" if args._shards else device}
    return options


def cleaned_options(given: dict[str, Any]) -> dict[str, Any]:
    """Clean up the options. Scripts pass None for what is unset, and fp32 as `dtype` beside a `torch_dtype`."""
    unset = (*HUB_OPTIONS, "attn_implementation", "device_map", "quantization_config", "use_cache")
    options = {name: value for name, value in given.items() if value is not None or name not in unset}
    older = options.pop("torch_dtype", options.get("dtype", torch.float32))
    names = [str(it).removeprefix("torch.") for it in (options.get("dtype"), older)]
    if names[0] not in ("None", "float32", names[1]) and older is not None:
        raise InputError("model_init_kwargs: torch_dtype is the older name of dtype, but they differ. Give one.")
    if isinstance(places := options.get("device_map"), dict) and len(set(map(str, places.values()))) > 1:
        raise InputError("device_map spreads the model over several devices, but a process trains on one. See fsdp.")
    return options | {"dtype": options.get("dtype") if older is None else older}
