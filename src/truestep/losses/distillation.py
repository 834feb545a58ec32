"""The loss of distillation: a pure function of two models' logits."""

import math

import torch
from torch import Tensor

_LEAST_LOG_PROB = -1e30  # in place of -inf, or else a token that is ruled out would give 0 * inf


def generalized_jsd(student: Tensor, teacher: Tensor, beta: float = 1.0, temperature: float = 1.0) -> Tensor:
    """Give each row of logits the divergence between the student's distribution and the teacher's.

    Agarwal et al. 2024, "On-Policy Distillation of Language Models". The trainer takes the mean over the step's
    trained tokens, and for a linear head computes the same without whole logits.

    Args:
        student, teacher: Logits, with the vocabulary as their last dimension.
        beta: 0 gives KL(teacher‖student) and 1 KL(student‖teacher). Between them it is
            `beta * KL(teacher‖m) + (1 - beta) * KL(student‖m)`, with `m = beta * teacher + (1 - beta) * student`.
        temperature: Divides both logits. The loss is not multiplied by its square.

    Example:
        >>> import torch
        >>> student, teacher = torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[0.9, 0.1]]).log()
        >>> generalized_jsd(student, teacher, beta=0)
        tensor([0.3681])
    """
    ours, theirs = (_log_probs(it.float() / temperature) for it in (student, teacher))
    if beta in (0, 1):
        return _kl(ours, theirs) if beta else _kl(theirs, ours)
    mixture = torch.logaddexp(ours + math.log1p(-beta), theirs + math.log(beta))
    return beta * _kl(theirs, mixture) + (1 - beta) * _kl(ours, mixture)


def _log_probs(logits: Tensor) -> Tensor:
    below_top = logits - logits.detach().amax(dim=-1, keepdim=True)  # a CPU's `log_softmax` loses more digits
    return (below_top - below_top.exp().sum(dim=-1, keepdim=True).log()).clamp(min=_LEAST_LOG_PROB)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(dim=-1)
