"""Looks into the files of the base that a model names. It downloads nothing, and reads no weight."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file
from transformers.utils import logging as transformers_logging

from truestep.models.deferred import deferring, is_deferred
from truestep.models.parts import stored_buffers

# What says how a model was loaded or run, and not what it computes.
_INCIDENTAL = {"architectures", "auto_map", "dtype", "quantization_config", "transformers_version", "use_cache"}


def file_of(name: str, file: str, **hub_options: Any) -> str | None:
    """Return the path of a file of a folder or a hub repository, or None if it cannot be had."""
    with suppress(OSError, ValueError):
        return cached_file(name, file, **hub_options) if name else None
    return None


def stored_config(model: nn.Module, revision: str | None) -> PreTrainedConfig | None:
    options = {"local_files_only": True, "revision": revision or "main"}
    if isinstance(model, PreTrainedModel) and file_of(model.name_or_path, "config.json", **options):
        with suppress(Exception), _quietly():  # the folder may hold anything by now
            return type(model.config).from_pretrained(model.name_or_path, **options)
    return None


def stored_tensors(model: PreTrainedModel, revision: str | None) -> dict[str, Tensor] | None:
    """Return what `from_pretrained` would read for a model of this class, deferred, or None if that cannot be told."""
    options, config = {"local_files_only": True, "revision": revision or "main"}, stored_config(model, revision)
    if config is None or getattr(config, "quantization_config", None):
        return None
    if any(file_of(model.name_or_path, it, **options) for it in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)):
        # A class of the user's own may need arguments, or do with its weights what only an ordinary tensor can.
        with suppress(Exception), _quietly(), torch.random.fork_rng(devices=[]), deferring():
            fresh = type(model).from_pretrained(model.name_or_path, config=config, dtype=model.dtype, **options)
            buffers = stored_buffers(fresh)  # which are computed where the files lack them, and not drawn
            state = fresh.state_dict(keep_vars=True)
            return {name: it.detach() for name, it in state.items() if name in buffers or was_read(it)}
    return None


def config_changes(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Return the values of a config that differ. Those of a config inside it come under that one's name."""
    changes = {}
    for name, value in now.items():
        if name in before and name not in _INCIDENTAL and not name.startswith("_") and value != before[name]:
            if not (name.endswith("_config") and isinstance(value, dict) and isinstance(before[name], dict)):
                changes[name] = value
            elif inner := config_changes(before[name], value):
                changes[name] = inner
    return changes


def was_read(weight: Tensor) -> bool:
    """Tell whether `from_pretrained` took a weight from a file, and did not draw it. A copy has lost that mark."""
    return is_deferred(weight) or getattr(weight, "_is_hf_initialized", False)


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide transformers' bar and its report, which the user has seen when the model was loaded."""
    verbosity, has_bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    if has_bars:
        transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if has_bars:
            transformers_logging.enable_progress_bar()
