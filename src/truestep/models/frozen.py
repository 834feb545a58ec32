"""Holding in bf16 the weights that are not trained, and so need no fp32 masters."""

import re
from collections.abc import Callable, Container, Iterable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from truestep.models.deferred import opening

_OPENINGS = "_truestep_openings"
# On a CPU these refuse an fp32 input with bf16 weights, but take the reverse.
_STAY_IN_FP32 = (nn.LayerNorm, nn.GroupNorm)


def frozen_weights(model: Any, among: Container[str] | None = None) -> list[nn.Parameter]:
    """The fp32 weights that can be held in bf16, which an adapter's trained ones cannot.

    With `among`, only those of these names. A tied weight must qualify in each of its places.
    """
    kept = {name for module in model.modules() for name in getattr(module, "_keep_in_fp32_modules_strict", None) or ()}
    has_adapter = hasattr(model, "peft_config")
    verdicts: dict[nn.Parameter, bool] = {}
    for path, module in model.named_modules():
        for name, weight in module.named_parameters(path, recurse=False):
            is_kept = isinstance(module, _STAY_IN_FP32) or any(re.search(it.replace("*", ".*"), name) for it in kept)
            is_kept |= (has_adapter and weight.requires_grad) or (among is not None and name not in among)
            verdicts[weight] = verdicts.get(weight, True) and weight.dtype == torch.float32 and not is_kept
    return [weight for weight, qualifies in verdicts.items() if qualifies]


def hold_in_bf16(model: Any, weights: Iterable[nn.Parameter]) -> None:
    """Round those weights, and have the model turn autocast on by itself, since its weights are now of two types."""
    openings = {weight: opening(weight) for weight in weights}
    for module in model.modules():
        if own := {name: openings[it] for name, it in module.named_parameters(recurse=False) if it in openings}:
            vars(module)[_OPENINGS] = own
    for weight in openings:
        weight.requires_grad_(False).data = weight.data.bfloat16()
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    base.forward = update_wrapper(partial(_under_autocast, base, base.forward), base.forward)


def rounded_weights(model: nn.Module) -> dict[Tensor, Tensor]:
    """Those that `hold_in_bf16` has rounded, each with its first values from before that."""
    return {
        weight: first
        for module in model.modules()
        for name, first in vars(module).get(_OPENINGS, {}).items()
        if (weight := module._parameters.get(name)) is not None and weight.dtype == torch.bfloat16
    }


def _under_autocast(model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    device = model.device.type
    if torch.is_autocast_enabled(device) or not any(it.dtype == torch.bfloat16 for it in model.parameters()):
        return forward(*args, **kwargs)
    with torch.autocast(device, torch.bfloat16):
        return forward(*args, **kwargs)
