"""Fused operators for what lies between a model's matrix products, forward and backward.

Inputs have tokens first. Temporaries are changed in place, which spares the uncompiled functions passes over memory.
"""

import torch
from torch import Tensor
from torch.nn import functional

from truestep.scoring.compiling import fused

ACTIVATIONS = ("silu", "tanh", "none")
"""SiLU, and GELU by its two approximations."""


@fused(by_rows=False)
def rms_norm(rows: Tensor, weight: Tensor, offset: int, epsilon: float, dtype: torch.dtype) -> list[Tensor]:
    """Return the normalised rows times `offset + weight`, and each row's scale (Zhang and Sennrich 2019)."""
    rows = rows.float()
    scale = torch.linalg.vector_norm(rows, dim=1, keepdim=True).square_().div_(rows.shape[1]).add_(epsilon).rsqrt_()
    return [(rows * scale).mul_(weight.float() + offset).to(dtype), scale]


@fused(by_rows=False)
def rms_norm_backward(
    grad: Tensor, rows: Tensor, scale: Tensor, weight: Tensor, offset: int, wants_weight: bool
) -> list[Tensor]:
    """Return the gradient of the rows, and that of the weight if it is wanted."""
    grad, unit = grad.float(), rows * scale
    aligned, gain = grad * unit, weight.float() + offset
    grad_weight = [aligned.sum(dim=0).to(weight.dtype)] if wants_weight else []
    along = aligned.mul_(gain).mean(dim=1, keepdim=True)
    return [unit.mul_(-along).addcmul_(grad, gain).mul_(scale).to(rows.dtype), *grad_weight]


@fused(by_rows=True)
def gate(gates: Tensor, values: Tensor, activation: str) -> list[Tensor]:
    """Return `activation(gates) * values` (Shazeer 2020, "GLU Variants Improve Transformer")."""
    return [_activated(gates, activation).mul_(values)]


@fused(by_rows=True)
def gate_backward(grad: Tensor, gates: Tensor, values: Tensor, activation: str, wants_output: bool) -> list[Tensor]:
    """Return the gradients of the gates and of the values, and the output once more if it is wanted."""
    opened = _activated(gates, activation)
    output = [opened * values] if wants_output else []
    if activation == "silu":
        grad_gates = torch.ops.aten.silu_backward(grad * values, gates)
    else:
        grad_gates = torch.ops.aten.gelu_backward(grad * values, gates, approximate=activation)
    return [grad_gates, opened.mul_(grad), *output]


@fused(by_rows=True)
def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, backward: bool) -> list[Tensor]:
    """Apply rotary positions to [tokens, heads, width], pairing the two halves of each head (Su et al. 2021).

    With `backward` it applies the transposed rotation, which takes the outputs' gradients to the inputs'.
    """
    cos, (first, second) = cos.float()[:, None], sin.float()[:, None].chunk(2, dim=2)
    signed_sin = torch.cat([second, -first] if backward else [-first, second], dim=2)

    def rotated(states: Tensor) -> Tensor:
        states = states.float()
        return states.roll(first.shape[2], dims=2).mul_(signed_sin).addcmul_(states, cos).to(dtype)

    return [rotated(query), rotated(key)]


def _activated(gates: Tensor, activation: str) -> Tensor:
    return functional.silu(gates) if activation == "silu" else functional.gelu(gates, approximate=activation)
