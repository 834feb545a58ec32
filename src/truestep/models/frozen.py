"""Holding in bf16 the weights that are not trained, and so need no fp32 masters."""

import re
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from truestep.models.deferred import opening

_OPENINGS = "_truestep_openings"
# On a CPU these refuse an fp32 input with bf16 weights, but take the reverse.
_STAY_IN_FP32 = (nn.LayerNorm, nn.GroupNorm)


def frozen_weights(model: Any) -> list[nn.Parameter]:
    """Those that can be held in bf16: all but an adapter's trained ones. The activations then are in bf16 too."""
    has_adapter = hasattr(model, "peft_config")
    return _chosen(model, lambda module, weight: not (has_adapter and weight.requires_grad))


def multiplied_weights(model: Any) -> list[nn.Parameter]:
    """The frozen matrices of linear layers and of experts. Autocast rounds a linear layer's to bf16 in any case."""
    frozen = set(frozen_weights(model))

    def is_multiplied(module: nn.Module, weight: Tensor) -> bool:
        is_linear = isinstance(module, nn.Linear | Conv1D) and weight.ndim == 2
        return weight in frozen and (is_linear or (weight.ndim == 3 and "Experts" in type(module).__name__))

    return _chosen(model, is_multiplied)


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


def _chosen(model: Any, can_be_rounded: Callable[[nn.Module, Tensor], bool]) -> list[nn.Parameter]:
    """A tied weight must qualify in each of its places."""
    kept = {name for module in model.modules() for name in getattr(module, "_keep_in_fp32_modules_strict", None) or ()}
    verdicts: dict[nn.Parameter, bool] = {}
    for path, module in model.named_modules():
        for name, weight in module.named_parameters(path, recurse=False):
            is_kept = isinstance(module, _STAY_IN_FP32) or any(re.search(it.replace("*", ".*"), name) for it in kept)
            qualifies = weight.dtype == torch.float32 and not is_kept and can_be_rounded(module, weight)
            verdicts[weight] = verdicts.get(weight, True) and qualifies
    return [weight for weight, qualifies in verdicts.items() if qualifies]


def _under_autocast(model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    device = model.device.type
    if torch.is_autocast_enabled(device) or not any(it.dtype == torch.bfloat16 for it in model.parameters()):
        return forward(*args, **kwargs)
    with torch.autocast(device, torch.bfloat16):
        return forward(*args, **kwargs)
