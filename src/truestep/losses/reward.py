"""The loss of a reward model."""

from torch import Tensor
from torch.nn.functional import softplus


def bradley_terry(chosen: Tensor, rejected: Tensor, margin: Tensor | float = 0.0) -> Tensor:
    """Compute each comparison's negative log-likelihood, where the odds of the chosen answer are `exp(its lead)`.

    Ouyang et al. 2022, "Training language models to follow instructions with human feedback", equation 1, with the
    margin of Touvron et al. 2023, "Llama 2", equation 2.

    Args:
        chosen: The rewards of the better answers.
        rejected: The rewards of the worse answers.
        margin: What is taken off each lead, so that a clear preference asks for a larger one.

    Example:
        >>> import torch
        >>> bradley_terry(chosen=torch.tensor([2.0, 0.0]), rejected=torch.tensor([0.0, 0.0]))
        tensor([0.1269, 0.6931])
    """
    return softplus(margin - (chosen - rejected))
