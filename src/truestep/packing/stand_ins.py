"""Which of a model's modules a lean layer stands in for.

A module qualifies by what it is measured to compute, not by its name. The stand-in is set on the instance, and only
while a micro-batch runs. All but the embedding's are for fp32 on a CPU.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truestep.models.modes import in_mode
from truestep.packing import lean_layers
from truestep.packing.in_place import can_add_in_place, is_plain, is_unaltered
from truestep.packing.products import suits_onednn
from truestep.randomness import isolated

StandIn = Callable[[Any, Tensor], Tensor | None]
"""Gives a module's output for an input, or None where it cannot."""


class Measured(NamedTuple):
    stand_in: StandIn
    make_up: list[Any]
    """Of the module when it was measured."""


def find_stand_ins(model: nn.Module, head: nn.Module) -> dict[nn.Module, Measured]:
    with torch.no_grad(), in_mode(model, training=True), isolated(torch.device("cpu")):  # so that dropout would show
        found = {module: _stand_in_for(module) for module in model.modules() if module is not head}
    return {module: Measured(stand_in, _make_up(module)) for module, stand_in in found.items() if stand_in}


@contextmanager
def standing_in(measured: Mapping[nn.Module, Measured]) -> Iterator[None]:
    """A module that has been changed since, or has a hook on a part that a stand-in would pass by, stays as it is."""
    modules = [
        module
        for module, (_, make_up) in measured.items()
        if "forward" not in vars(module) and all(map(is_unaltered, module.children())) and _make_up(module) == make_up
    ]
    try:
        for module in modules:
            vars(module)["forward"] = partial(_forward, module, measured[module].stand_in)
        yield
    finally:
        for module in modules:
            del module.forward


def _make_up(module: nn.Module) -> list[Any]:
    """The code and the plain settings of a module and its parts."""

    def settings(part: nn.Module) -> dict[str, Any]:
        plain = {name: it for name, it in vars(part).items() if isinstance(it, int | float | str) or callable(it)}
        return {name: id(it) if callable(it) else it for name, it in plain.items() if name != "training"}

    return [(type(part).forward, settings(part), getattr(part, "bias", None) is None) for part in module.modules()]


def _forward(module: nn.Module, stand_in: StandIn, *inputs: Any, **named: Any) -> Any:
    output = stand_in(module, inputs[0]) if len(inputs) == 1 and not named else None
    return type(module).forward(module, *inputs, **named) if output is None else output


def _stand_in_for(module: Any) -> StandIn | None:
    if type(module) is nn.Embedding:
        return _embedding
    if type(module) is nn.Linear:
        gains = module.weight.requires_grad or suits_onednn(module.weight)
        return _linear if module.weight.is_cpu and gains else None
    if isinstance(_epsilon(module), float) and getattr(getattr(module, "weight", None), "ndim", 0) == 1:
        return _rms_norm if _agrees(module, _rms_norm, len(module.weight)) else None
    if all(is_plain(it, nn.Linear) for it in _projections(module)) and len(list(module.parameters())) == 3:
        return _swiglu if _agrees(module, _swiglu, module.gate_proj.in_features) else None
    return None


def _agrees(module: nn.Module, stand_in: StandIn, width: int) -> bool:
    """On inputs small enough to show an epsilon, and large enough to show a clamp."""
    rows = torch.randn(1, 3, width) * torch.tensor([[1e-3], [1.0], [1e4]])
    if not all(map(is_unaltered, module.modules())) or (found := stand_in(module, rows)) is None:
        return False
    try:
        expected = module(rows)
        return found.shape == expected.shape and bool(((found - expected).norm(dim=2) < 1e-5 * found.norm(dim=2)).all())
    except Exception:  # it takes other inputs, or gives other outputs
        return False


def _embedding(table: nn.Embedding, ids: Tensor) -> Tensor | None:
    if table.sparse or table.max_norm or table.scale_grad_by_freq or not can_add_in_place(table.weight):
        return None
    return lean_layers.Embedding.apply(ids, table.weight, table.padding_idx)


def _linear(linear: nn.Linear, states: Tensor) -> Tensor | None:
    weight = linear.weight
    is_frozen = type(weight) is nn.Parameter and not weight.requires_grad and suits_onednn(weight)
    return _by_rows(lean_layers.Linear, states, weight, linear.bias) if is_frozen or can_add_in_place(weight) else None


def _rms_norm(norm: Any, states: Tensor) -> Tensor | None:
    weights = list(norm.parameters())
    if len(weights) != 1 or type(weights[0]) is not nn.Parameter or weights[0].dtype != torch.float32:
        return None
    return _by_rows(lean_layers.RMSNorm, states, weights[0], _epsilon(norm))


def _swiglu(block: nn.Module, states: Tensor) -> Tensor | None:
    if not all(type(it) is nn.Linear and can_add_in_place(it.weight) for it in _projections(block)):
        return None
    return _by_rows(lean_layers.SwiGLU, states, *(it.weight for it in _projections(block)))


def _by_rows(layer: Any, states: Tensor, weight: Tensor, *others: Any) -> Tensor | None:
    is_usual = states.dtype == torch.float32 and states.is_cpu and weight.is_cpu and states.numel()
    if not is_usual or states.shape[-1] != weight.shape[-1] or torch.is_autocast_enabled("cpu"):
        return None
    return layer.apply(states.reshape(-1, states.shape[-1]), weight, *others).view(*states.shape[:-1], -1)


def _epsilon(module: nn.Module) -> Any:
    return getattr(module, "variance_epsilon", getattr(module, "eps", None))


def _projections(module: nn.Module) -> list[Any]:
    return [getattr(module, name, None) for name in ("gate_proj", "up_proj", "down_proj")]
