"""Fused layers: the commonest layers with backward passes by hand, which go over memory less and keep less of it.

Inputs are [tokens, width], in the type to compute in. A layer that may add to its weight's gradient in place keeps the
weight as an attribute, since under activation checkpointing a saved tensor comes back as another object.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable
from torch.nn import functional

from truestep.models.casts import cast
from truestep.scoring import fused_ops
from truestep.scoring.in_place import add_product_to_gradient, can_add_in_place, own_gradient
from truestep.scoring.products import linear


class Matrix(NamedTuple):
    """A linear layer's weight, and its three products."""

    weight: Tensor
    is_transposed: bool = False
    """Whether it is [inputs, outputs], as in GPT-2."""

    def forward(self, rows: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, bias = cast(self.weight, rows.dtype), None if bias is None else cast(bias, rows.dtype)
        return linear(rows, weight.T if self.is_transposed else weight, bias)

    def backward(self, grad: Tensor) -> Tensor:
        weight = cast(self.weight, grad.dtype)
        return linear(grad, weight if self.is_transposed else weight.T)

    def gradient(self, grad: Tensor, rows: Tensor) -> Tensor | None:
        """Return the weight's gradient, or add it to `weight.grad` and return None."""
        left, right = (rows.T, grad) if self.is_transposed else (grad.T, rows)
        if not can_add_in_place(self.weight):
            return left @ right
        add_product_to_gradient(self.weight, left, right)
        return None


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
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None)
        ctx.matrix = Matrix(weight, is_transposed)
        return ctx.matrix.forward(rows, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wants_rows, wants_weight, wants_bias, _ = ctx.needs_input_grad
        return (
            ctx.matrix.backward(grad) if wants_rows else None,
            ctx.matrix.gradient(grad, *ctx.saved_tensors) if wants_weight else None,
            grad.sum(dim=0) if wants_bias else None,
            None,
        )


class LowRankLinear(Function):
    """A frozen linear layer with a LoRA adapter (Hu et al. 2021): `base(rows) + scale * up(down(kept))`.

    `kept` is the rows after the adapter's dropout, or None where there is none.
    """

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        kept: Tensor | None,
        down: Tensor,
        up: Tensor,
        scale: float,
        base: Matrix,
        bias: Tensor | None,
    ) -> Tensor:
        ctx.base, ctx.down, ctx.up, ctx.scale, ctx.has_dropout = base, Matrix(down), Matrix(up), scale, kept is not None
        kept = rows if kept is None else kept
        narrow = ctx.down.forward(kept).mul_(scale)
        ctx.save_for_backward(kept, narrow)
        return base.forward(rows, bias).addmm_(narrow, cast(up, rows.dtype).T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (kept, narrow), (wants_rows, _, wants_down, wants_up) = ctx.saved_tensors, ctx.needs_input_grad[:4]
        grad_narrow = ctx.up.backward(grad).mul_(ctx.scale)
        grad_rows, grad_kept = ctx.base.backward(grad) if wants_rows else None, None
        if grad_rows is not None and ctx.has_dropout:
            grad_kept = ctx.down.backward(grad_narrow)
        elif grad_rows is not None:
            grad_rows.addmm_(grad_narrow, cast(ctx.down.weight, grad.dtype))
        grad_down = ctx.down.gradient(grad_narrow, kept) if wants_down else None
        grad_up = ctx.up.gradient(grad, narrow) if wants_up else None
        return grad_rows, grad_kept, grad_down, grad_up, None, None, None


class RMSNorm(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, offset: int, epsilon: float, dtype: torch.dtype) -> Tensor:
        output, scale = fused_ops.rms_norm(rows, weight, offset, epsilon, dtype)
        ctx.save_for_backward(rows, scale, weight)
        ctx.offset = offset
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, scale, weight), wants_weight = ctx.saved_tensors, ctx.needs_input_grad[1]
        gradients = fused_ops.rms_norm_backward(grad.contiguous(), rows, scale, weight, ctx.offset, wants_weight)
        return gradients[0], gradients[1] if wants_weight else None, None, None, None


class Gate(Function):
    """`activation(gates) * values`, and then a linear layer if its weight is given. Only the two inputs are kept."""

    @staticmethod
    def forward(ctx: Any, gates: Tensor, values: Tensor, weight: Tensor | None, activation: str) -> Tensor:
        ctx.save_for_backward(gates, values)
        ctx.matrix, ctx.activation = None if weight is None else Matrix(weight), activation
        [gated] = fused_ops.gate(gates, values, activation)
        return ctx.matrix.forward(gated) if ctx.matrix else gated

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_gated, wants_weight = ctx.matrix.backward(grad) if ctx.matrix else grad, ctx.needs_input_grad[2]
        gates, values = ctx.saved_tensors
        grad_gates, grad_values, *gated = fused_ops.gate_backward(
            grad_gated.contiguous(), gates, values, ctx.activation, wants_weight
        )
        return grad_gates, grad_values, ctx.matrix.gradient(grad, *gated) if wants_weight else None, None


class Rotary(Function):
    """Rotary positions on queries and keys, which are [tokens, heads, width]."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        ctx.dtype = query.dtype
        return tuple(fused_ops.rotate(query, key, cos, sin, dtype, False))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_query: Tensor, grad_key: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        gradients = fused_ops.rotate(grad_query.contiguous(), grad_key.contiguous(), cos, sin, ctx.dtype, True)
        return *gradients, None, None, None
