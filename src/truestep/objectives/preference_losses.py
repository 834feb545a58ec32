"""Preference losses, as pure functions of each pair's log-ratios `log policy(answer) - log reference(answer)`."""

from torch import Tensor
from torch.nn.functional import logsigmoid


def sigmoid(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """Rafailov et al. 2023, "Direct Preference Optimization", equation 7."""
    return -logsigmoid(beta * (chosen - rejected))
