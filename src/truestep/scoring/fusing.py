"""Puts fused layers in the place of a model's modules, while a micro-batch runs.

A fused layer is set on the instance, and leaves to the module any call that it does not expect. Rotary positions
are a function in the family's file, and not a module, so there the file's name for it is rebound.
"""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from truestep.models.casts import autocast_dtype, compute_dtype
from truestep.models.frozen import CompactLinear
from truestep.models.modes import in_mode, overriding
from truestep.randomness import isolated
from truestep.scoring import fused_layers, recognising
from truestep.scoring.hooks import KINDS, is_users, table_of
from truestep.scoring.in_place import FusedForward, can_add_in_place, is_plain, is_unaltered

FusedLayer = Callable[[Any, Tensor], Tensor | None]
"""Computes a module's output for an input, or None where it cannot."""

_ROTARY = "apply_rotary_pos_emb"


class Measured(NamedTuple):
    fused_layer: FusedLayer
    structure: list[Any] | None = None
    """The module's `_structure` when it was measured, or None if the layer looks at it anew in each call."""


@dataclass(frozen=True)
class FusedLayers:
    modules: dict[nn.Module, Measured] = field(default_factory=dict)
    rotaries: dict[ModuleType, Callable[..., Any]] = field(default_factory=dict)
    """By a family's file, its own function for rotary positions."""


def find_fused_layers(model: nn.Module, before_products: Collection[nn.Module] = ()) -> FusedLayers:
    """Find the modules to fuse. Norms `before_products` may output autocast's dtype, as it would be cast anyway."""
    files = {sys.modules.get(type(module).__module__) for module in model.modules()}
    rotaries = {file: vars(file)[_ROTARY] for file in files if file and _ROTARY in vars(file)}
    with torch.no_grad(), in_mode(model, training=True), isolated(torch.device("cpu")):
        found = {it: _measured(it, it in before_products) for it in model.modules()}
        return FusedLayers(
            {module: measured for module, measured in found.items() if measured},
            {file: function for file, function in rotaries.items() if recognising.is_rotary(function)},
        )


def fused_matrix_layers(model: nn.Module) -> FusedLayers:
    """Fuse only embeddings and linear layers, with or without LoRA. Those suit a model of any kind."""
    with torch.no_grad(), isolated(torch.device("cpu")):
        return FusedLayers({it: Measured(layer) for it in model.modules() if (layer := _by_type(it))})


@contextmanager
def using_fused_layers(fused: FusedLayers) -> Iterator[None]:
    """Swap the fused layers in, except where a module has changed since or a bypassed part has a hook."""
    if any(is_users(hook) for kind in KINDS for hook in table_of(None, kind).values()):  # then every part has one
        fused = FusedLayers()
    unpatched = [(file, own) for file, own in fused.rotaries.items() if vars(file)[_ROTARY] is own]
    with ExitStack() as stack, overriding((file, _ROTARY, partial(_rotary, own)) for file, own in unpatched):
        for module, (fused_layer, structure) in fused.modules.items():
            if "forward" not in vars(module) and (structure is None or structure == _structure(module)):
                vars(module)["forward"] = FusedForward(_forward, module, fused_layer)
                stack.callback(vars(module).pop, "forward")
        yield


def _by_type(module: nn.Module) -> FusedLayer | None:
    if type(module) is nn.Embedding:
        return _embedding
    if type(module) in (nn.Linear, CompactLinear, Conv1D):
        return _linear
    return _lora if recognising.is_lora(module) else None


def _measured(module: nn.Module, is_before_a_product: bool) -> Measured | None:
    if fused_layer := _by_type(module):
        return Measured(fused_layer)
    if not all(map(is_unaltered, module.children())):
        return None
    if (offset := recognising.rms_norm_offset(module)) is not None:
        return Measured(partial(_rms_norm, offset, is_before_a_product), _structure(module))
    if activation := recognising.gate_activation(module):
        return Measured(partial(_gated_block, activation), _structure(module))
    return None


def _structure(module: nn.Module) -> list[Any]:
    """Describe the code, plain settings and hooks of a module and of the parts that its fused layer bypasses."""

    def settings(part: nn.Module) -> dict[str, Any]:
        plain = {name: it for name, it in vars(part).items() if isinstance(it, int | float | str) or callable(it)}
        return {name: id(it) if callable(it) else it for name, it in plain.items() if name != "training"}

    parts = recognising.passed_by(module)
    return [list(map(is_unaltered, parts)), *((type(part).forward, settings(part)) for part in [module, *parts])]


def _forward(module: nn.Module, fused_layer: FusedLayer, *inputs: Any, **named: Any) -> Any:
    is_usual = len(inputs) == 1 and not named and type(inputs[0]) is Tensor and inputs[0].numel()
    output = fused_layer(module, inputs[0]) if is_usual else None
    return type(module).forward(module, *inputs, **named) if output is None else output


class _WithoutBackward:
    """Takes the place of autograd's context, and keeps nothing beyond the call."""

    def save_for_backward(self, *_: object) -> None:
        pass


def _apply(function: type[torch.autograd.Function], *inputs: Any) -> Any:
    """Go around autograd where there are no gradients. In decoding, it would cost as much as a small layer."""
    return function.apply(*inputs) if torch.is_grad_enabled() else function.forward(_WithoutBackward(), *inputs)


def _embedding(table: nn.Embedding, ids: Tensor) -> Tensor | None:
    if table.sparse or table.max_norm or table.scale_grad_by_freq or not can_add_in_place(table.weight):
        return None
    return fused_layers.Embedding.apply(ids, table.weight, table.padding_idx)


def _linear(layer: nn.Linear, states: Tensor) -> Tensor | None:
    if not _can_multiply(states, weight := layer.weight):
        return None
    output = _apply(fused_layers.Linear, _rows_for_a_product(states), weight, layer.bias, type(layer) is Conv1D)
    return output.view(*states.shape[:-1], -1)


def _lora(layer: Any, states: Tensor) -> Tensor | None:
    if (name := recognising.only_adapter(layer)) is None:
        return None
    base, down, up, dropout = layer.base_layer, layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    if not all(is_plain(it, nn.Linear) and _can_multiply(states, it.weight) for it in (base, down, up)):
        return None
    if any(it.requires_grad for it in base.parameters()) or down.bias is not None or up.bias is not None:
        return None
    rows = _rows_for_a_product(states)
    kept = None if (dropped := dropout(rows)) is rows else dropped
    frozen = fused_layers.Matrix(base.weight), base.bias
    output = _apply(fused_layers.LowRankLinear, rows, kept, down.weight, up.weight, layer.scaling[name], *frozen)
    return output.view(*states.shape[:-1], -1)


def _rms_norm(offset: int, is_before_a_product: bool, norm: Any, states: Tensor) -> Tensor | None:
    weight = norm.weight
    if type(weight) is not nn.Parameter or weight.shape != states.shape[-1:] or states.dtype == torch.float64:
        return None
    if weight.dtype != states.dtype and not autocast_dtype(states.device):  # families differ in what type they give
        return None
    dtype = compute_dtype(states) if is_before_a_product else states.dtype
    rows = states.reshape(-1, states.shape[-1])
    return _apply(fused_layers.RMSNorm, rows, weight, offset, recognising.epsilon_of(norm), dtype).view(states.shape)


def _gated_block(activation: str, block: Any, states: Tensor) -> Tensor | None:
    gates, values, down = block.gate_proj(states), block.up_proj(states), block.down_proj
    is_plain_product = is_plain(down, nn.Linear) and down.bias is None and _can_multiply(gates, down.weight)
    weight = down.weight if is_plain_product and gates.dtype == compute_dtype(gates) else None
    output = _apply(fused_layers.Gate, gates.flatten(0, -2), values.flatten(0, -2), weight, activation)
    output = output.view(*states.shape[:-1], -1)
    return down(output) if weight is None else output


def _rotary(own: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
    """Fuse rotary positions on [batch, heads, tokens, width], with cosines and sines of [batch or 1, tokens, width]."""
    if named or [getattr(it, "ndim", 0) for it in inputs] != [4, 4, 3, 3]:
        return own(*inputs, **named)
    query, key, cos, sin = inputs
    batch, _, length, width = query.shape
    is_whole_width = cos.shape[1:] == key.shape[2:] == (length, width)
    if not (is_whole_width and query.dtype == key.dtype != torch.float64) or cos.requires_grad:
        return own(*inputs)
    by_token = [it.transpose(1, 2) for it in (query, key)] + [it.expand(batch, -1, -1) for it in (cos, sin)]
    rotated = _apply(fused_layers.Rotary, *(it.flatten(0, 1) for it in by_token), compute_dtype(query))
    return tuple(it.view(batch, length, -1, width).transpose(1, 2) for it in rotated)


def _can_multiply(states: Tensor, weight: Tensor) -> bool:
    if type(weight) is not nn.Parameter:
        return False
    return weight.dtype == states.dtype or compute_dtype(weight) == compute_dtype(states)


def _rows_for_a_product(states: Tensor) -> Tensor:
    rows, dtype = states.reshape(-1, states.shape[-1]), compute_dtype(states)
    return rows if rows.dtype == dtype else rows.to(dtype)
