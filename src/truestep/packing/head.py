"""The vocabulary head, run only where a token is trained and on a few rows at a time."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

LOGITS_PER_CHUNK = 2**24  # 64 MB in fp32
CHUNKS_KEPT = 3  # for the backward pass; the logits of the others are computed again


@dataclass(frozen=True)
class LogitTransform:
    """What a family does to its head's output: `cap * tanh(scale * x / cap)`, or just `scale * x`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, raw: Tensor) -> Tensor:
        if self.cap is not None:
            return raw.float().mul(self.scale / self.cap).tanh_() * self.cap
        return raw.float() if self.scale == 1 else raw.float() * self.scale

    def slope(self, logits: Tensor) -> Tensor | float:
        """The derivative, from the transform's output."""
        return self.scale if self.cap is None else logits.square().mul_(-self.scale / self.cap**2).add_(self.scale)


class Detail(IntEnum):
    """How many of the `TokenScores` are computed. The others are 0."""

    LOG_PROBS = 1
    METRICS = 2
    COLLISIONS = 3


class TokenScores(NamedTuple):
    """One entry for each trained token. Only `log_probs` carries a gradient."""

    log_probs: Tensor
    entropies: Tensor
    mean_logits: Tensor
    is_top: Tensor
    log_collisions: Tensor
    """The log of the chance that two draws give the same token."""

    @staticmethod
    def joined(parts: "list[TokenScores]") -> "TokenScores":
        return TokenScores(*map(torch.cat, zip(*parts, strict=True)))


class _Chunk(NamedTuple):
    rows: slice
    target_rows: Tensor
    """Counted from the chunk's first row. A row where sequences fork has several targets."""
    target_tokens: Tensor
    detail: Detail


@dataclass(frozen=True)
class Head:
    module: nn.Module
    transform: LogitTransform
    vocabulary_size: int

    def score(
        self, states: Tensor, places: NDArray[np.int64], tokens: NDArray[np.int32], detail: Detail = Detail.METRICS
    ) -> TokenScores:
        """How the model, in `states[places[i]]`, rates `tokens[i]` as the next token."""

        def on_device(array: NDArray[Any]) -> Tensor:
            return torch.as_tensor(array, dtype=torch.long, device=states.device)

        needed, rows = np.unique(places, return_inverse=True)
        by_row = np.argsort(rows, kind="stable")
        chunk_size = max(1, LOGITS_PER_CHUNK // self.vocabulary_size)
        starts = range(0, len(needed), chunk_size)
        chunks = [
            _Chunk(
                slice(start, start + chunk_size), on_device(rows[targets] - start), on_device(tokens[targets]), detail
            )
            for start, targets in zip(starts, np.split(by_row, np.searchsorted(rows[by_row], starts[1:])), strict=True)
        ]
        states = states.index_select(0, on_device(needed))
        scores = self._as_linear(states, chunks) if _is_plain_linear(self.module) else self._as_module(states, chunks)
        as_given = on_device(np.argsort(by_row))
        return TokenScores(*(values[as_given] for values in scores))

    def _as_module(self, states: Tensor, chunks: list[_Chunk]) -> TokenScores:
        def score(rows: Tensor, chunk: _Chunk) -> TokenScores:
            return _score(self.transform(self.module(rows[None])[0]), chunk)

        return TokenScores.joined([checkpoint(score, states[c.rows], c, use_reentrant=False) for c in chunks])

    def _as_linear(self, states: Tensor, chunks: list[_Chunk]) -> TokenScores:
        weight, bias = self.module.weight, self.module.bias
        kept = CHUNKS_KEPT if torch.is_grad_enabled() else 0
        return TokenScores(*_LinearHead.apply(states, weight, bias, self.transform, chunks, kept))


def _is_plain_linear(module: nn.Module) -> bool:
    is_altered = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return type(module) is nn.Linear and type(module.weight) is nn.Parameter and not is_altered


def _score(logits: Tensor, chunk: _Chunk) -> TokenScores:
    rows, tokens = chunk.target_rows, chunk.target_tokens
    log_probs = logits.log_softmax(dim=-1)
    scores = TokenScores(log_probs[rows, tokens], *logits.new_zeros(4, len(rows)))
    with torch.no_grad():
        if chunk.detail >= Detail.METRICS:
            scores = scores._replace(
                entropies=-log_probs.exp().mul_(log_probs).nansum(dim=-1)[rows],  # a ruled-out token gives 0 * -inf
                mean_logits=logits.mean(dim=-1)[rows],
                is_top=logits[rows, tokens] == logits.amax(dim=-1)[rows],
            )
        if chunk.detail >= Detail.COLLISIONS:
            scores = scores._replace(log_collisions=(2 * log_probs).logsumexp(dim=-1)[rows])
    return scores


class _LinearHead(torch.autograd.Function):
    """The common case by hand. Autograd would make a whole weight gradient for every chunk; this adds into one."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        transform: LogitTransform,
        chunks: list[_Chunk],
        kept: int,
    ) -> tuple[Tensor, ...]:
        device = states.device.type
        ctx.dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        ctx.transform, ctx.chunks, ctx.kept = transform, chunks, {}
        ctx.save_for_backward(states, weight, bias)
        states, weight, bias = _cast(ctx.dtype, states, weight, bias)
        parts = []
        for number, chunk in enumerate(chunks):
            logits = transform(functional.linear(states[chunk.rows], weight, bias))
            parts.append(_score(logits, chunk))
            if number < kept:
                ctx.kept[number] = logits
            del logits
        scores = TokenScores.joined(parts)
        ctx.mark_non_differentiable(*scores[1:])
        return tuple(scores)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_log_probs: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        grads = [
            torch.zeros_like(t) if needed else None for t, needed in zip(inputs, ctx.needs_input_grad, strict=False)
        ]
        grad_states, grad_weight, grad_bias = grads
        states, weight, bias = _cast(ctx.dtype, *inputs)
        per_chunk = grad_log_probs.split([len(chunk.target_rows) for chunk in ctx.chunks])
        for number, (chunk, grad_targets) in enumerate(zip(ctx.chunks, per_chunk, strict=True)):
            rows = states[chunk.rows]
            logits = (
                ctx.kept.pop(number) if number in ctx.kept else ctx.transform(functional.linear(rows, weight, bias))
            )
            grad_raw = _grad_of_raw_logits(logits, chunk, grad_targets, ctx.transform).to(ctx.dtype)
            if grad_states is not None:
                grad_states[chunk.rows] = grad_raw @ weight
            if grad_weight is not None:
                _add_product(grad_weight, grad_raw.T, rows)
            if grad_bias is not None:
                grad_bias += grad_raw.sum(dim=0)
            del logits, grad_raw
        return *grads, None, None, None


def _cast(dtype: torch.dtype, *tensors: Any) -> list[Any]:
    return [None if tensor is None else tensor.to(dtype) for tensor in tensors]


def _grad_of_raw_logits(logits: Tensor, chunk: _Chunk, grad_targets: Tensor, transform: LogitTransform) -> Tensor:
    """The derivative of `log_softmax(z)[t]` by `z` is `onehot(t) - softmax(z)`; a row adds up its targets'."""
    row_totals = grad_targets.new_zeros(len(logits)).index_add_(0, chunk.target_rows, grad_targets)
    grad = logits.softmax(dim=-1).mul_(-row_totals[:, None])
    grad.index_put_((chunk.target_rows, chunk.target_tokens), grad_targets, accumulate=True)
    return grad if transform == LogitTransform() else grad.mul_(transform.slope(logits))


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
        return
    # Under autocast the product has another type, so it needs room of its own, a slice at a time.
    size = max(1, LOGITS_PER_CHUNK // right.shape[1])
    for total_slice, left_slice in zip(total.split(size), left.split(size), strict=True):
        total_slice += left_slice @ right
