"""One step computed in several variants, each compared with the first."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from truestep.engine.step import accumulate
from truestep.engine.totals import Totals
from truestep.models.modes import on_trial
from truestep.objective import MicroBatch, Objective
from truestep.parallel.placing import for_trials
from truestep.parallel.tensors import whole


class Variant(NamedTuple):
    """One way to compute a step."""

    name: str
    objective: Objective
    batches: list[MicroBatch]
    state: Callable[[], AbstractContextManager[object]] = nullcontext
    """Prepares the model or the random state, once the trial has turned dropout off."""


class Outcome(NamedTuple):
    """What a variant gave, with its gaps relative to the first variant."""

    name: str
    micro_batches: int
    loss: float
    loss_gap: float
    gradient_gap: float


def compare(model: nn.Module, variants: Sequence[Variant], weights: Sequence[Tensor]) -> tuple[list[Outcome], bool]:
    """Compute each variant. Also says whether the loss is random in any mode, which makes the gaps mostly noise.

    The model is left as it was: its weights, their gradients, its buffers and the random state.
    """
    # Train mode, unless it has noise besides dropout, such as masking of the input.
    training = not is_random(model, variants[0], training=True)
    has_noise = not training and is_random(model, variants[0], training=False)
    return compare_in_mode(model, variants, weights, training=training or has_noise), has_noise


def compare_in_mode(
    model: nn.Module, variants: Sequence[Variant], weights: Sequence[Tensor], *, training: bool
) -> list[Outcome]:
    outcomes, expected = [], None
    for variant in variants:
        loss, gradients = loss_and_gradients(model, variant, weights, training)
        expected = expected or (loss, gradients)
        errors = (found - wanted for found, wanted in zip(gradients, expected[1], strict=True))
        gaps = ratio(abs(loss - expected[0]), abs(expected[0])), ratio(norm(errors), norm(expected[1]))
        outcomes.append(Outcome(variant.name, sum(not it.known for it in variant.batches), loss, *gaps))
    return outcomes


def is_random(model: nn.Module, variant: Variant, *, training: bool) -> bool:
    with on_trial(model, training=training), torch.no_grad():
        first, second = (_totals(model, variant.objective, variant.batches[:1]).loss or 0.0 for _ in range(2))
    return abs(first - second) > 1e-6 * abs(first)


def loss_and_gradients(
    model: nn.Module, variant: Variant, weights: Sequence[Tensor], training: bool
) -> tuple[float, list[Tensor]]:
    before = [(weight, weight.requires_grad, weight.grad) for weight in model.parameters()]
    try:
        model.requires_grad_(False)  # so that no activations are kept for weights that are not compared
        for weight in weights:
            weight.requires_grad_().grad = None
        with on_trial(model, training=training), variant.state(), torch.enable_grad():
            totals = _totals(model, variant.objective, variant.batches)
        return totals.loss or 0.0, list(map(_dense_gradient, weights))
    finally:
        for weight, requires_grad, gradient in before:
            weight.requires_grad_(requires_grad).grad = gradient


def _totals(model: nn.Module, objective: Objective, batches: list[MicroBatch]) -> Totals:
    return accumulate(objective, batches, for_trials(model), lambda loss: loss.requires_grad and loss.backward())


def _dense_gradient(weight: Tensor) -> Tensor:
    if weight.grad is None:
        return torch.zeros_like(weight)
    return weight.grad.to_dense() if weight.grad.is_sparse else weight.grad


def norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(whole(tensor.float().norm()).item() for tensor in tensors))


def ratio(error: float, size: float) -> float:
    if not error:
        return 0.0
    return error / size if size and math.isfinite(error + size) else math.inf
