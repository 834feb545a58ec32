"""A plain linear head with its divergence from a teacher, forward and backward by hand, a chunk of rows at a time.

The weight of each row in the loss is known beforehand. So a chunk's gradient is made at once, while its logits are at
hand, and the backward pass only scales it. That takes each product with a head once, and keeps at most one chunk.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from truestep.models.casts import cast, compute_dtype
from truestep.models.devices import is_a_gpu
from truestep.scoring.compiling import Kernel, fused
from truestep.scoring.in_place import own_gradient
from truestep.scoring.products import add_product, linear
from truestep.scoring.scores import LogitTransform, slope, transformed

_LOGITS_IN_A_CPU_CACHE = 2**18
_LOGITS_UNCOMPILED = 2**24  # on a GPU, where they have several temporaries in fp32
_LEAST_LOG_PROB = -1e30  # in place of -inf, or else a token that is ruled out would give 0 * inf


class Job(NamedTuple):
    chunks: list[slice]
    teachers_raw: Callable[[slice], Tensor]
    """Computes the output of the teacher's head for a chunk of rows."""
    transforms: tuple[LogitTransform, LogitTransform]
    """The student's and the teacher's, each with the temperature."""
    beta: float
    width: int
    """How many of the first tokens are compared."""
    differentiates: bool
    adds_in_place: bool
    """Whether the weight's gradient may go straight into its `grad`."""


class LinearDivergence(torch.autograd.Function):
    """Gives the sum of the rows' divergences under their `factors`, and the student's entropy in each row."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, factors: Tensor, job: Job
    ) -> tuple[Tensor, ...]:
        wants_states, wants_weight, wants_bias = (job.differentiates and it for it in ctx.needs_input_grad[:3])
        # A single chunk's product can wait for its scale, which spares a second tensor of the weight's size.
        waits, ctx.weight, ctx.waiting = wants_weight and job.adds_in_place and len(job.chunks) == 1, weight, None
        ctx.gradients = grad_states, grad_weight, grad_bias = [
            torch.zeros_like(it, dtype=torch.float32) if it is not None and is_wanted else None
            for it, is_wanted in ((states, wants_states), (weight, wants_weight and not waits), (bias, wants_bias))
        ]
        dtype, width = compute_dtype(weight), job.width
        weight, bias = cast(weight, dtype)[:width], None if bias is None else cast(bias, dtype)[:width]
        sums = factors.new_empty(len(states), 2)
        for chunk in job.chunks:
            rows = states[chunk].to(dtype)
            raw = linear(rows, weight, bias)
            sums[chunk], grad = _of_a_chunk(raw, job.teachers_raw(chunk), factors[chunk], job)
            if grad_states is not None:
                grad_states[chunk] = linear(grad, weight.T)
            if waits:
                ctx.waiting = grad, rows
            elif grad_weight is not None:
                add_product(grad_weight[:width], grad.T, rows)
            if grad_bias is not None:
                grad_bias[:width] += grad.sum(dim=0, dtype=torch.float32)
            del raw, grad  # before the next chunk's are made
        divergences, entropies = sums.unbind(dim=1)
        ctx.mark_non_differentiable(entropies)
        return (divergences * factors).sum(), entropies

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        if waiting := vars(ctx).pop("waiting"):
            grad, rows = waiting
            add_product(own_gradient(ctx.weight)[: grad.shape[1]], grad.T, rows * scale)
        gradients = vars(ctx).pop("gradients")  # so that autograd may keep them without a copy
        return *(None if it is None else it.mul_(scale) for it in gradients), None, None


def _of_a_chunk(raw: Tensor, teachers_raw: Tensor, factors: Tensor, job: Job) -> tuple[Tensor, Tensor]:
    """Run `row_divergences`. Uncompiled it takes a few rows at a time, and their gradient replaces `raw`."""
    ours, theirs = job.transforms
    settings = ours.scale, ours.cap, theirs.scale, theirs.cap, job.beta, job.differentiates
    if is_a_gpu(raw.device) and not Kernel.has_failed:
        found = row_divergences(raw, teachers_raw, factors, *settings)
        return found[0], found[-1]
    size, sums = max(1, (_LOGITS_IN_A_CPU_CACHE if raw.is_cpu else _LOGITS_UNCOMPILED) // job.width), []
    for some, teachers, its in zip(raw.split(size), teachers_raw.split(size), factors.split(size), strict=True):
        sums.append((found := row_divergences(some, teachers, its, *settings))[0])
        if job.differentiates:
            some.copy_(found[1])
    return torch.cat(sums), raw


@fused(by_rows=True)
def row_divergences(
    raw: Tensor,
    teachers_raw: Tensor,
    factors: Tensor,
    scale: float,
    cap: float | None,
    teachers_scale: float,
    teachers_cap: float | None,
    beta: float,
    differentiates: bool,
) -> list[Tensor]:
    """Compute each row's divergence and the student's entropy, and `factors` times the divergence's gradient by `raw`.

    With `q` the student's distribution and `p` the teacher's, the gradient of KL(p‖q) by the logits is `q - p`. That of
    KL(q‖m) is `q * (log(q / m) - KL(q‖m))`, for `m = p` and also for JSD's mixture, whose own part sums to a constant.
    """
    logits = transformed(raw, scale, cap)
    (q, log_q), (p, log_p) = _softmax(logits), _softmax(transformed(teachers_raw, teachers_scale, teachers_cap))
    entropies, factors = -(q * log_q).sum(dim=-1), factors[:, None]
    if beta == 0:
        divergences = log_p.sub_(log_q).mul_(p).sum(dim=-1)
        grad = q.sub_(p)
    else:
        log_m = log_p if beta == 1 else torch.logaddexp(log_q + math.log1p(-beta), log_p + math.log(beta))
        terms = log_q.sub_(log_m).mul_(q)
        divergences = terms.sum(dim=-1)
        grad = terms.addcmul_(q, -divergences[:, None])
        if beta < 1:
            divergences = (1 - beta) * divergences + beta * log_p.sub_(log_m).mul_(p).sum(dim=-1)
            factors = (1 - beta) * factors
    # As one tensor, or else the check of a compiled kernel would take the rounding of a small divergence for a fault.
    sums = torch.stack([divergences, entropies], dim=1)
    return [sums, grad.mul_(factors * slope(logits, scale, cap)).to(raw.dtype)] if differentiates else [sums]


def _softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the probabilities and their logs. On a CPU, `log_softmax` is off by 2e-5 at 50,000 tokens."""
    below_top = logits - logits.amax(dim=-1, keepdim=True)
    total = (masses := below_top.exp()).sum(dim=-1, keepdim=True)
    return masses.div_(total), below_top.sub_(total.log()).clamp_(min=_LEAST_LOG_PROB)
