"""A plain linear head with its softmax, forward and backward by hand, so that whole logits never exist.

Each band of the vocabulary gives a few sums for each row, and those are merged as in an online softmax (Milakov and
Gimelshein 2018). The backward pass needs only a band's logits and the rows' normalisers.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from truestep.models.casts import cast, compute_dtype
from truestep.scoring.compiling import fused
from truestep.scoring.in_place import own_gradient
from truestep.scoring.products import add_product, linear
from truestep.scoring.scores import Detail, LogitTransform, Targets, TokenScores, slope, transformed


class Band(NamedTuple):
    columns: slice
    targets: Targets
    """The targets that lie in the band, each once, with tokens counted from its start."""


class Job(NamedTuple):
    transform: LogitTransform
    bands: list[Band]
    detail: Detail
    bytes_kept: int
    """The most logits to keep for the backward pass. Any others are computed again."""
    adds_in_place: bool
    differentiates_entropy: bool


class LinearHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, job: Job) -> tuple[Tensor, ...]:
        transform, bands, detail, room, *_ = job
        ctx.job, ctx.weight, ctx.bias, ctx.kept, ctx.states_dtype = job, weight, bias, {}, states.dtype
        states = states.to(compute_dtype(weight))
        ctx.save_for_backward(states)
        sums, picked, wanted = [], [], (detail >= Detail.METRICS, detail >= Detail.COLLISIONS)
        for number, (band, weights) in enumerate(zip(bands, _by_band(job, states.dtype, weight, bias), strict=True)):
            raw = linear(states, *weights)
            sums.append(band_sums(raw, transform.scale, transform.cap, *wanted))
            picked.append(raw[band.targets])
            if (room := room - raw.nbytes) >= 0:
                ctx.kept[number] = raw
            del raw  # before the next band's are made
        ctx.rows, ctx.picked = torch.cat([band.targets.rows for band in bands]), transform(torch.cat(picked))
        by_band = [torch.stack(it) for it in zip(*sums, strict=True)]
        scores, ctx.top, ctx.mass = _merged(by_band, ctx.picked, ctx.rows, len(weight), detail)
        if job.differentiates_entropy:  # each row's mean of z - top under its softmax
            ctx.mean = ctx.mass.log() - torch.empty_like(ctx.mass).index_put_((ctx.rows,), scores.entropies)
        ctx.mark_non_differentiable(*scores[1 + job.differentiates_entropy :])
        ctx.set_materialize_grads(False)  # so that a loss which ignores the entropy pays nothing for it
        return tuple(scores)

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad_log_probs: Tensor | None, grad_entropies: Tensor | None, *_: None
    ) -> tuple[Tensor | None, ...]:
        """Add up the derivatives of each row's targets by its logits `z`.

        With `p = softmax(z)`, that of `log p[t]` is `onehot(t) - p`, and that of the entropy `-p * (z - p @ z)`.
        """
        (states,), weight, bias, rows = ctx.saved_tensors, ctx.weight, ctx.bias, ctx.rows
        transform, bands, _, _, adds_in_place, _ = ctx.job
        wants_states, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        grad_states = torch.zeros_like(states, dtype=torch.float32) if wants_states else None
        grad_weight = torch.zeros_like(weight) if wants_weight and not adds_in_place else None
        weights_total = own_gradient(weight) if adds_in_place else grad_weight
        grad_bias = torch.zeros_like(bias) if wants_bias else None

        grad_log_probs = torch.zeros_like(ctx.picked) if grad_log_probs is None else grad_log_probs
        factors, tilts = -torch.zeros_like(ctx.mass).index_add_(0, rows, grad_log_probs) / ctx.mass, None
        below_top, of_targets = ctx.picked - ctx.top[rows], factors[rows]
        if grad_entropies is not None:
            tilts = -torch.zeros_like(ctx.mass).index_add_(0, rows, grad_entropies) / ctx.mass
            factors = factors - tilts * ctx.mean
            of_targets = factors[rows] + tilts[rows] * below_top
        # At a target the two terms nearly cancel, so they are added before anything is rounded to half precision.
        at_targets = torch.addcmul(grad_log_probs, below_top.exp(), of_targets)
        at_targets = (at_targets * slope(ctx.picked, transform.scale, transform.cap)).to(states.dtype)
        parts = at_targets.split([len(band.targets.rows) for band in bands])
        for number, (its_weight, its_bias) in enumerate(_by_band(ctx.job, states.dtype, weight, bias)):
            if (raw := ctx.kept.pop(number, None)) is None:
                raw = linear(states, its_weight, its_bias)
            [grad], band = band_gradient(raw, ctx.top, factors, tilts, transform.scale, transform.cap), bands[number]
            del raw
            grad.index_put_(band.targets, parts[number])
            if grad_states is not None:
                grad_states += linear(grad, its_weight.T)
            if weights_total is not None:
                add_product(weights_total[band.columns], grad.T, states)
            if grad_bias is not None:
                grad_bias[band.columns] = grad.sum(dim=0)
            del grad
        return grad_states, grad_weight, grad_bias, None


@fused(by_rows=True)
def band_sums(raw: Tensor, scale: float, cap: float | None, metrics: bool, collisions: bool) -> list[Tensor]:
    """Compute for each row of a band its top logit and, with `z` the logits less that, the sum of exp(z).

    The metrics add the sums of z exp(z) and of the logits, and the collisions that of exp(2z).
    """
    logits = transformed(raw, scale, cap)
    top = logits.amax(dim=-1).clamp_(min=-1e30)  # a whole band may be ruled out
    if not metrics:
        return [top, _less(logits, top, raw).exp_().sum(dim=-1)]
    total, below_top = logits.sum(dim=-1), _less(logits, top, raw)
    masses = below_top.exp()
    moment = below_top.clamp_(min=-1e30).mul_(masses).sum(dim=-1)  # or a ruled-out token would give 0 * -inf
    square_mass = [masses.square().sum(dim=-1)] if collisions else []
    return [top, masses.sum(dim=-1), moment, total, *square_mass]


@fused(by_rows=True)
def band_gradient(
    raw: Tensor, top: Tensor, factors: Tensor, tilts: Tensor | None, scale: float, cap: float | None
) -> list[Tensor]:
    """Compute the gradient of a band's raw logits except at targets: `exp(z) * (factors + tilts * z)`, z as above."""
    logits, factors = transformed(raw, scale, cap), factors[:, None]
    if tilts is not None:
        factors = factors + tilts[:, None] * (logits - top[:, None]).clamp_(min=-1e4)  # exp is 0 long before
    factors = factors * slope(logits, scale, cap)
    return [_less(logits, top, raw).exp_().mul_(factors).to(raw.dtype)]


def _less(logits: Tensor, top: Tensor, raw: Tensor) -> Tensor:
    """Subtract each row's top, in place unless the logits may be the operator's own input."""
    return logits - top[:, None] if raw.dtype == torch.float32 else logits.sub_(top[:, None])


def _by_band(job: Job, dtype: torch.dtype, weight: Tensor, bias: Tensor | None) -> list[tuple[Tensor, Tensor | None]]:
    widths = [band.columns.stop - band.columns.start for band in job.bands]
    biases = [None] * len(widths) if bias is None else cast(bias, dtype).split(widths)
    return list(zip(cast(weight, dtype).split(widths), biases, strict=True))


def _merged(
    sums: list[Tensor], picked: Tensor, rows: Tensor, vocabulary_size: int, detail: Detail
) -> tuple[TokenScores, Tensor, Tensor]:
    """Merge the bands' sums, each [bands, rows], into the targets' scores and each row's top logit and mass."""
    tops, masses, *more = sums
    top = tops.amax(dim=0)
    shares = (below_top := tops - top).exp()
    mass = (shares * masses).sum(dim=0)
    log_mass, from_top = mass.log(), picked - top[rows]
    scores = TokenScores(from_top - log_mass[rows], *picked.new_zeros(4, len(rows)))
    if detail >= Detail.METRICS:
        moment = (shares * more[0] + shares * below_top * masses).sum(dim=0)
        scores = scores._replace(
            entropies=(log_mass - moment / mass)[rows],
            mean_logits=more[1].sum(dim=0)[rows] / vocabulary_size,
            is_top=from_top >= -1e-6 * picked.abs(),  # a compiled kernel may round a soft cap otherwise
        )
    if detail >= Detail.COLLISIONS:
        scores = scores._replace(log_collisions=((shares.square() * more[2]).sum(0) / mass**2).log()[rows])
    return scores, top, mass
