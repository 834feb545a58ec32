"""Losses of supervised fine-tuning. Each is a pure function that gives one loss a trained token."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from truestep.config.base import raise_all
from truestep.config.losses import name_of, wrong_signature
from truestep.config.sft import SFTConfig
from truestep.errors import InputError


def no_columns(name: str, reason: str = "these scores are of no dataset's rows") -> Tensor:
    raise InputError(f"loss_type cannot read the column {name!r}: {reason}.")


@dataclass(frozen=True)
class Tokens:
    """The trained tokens of some examples, as an SFT loss is given them. Each tensor has one entry a token.

    Args:
        log_prob: The token's log-probability under the model. It has a gradient.
        entropy: The entropy of the model's distribution at that place. It has a gradient too.
        id: The token.
        position: Its index in its sequence, in which the prompt counts.
        example: Which of these examples it belongs to, from 0. All of an example's tokens come together.

    Example:
        def focal(tokens, args):
            return -((1 - tokens.log_prob.exp()) ** 2) * tokens.log_prob * tokens.column("trust")

        args = SFTConfig(loss_type=focal)
    """

    log_prob: Tensor
    entropy: Tensor
    id: Tensor
    position: Tensor
    example: Tensor
    _ref_log_prob: Tensor | None = field(default=None, repr=False)
    _column: Callable[[str], Tensor] = field(default=no_columns, repr=False)

    @property
    def ref_log_prob(self) -> Tensor:
        """Each token's log-probability under the trainer's `ref_model`."""
        if self._ref_log_prob is None:
            raise InputError("loss_type reads `ref_log_prob`, but the trainer was given no ref_model.")
        return self._ref_log_prob

    def column(self, name: str) -> Tensor:
        """Read, for each token, the number that its row has in the column `name`."""
        return self._column(name)[self.example]


TokenLoss = Callable[[Tokens, SFTConfig], Tensor]


def nll(tokens: Tokens, args: SFTConfig) -> Tensor:
    """Give each of the `tokens` its negative log-likelihood. It is SFT's default, and reads nothing of `args`."""
    return -tokens.log_prob


def dft(tokens: Tokens, args: SFTConfig) -> Tensor:
    """Weight the `nll` of each of the `tokens` by its probability, as a constant. It reads nothing of `args`.

    Wu et al. 2025, "On the Generalization of SFT".
    """
    return -tokens.log_prob.detach().exp() * tokens.log_prob


@dataclass(frozen=True)
class mean_over_examples:
    """Average the function `loss` over each example's tokens first, and then over the step's examples.

    Example:
        args = SFTConfig(loss_type=mean_over_examples(nll))
    """

    loss: TokenLoss

    def __post_init__(self) -> None:
        raise_all(wrong_signature(self.loss, "tokens", "args"))

    def __call__(self, *_: object) -> Tensor:
        # Only the engine knows the step's examples, so as a part of another function it would be a mean over tokens.
        raise InputError(f"{self} must be the whole loss_type of an SFTConfig. Put it around your function, not in it.")

    def __repr__(self) -> str:
        return f"mean_over_examples({name_of(self.loss)})"


TOKEN_LOSSES: dict[str | None, TokenLoss] = {None: nll, "nll": nll, "chunked_nll": nll, "dft": dft}
