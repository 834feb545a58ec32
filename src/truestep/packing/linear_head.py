"""A plain linear head with its softmax, forward and backward by hand, so that whole logits never exist.

Each band of the vocabulary gives a few sums for each row, and those are merged as in an online softmax (Milakov and
Gimelshein 2018). The backward pass needs only a band's logits and the rows' normalisers.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from truestep.packing.in_place import add_product, own_gradient
from truestep.packing.products import linear
from truestep.packing.scores import Detail, LogitTransform, Targets, TokenScores

LOGITS_KEPT = 2**26  # for the backward pass, 256 MB; any others are computed again


class Band(NamedTuple):
    columns: slice
    targets: Targets
    """Those that lie in the band, with tokens counted from its start."""


class Job(NamedTuple):
    transform: LogitTransform
    bands: list[Band]
    detail: Detail
    has_backward: bool
    adds_in_place: bool


class _Sums(NamedTuple):
    """For each row, over one band. With `z` the logits less `top`:"""

    top: Tensor
    mass: Tensor
    """Of exp(z)."""
    moment: Tensor
    """Of z exp(z)."""
    square_mass: Tensor
    logits: Tensor


class LinearHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, job: Job) -> tuple[Tensor, ...]:
        transform, bands, detail, has_backward, adds_in_place = job
        device = states.device.type
        ctx.dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        ctx.transform, ctx.bands, ctx.kept = transform, bands, {}
        ctx.owner = weight if adds_in_place else None
        ctx.save_for_backward(states, weight, bias)
        states, room = states.to(ctx.dtype), LOGITS_KEPT if has_backward else 0
        sums, picked = [], []
        for number, band in enumerate(bands):
            logits = transform(linear(states, *_band_of(band, ctx.dtype, weight, bias)))
            sums.append(_sums_of(logits, detail))
            picked.append(logits[band.targets])
            if (room := room - logits.numel()) >= 0:
                ctx.kept[number] = logits
        ctx.rows = torch.cat([band.targets.rows for band in bands])
        by_band = _Sums(*map(torch.stack, zip(*sums, strict=True)))
        scores, ctx.top, ctx.mass = _merged(by_band, torch.cat(picked), ctx.rows, len(weight), detail)
        ctx.mark_non_differentiable(*scores[1:])
        return tuple(scores)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_log_probs: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        """The derivative of `log_softmax(z)[t]` by `z` is `onehot(t) - softmax(z)`; a row adds up its targets'."""
        states, weight, bias = ctx.saved_tensors
        wants_states, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        grad_states = torch.zeros_like(states, dtype=torch.float32) if wants_states else None
        grad_weight = torch.zeros_like(weight) if wants_weight and ctx.owner is None else None
        weights_total = grad_weight if ctx.owner is None else own_gradient(ctx.owner)
        grad_bias = torch.zeros_like(bias) if wants_bias else None
        factors = -torch.zeros_like(ctx.mass).index_add_(0, ctx.rows, grad_log_probs).div_(ctx.mass)[:, None]
        by_band = grad_log_probs.split([len(band.targets.rows) for band in ctx.bands])
        states = states.to(ctx.dtype)
        for number, (band, grad_targets) in enumerate(zip(ctx.bands, by_band, strict=True)):
            its_weight, its_bias = _band_of(band, ctx.dtype, weight, bias)
            if (logits := ctx.kept.pop(number, None)) is None:
                logits = ctx.transform(linear(states, its_weight, its_bias))
            slope = ctx.transform.slope(logits)
            grad = logits.sub_(ctx.top[:, None]).exp_().mul_(factors).index_put_(band.targets, grad_targets, True)
            grad = (grad if ctx.transform == LogitTransform() else grad.mul_(slope)).to(ctx.dtype)
            if grad_states is not None:
                grad_states += linear(grad, its_weight.T)
            if weights_total is not None:
                add_product(weights_total[band.columns], grad.T, states)
            if grad_bias is not None:
                grad_bias[band.columns] = grad.sum(dim=0)
        return grad_states, grad_weight, grad_bias, None


def _band_of(band: Band, dtype: torch.dtype, *weights: Tensor | None) -> list[Any]:
    return [None if weight is None else weight[band.columns].to(dtype) for weight in weights]


def _sums_of(logits: Tensor, detail: Detail) -> _Sums:
    top = logits.amax(dim=-1).clamp_(min=-1e30)  # a whole band may be ruled out
    below_top, none = logits - top[:, None], torch.zeros_like(top)
    if detail < Detail.METRICS:
        return _Sums(top, below_top.exp_().sum(dim=-1), none, none, none)
    masses = below_top.exp()
    moment = below_top.mul_(masses).nansum(dim=-1)  # a ruled-out token gives 0 * -inf
    square_mass = masses.square().sum(dim=-1) if detail >= Detail.COLLISIONS else none
    return _Sums(top, masses.sum(dim=-1), moment, square_mass, logits.sum(dim=-1))


def _merged(
    bands: _Sums, picked: Tensor, rows: Tensor, vocabulary_size: int, detail: Detail
) -> tuple[TokenScores, Tensor, Tensor]:
    """From sums as [bands, rows]: the targets' scores, and each row's top logit and mass."""
    top = bands.top.amax(dim=0)
    shares = (below_top := bands.top - top).exp()
    mass = (shares * bands.mass).sum(dim=0)
    scores = TokenScores(picked - top[rows] - mass.log()[rows], *picked.new_zeros(4, len(rows)))
    if detail >= Detail.METRICS:
        moment = (shares * bands.moment + shares * below_top * bands.mass).sum(dim=0)
        scores = scores._replace(
            entropies=(mass.log() - moment / mass)[rows],
            mean_logits=bands.logits.sum(dim=0)[rows] / vocabulary_size,
            is_top=picked == top[rows],
        )
    if detail >= Detail.COLLISIONS:
        scores = scores._replace(log_collisions=((shares.square() * bands.square_mass).sum(0) / mass**2).log()[rows])
    return scores, top, mass
