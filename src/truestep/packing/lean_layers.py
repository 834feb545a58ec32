"""The commonest layers with backward passes by hand, which go over memory less often and keep less of it.

Inputs are [tokens, width]. Those that add to their weights' gradients in place keep the weights as attributes, since
under activation checkpointing a saved tensor comes back as another object.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable
from torch.nn import functional

from truestep.packing.in_place import add_product_to_gradient, own_gradient
from truestep.packing.products import linear


class Embedding(Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight, ctx.padding = weight, padding
        return functional.embedding(ids, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        (ids,) = ctx.saved_tensors
        if ctx.padding is not None:
            grad = grad.masked_fill((ids == ctx.padding)[..., None], 0)
        total, rows = own_gradient(ctx.weight), grad.reshape(ids.numel(), grad.shape[-1])
        if total.is_cuda:  # each of the two adds in a fixed order on only one kind of device
            total.index_put_((ids.flatten(),), rows, accumulate=True)
        else:
            total.index_add_(0, ids.flatten(), rows)
        return None, None, None


class Linear(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(*([rows] if weight.requires_grad else []))
        ctx.weight = weight
        return linear(rows, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wants_rows, wants_weight, wants_bias = ctx.needs_input_grad
        if wants_weight:
            add_product_to_gradient(ctx.weight, grad.T, ctx.saved_tensors[0])
        return linear(grad, ctx.weight.T) if wants_rows else None, None, grad.sum(dim=0) if wants_bias else None


class RMSNorm(Function):
    """Zhang and Sennrich 2019."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = rows.norm(dim=1, keepdim=True).square_().div_(rows.shape[1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(rows, weight, scale)
        return (rows * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """It is LayerNorm's, which is one fused pass, at a mean of 0 and less the term that comes from the mean."""
        rows, weight, scale = ctx.saved_tensors
        grad_rows, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad,
            rows,
            weight.shape,
            torch.zeros_like(scale),
            scale,
            weight,
            None,
            [True, ctx.needs_input_grad[1], False],
        )
        return grad_rows.add_((grad @ weight)[:, None] * scale / len(weight)), grad_weight, None


class SwiGLU(Function):
    """Shazeer 2020: `down(silu(gate(x)) * up(x))`. Of its four wide tensors, two are kept."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        gates, values = linear(rows, gate), linear(rows, up)
        ctx.save_for_backward(rows, gates, values)
        ctx.weights = gate, up, down
        return linear(functional.silu(gates).mul_(values), down)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, gates, values), (gate, up, down) = ctx.saved_tensors, ctx.weights
        opened = functional.silu(gates)
        add_product_to_gradient(down, grad.T, opened * values)
        grad_inner = linear(grad, down.T)
        grad_values = opened.mul_(grad_inner)
        grad_gates = torch.ops.aten.silu_backward(grad_inner.mul_(values), gates)
        add_product_to_gradient(gate, grad_gates.T, rows)
        add_product_to_gradient(up, grad_values.T, rows)
        return linear(grad_gates, gate.T).add_(linear(grad_values, up.T)), None, None, None
