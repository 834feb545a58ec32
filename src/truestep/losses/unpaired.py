"""Losses of answers that are each labelled good or bad. Each is a pure function that gives one loss an answer."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from truestep.config.kto import KTOConfig
from truestep.losses.tokens import no_columns


@dataclass(frozen=True)
class LabelledAnswers:
    """Some answers, as a loss of `KTOTrainer` is given them. Each tensor has one entry an answer.

    Args:
        log_prob: The answer's log-probability under the policy, summed over its tokens.
        log_ratio: `log_prob` less the reference's.
        length: The number of the answer's tokens.
        label: True for a good answer.
        kl: The whole step's estimate of the policy's KL divergence from the reference.

    Example:
        from torch.nn.functional import softplus

        def logistic(answers, args):
            lead = args.beta * (answers.log_ratio - answers.kl)
            return softplus((-lead).where(answers.label, lead))

        args = KTOConfig(loss_type=logistic)
    """

    log_prob: Tensor
    log_ratio: Tensor
    length: Tensor
    label: Tensor
    kl: float
    _column: Callable[[str], Tensor] = field(default=no_columns, repr=False, compare=False)

    def column(self, name: str) -> Tensor:
        """Read the number that each answer's row has in the column `name`."""
        return self._column(name)


def kto(answers: LabelledAnswers, args: KTOConfig) -> Tensor:
    """KTO's default. Ethayarajh et al. 2024, "KTO: Model Alignment as Prospect Theoretic Optimization".

    Returns one loss for each of the `answers`, with the beta of `args`.
    """
    return _value_missed(answers.log_ratio - answers.kl, answers.label, args.beta)


def apo_zero_unpaired(answers: LabelledAnswers, args: KTOConfig) -> Tensor:
    """D'Oosterlinck et al. 2024, "Anchored Preference Optimization and Contrastive Revisions".

    Returns one loss for each of the `answers`, with the beta of `args`. It is `kto` with no KL estimate.
    """
    return _value_missed(answers.log_ratio, answers.label, args.beta)


def _value_missed(gain: Tensor, is_good: Tensor, beta: float) -> Tensor:
    return (beta * (-gain).where(is_good, gain)).sigmoid()


UNPAIRED_LOSSES = {"kto": kto, "apo_zero_unpaired": apo_zero_unpaired}
