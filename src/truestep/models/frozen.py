"""Holds in bf16 the weights that are not trained, and so need no fp32 masters."""

import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial, update_wrapper
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from truestep.errors import InputError
from truestep.models.changes import changed_names
from truestep.models.deferred import Deferred, leading_values, read
from truestep.models.parts import base_model_of, weights_by_module

_LEADING_VALUES = "_truestep_leading_values"
# On a CPU these refuse an fp32 input with bf16 weights, but take the reverse.
_STAY_IN_FP32 = (nn.LayerNorm, nn.GroupNorm)
_PLAIN = (Tensor, nn.Parameter, Deferred)
_MERGES = ("merge_and_unload", "merge_adapter")


def frozen_weights(
    model: nn.Module, among: Container[str] | None = None, wrappers: Sequence[type] = ()
) -> list[nn.Parameter]:
    """Return the fp32 weights that can be held in bf16, which an adapter's trained ones cannot.

    `among` limits them by name, and a tied weight must qualify under each of its names. A tensor subclass counts as
    quantised unless it is one of `wrappers`.
    """
    kept = {name for module in model.modules() for name in getattr(module, "_keep_in_fp32_modules_strict", None) or ()}
    has_adapter = hasattr(model, "peft_config")
    changed = set(changed_names(model)) if has_adapter and among is None else ()
    verdicts: dict[nn.Parameter, bool] = {}
    for module, name, weight in weights_by_module(model):
        is_kept = isinstance(module, _STAY_IN_FP32) or any(re.search(it.replace("*", ".*"), name) for it in kept)
        is_kept |= (has_adapter and weight.requires_grad) or (among is not None and name not in among)
        is_kept |= name in changed and weight.ndim < 2  # as a norm that an earlier run has moved by little
        is_kept |= _is_quantised(module, wrappers)
        verdicts[weight] = verdicts.get(weight, True) and weight.dtype == torch.float32 and not is_kept
    return [weight for weight, qualifies in verdicts.items() if qualifies]


def hold_in_bf16(model: PreTrainedModel, weights: Iterable[nn.Parameter]) -> None:
    """Round those weights, and have the model turn autocast on by itself, since its weights are now of two types.

    PEFT's methods that merge an adapter widen them first.
    """
    leading = {weight: leading_values(weight) for weight in weights}
    for module in model.modules():
        if own := {name: leading[it] for name, it in module.named_parameters(recurse=False) if it in leading}:
            vars(module)[_LEADING_VALUES] = own
    for weight in leading:
        weight.requires_grad_(False).data = weight.data.bfloat16()
    base = base_model_of(model)
    base.forward = update_wrapper(partial(_under_autocast, base, base.forward), base.forward)
    for name in _MERGES if base is not model else ():
        if merge := getattr(model.base_model, name, None):
            setattr(model.base_model, name, update_wrapper(partial(_in_fp32, model, merge), merge))


class CompactLinear(nn.Linear):
    """A frozen fp32 layer whose matrix is stored in bf16, which holds it exactly. Each use casts it up."""

    @property
    def weight(self) -> nn.Parameter:  # type: ignore[override]
        return nn.Parameter(cast(Tensor, self._parameters["weight"]).float(), requires_grad=False)


def store_compactly(model: PreTrainedModel) -> None:
    """Halve those matrices of a frozen model that bf16 holds exactly, as from a checkpoint in it. No result changes.

    The head stays as it is, since its copy in fp32 would be needed just when memory is at its peak.
    """
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    candidates, head = {it for it in frozen_weights(model) if uses[it] == 1}, model.get_output_embeddings()
    for module in (it for it in model.modules() if type(it) is nn.Linear and it is not head):
        if module.weight in candidates and torch.equal(values := read(module.weight), stored := values.bfloat16()):
            vars(module)[_LEADING_VALUES] = {"weight": leading_values(values)}
            module.weight = nn.Parameter(stored, requires_grad=False)
            module.__class__ = CompactLinear


def widen(weights: Iterable[Tensor]) -> None:
    """Turn rounded weights back to fp32 before they are changed, since bf16 would round a small update away."""
    for weight in (it for it in weights if it.dtype == torch.bfloat16):
        if type(weight) not in _PLAIN:  # it has been wrapped since, which fixes its dtype
            raise InputError(
                "Under fsdp, weights that were frozen and so loaded in bf16 cannot be trained or merged into. "
                "Set model_init_kwargs={'dtype': 'float32'}, or --dtype float32."
            )
        weight.data = weight.data.float()


def rounded_weights(model: nn.Module) -> dict[Tensor, Tensor]:
    """Map the weights that `hold_in_bf16` has rounded to their first values from before that."""
    return {
        weight: first
        for module in model.modules()
        for name, first in vars(module).get(_LEADING_VALUES, {}).items()
        if (weight := module._parameters.get(name)) is not None and weight.dtype == torch.bfloat16
    }


def _is_quantised(module: nn.Module, wrappers: Sequence[type]) -> bool:
    """Tell whether a module's own fp32 weights are packed bits or scales, which cannot be rounded."""
    own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    is_packed = any(it.element_size() == 1 and it.dtype != torch.bool and it.ndim == 2 for it in own)
    return is_packed or any(type(it) not in (*_PLAIN, *wrappers) for it in own)


def _in_fp32(model: nn.Module, merge: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    widen(rounded_weights(model))
    return merge(*args, **kwargs)


def _under_autocast(model: PreTrainedModel, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    device = model.device.type
    if torch.is_autocast_enabled(device) or not any(it.dtype == torch.bfloat16 for it in model.parameters()):
        return forward(*args, **kwargs)
    with torch.autocast(device, torch.bfloat16):
        return forward(*args, **kwargs)
