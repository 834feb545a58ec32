"""Measures what a module computes, to see whether a fused layer does the same. No family is known by name.

A copy of the module is run with small random weights, in fp32 on the CPU and in training mode. So the verdict does not
depend on the model's device, precision, adapter or sharding, and dropout shows.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from truestep.scoring import fused_ops
from truestep.scoring.in_place import is_unaltered

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_WIDTH = 8


def epsilon_of(module: nn.Module) -> Any:
    settings = vars(module)
    return settings.get("variance_epsilon", settings.get("eps"))


def passed_by(module: nn.Module) -> list[nn.Module]:
    """List the parts of a norm or a gated block that a fused layer would not call."""
    return [part for name, child in module.named_children() if name not in PROJECTIONS for part in child.modules()]


def rms_norm_offset(module: nn.Module) -> int | None:
    """Measure what an RMS norm adds to its weight: 0, or 1 as in Gemma. Return None for any other module."""
    own, epsilon = module._parameters.get("weight"), epsilon_of(module)
    if not isinstance(epsilon, float) or own is None or own.ndim != 1 or len(list(module.parameters())) != 1:
        return None
    weight = torch.randn(own.shape)
    rows, forward = _rows(len(weight)), _forward_with(module, weight=weight)
    for offset in (0, 1):
        if _gives(forward, [rows], fused_ops.rms_norm(rows[0], weight, offset, epsilon, torch.float32)[0][None]):
            return offset
    return None


def gate_activation(module: nn.Module) -> str | None:
    """Name the activation of a block `down(activation(gate(x)) * up(x))`. Return None for any other module."""
    if not module._modules.keys() >= set(PROJECTIONS) or module._parameters:
        return None
    if any(list(part.parameters()) or not is_unaltered(part) for part in passed_by(module)):
        return None
    gate, up, down = (nn.Linear(_WIDTH, _WIDTH) for _ in PROJECTIONS)
    rows, forward = _rows(_WIDTH), _forward_with(module, gate_proj=gate, up_proj=up, down_proj=down)
    for activation in fused_ops.ACTIVATIONS:
        if _gives(forward, [rows], down(fused_ops.gate(gate(rows), up(rows), activation)[0])):
            return activation
    return None


def only_adapter(module: Any) -> str | None:
    """Name the one adapter that a LoRA layer applies now, if that is of the plain kind."""
    if module.disable_adapters or module.merged or module.lora_variant or len(module.active_adapters) != 1:
        return None
    return name if (name := module.active_adapters[0]) in module.lora_A else None


def is_lora(module: Any) -> bool:
    """Tell whether the module computes `base(x) + scale * up(down(x))`, besides its dropout."""
    if not type(module).__module__.startswith("peft.") or not {"base_layer", "lora_A"} <= module._modules.keys():
        return False
    if not hasattr(module, "lora_variant") or (name := only_adapter(module)) is None:
        return False
    base, down, up = (nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in range(3))
    parts = {"lora_A": down, "lora_B": up, "lora_dropout": nn.Identity()}
    forward = _forward_with(module, base_layer=base, **{key: nn.ModuleDict({name: it}) for key, it in parts.items()})
    rows = _rows(_WIDTH)
    return _gives(forward, [rows], base(rows) + module.scaling[name] * up(down(rows)))


def is_rotary(function: Callable[..., Any]) -> bool:
    """Tell whether a family's function of queries, keys, cosines and sines pairs the halves of each head."""
    query, key, cos, sin = torch.randn(3, 4, _WIDTH), torch.randn(3, 2, _WIDTH), *torch.randn(2, 3, _WIDTH)
    inputs = [query.transpose(0, 1)[None], key.transpose(0, 1)[None], cos[None], sin[None]]
    expected = torch.cat(fused_ops.rotate(query, key, cos, sin, torch.float32, False), dim=1).transpose(0, 1)[None]
    return _gives(lambda *given: torch.cat(function(*given), dim=1), inputs, expected)


@contextmanager
def norms_before_products(model: nn.Module) -> Iterator[set[nn.Module]]:
    """Collect, from forward passes, the norms whose output goes straight into a linear layer."""
    found: set[nn.Module] = set()
    outputs: list[tuple[nn.Module, Any]] = []

    def see_input(_: nn.Module, inputs: tuple[Any, ...]) -> None:
        found.update(norm for norm, output in outputs[-2:] if inputs and inputs[0] is output)

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Linear):
                hooks.enter_context(module.register_forward_pre_hook(see_input))
            elif epsilon_of(module) is not None:
                hooks.enter_context(module.register_forward_hook(lambda it, _, output: outputs.append((it, output))))
        yield found


def _rows(width: int) -> Tensor:
    """Draw inputs small enough to show an epsilon, and large enough to show a clamp."""
    return torch.randn(1, 3, width) * torch.tensor([[1e-3], [1.0], [1e4]])


def _forward_with(module: nn.Module, **replaced: Any) -> Callable[..., Any]:
    """Return the module's `forward` with other parts or weights, and without its own hooks."""
    clone = copy.copy(module)
    clone._modules = {name: replaced.get(name, it) for name, it in module._modules.items()}
    clone._parameters = {name: replaced.get(name, it) for name, it in module._parameters.items()}
    return lambda *inputs: type(module).forward(clone, *inputs)


def _gives(function: Callable[..., Any], inputs: list[Tensor], expected: Tensor) -> bool:
    try:
        found = function(*inputs)
        errors = (found - expected).norm(dim=-1)
        return found.shape == expected.shape and bool((errors < 1e-5 * expected.norm(dim=-1)).all())
    except Exception:  # it takes other inputs, or gives other outputs
        return False
