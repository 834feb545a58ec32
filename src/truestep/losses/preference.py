"""Preference losses. Each is a pure function that gives one loss a pair, and its docstring names its paper."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import get_args

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from truestep.config.dpo import DPOConfig
from truestep.config.losses import SORTING, LossName
from truestep.losses.tokens import no_columns


@dataclass(frozen=True)
class Answers:
    """The chosen or the rejected answers of some pairs, as a DPO loss is given them. Each tensor has one entry a pair.

    Args:
        log_prob: The answer's log-probability under the policy, summed over its tokens.
        log_ratio: `log_prob` less the reference's.
        score: The implied reward, before `beta`: `log_ratio`, unless `f_divergence_type` is set.
        length: The number of the answer's tokens.

    Example:
        from torch.nn.functional import softplus

        def with_margin(chosen, rejected, args):
            return softplus(chosen.column("margin") - args.beta * (chosen.score - rejected.score))

        args = DPOConfig(loss_type=with_margin)
    """

    log_prob: Tensor
    log_ratio: Tensor
    score: Tensor
    length: Tensor
    _column: Callable[[str], Tensor] = field(default=no_columns, repr=False, compare=False)

    def column(self, name: str) -> Tensor:
        """Read the number that each pair's row has in the column `name`."""
        return self._column(name)


PairLoss = Callable[[Answers, Answers, DPOConfig], Tensor]


def sigmoid(chosen: Answers, rejected: Answers, args: DPOConfig) -> Tensor:
    """The default: a logistic loss of the margin. Rafailov et al. 2023, "Direct Preference Optimization"."""
    return softplus(-_margin(chosen, rejected, args))


def sigmoid_norm(chosen: Answers, rejected: Answers, args: DPOConfig) -> Tensor:
    """Length-normalised DPO. Lambert et al. 2024, "Tülu 3"."""
    return softplus(-args.beta * _gap_per_token(chosen, rejected))


def hinge(chosen: Answers, rejected: Answers, args: DPOConfig) -> Tensor:
    """A hinge at a margin of 1. Liu et al. 2023, "Statistical Rejection Sampling Improves Preference Optimization"."""
    return (1 - _margin(chosen, rejected, args)).relu()


def ipo(chosen: Answers, rejected: Answers, args: DPOConfig) -> Tensor:
    """Azar et al. 2023, "A General Theoretical Paradigm to Understand Learning from Human Preferences"; per token."""
    return (_gap_per_token(chosen, rejected) - 0.5 / args.beta).square()


def exo_pair(chosen: Answers, rejected: Answers, args: DPOConfig) -> Tensor:
    """Ji et al. 2024, "Towards Efficient Exact Optimization": the KL of the policy's preference from the label."""
    margin, noise = _margin(chosen, rejected, args), args.label_smoothing
    log_preference = logsigmoid(torch.stack([margin, -margin]))
    labels = torch.stack([torch.full_like(margin, 1 - noise), torch.full_like(margin, noise)])
    return (log_preference.exp() * (log_preference - labels.log())).sum(dim=0)


def robust(chosen: Answers, rejected: Answers, args: DPOConfig) -> Tensor:
    """Chowdhury et al. 2024, "Provably Robust DPO": unbiased if labels are flipped at the rate `label_smoothing`."""
    margin, noise = _margin(chosen, rejected, args), args.label_smoothing
    return ((1 - noise) * softplus(-margin) - noise * softplus(margin)) / (1 - 2 * noise)


def udpo(chosen: Answers, rejected: Answers, args: DPOConfig) -> Tensor:
    """Normalised UDPO (arXiv 2607.03248): `-scale * log((exp(margin) + odds) / (exp(margin) + 1))`."""
    margin, odds = _margin(chosen, rejected, args), args.label_smoothing / (1 - args.label_smoothing)
    scale = (1 + odds**0.5) / (1 - odds**0.5)
    return scale * (softplus(-margin) - (softplus(math.log(odds) - margin) if odds else 0))


def discopop(chosen: Answers, rejected: Answers, args: DPOConfig) -> Tensor:
    """Lu et al. 2024, "Discovering Preference Optimization Algorithms with and for Large Language Models"."""
    margin = _margin(chosen, rejected, args)
    return torch.lerp(softplus(-margin), (-margin).exp(), (margin / args.discopop_tau).sigmoid())


def nca_pair(chosen: Answers, rejected: Answers, args: DPOConfig) -> Tensor:
    """Chen et al. 2024, "Noise Contrastive Alignment of Language Models with Explicit Rewards"."""
    wanted, unwanted = args.beta * chosen.log_ratio, args.beta * rejected.log_ratio
    return softplus(-wanted) + (softplus(wanted) + softplus(unwanted)) / 2


def bco_pair(chosen: Answers, rejected: Answers, args: DPOConfig) -> Tensor:
    """Jung et al. 2024, "Binary Classifier Optimization"; without its shift by the mean reward."""
    return softplus(-args.beta * chosen.log_ratio) + softplus(args.beta * rejected.log_ratio)


def sppo_hard(chosen: Answers, rejected: Answers, args: DPOConfig) -> Tensor:
    """Wu et al. 2024, "Self-Play Preference Optimization", with win rates of 1 and 0."""
    target = 0.5 / args.beta
    return (chosen.log_ratio - target).square() + (rejected.log_ratio + target).square()


def apo_zero(chosen: Answers, rejected: Answers, args: DPOConfig) -> Tensor:
    """D'Oosterlinck et al. 2024, "Anchored Preference Optimization": chosen answers rise, rejected ones fall."""
    return (-args.beta * chosen.log_ratio).sigmoid() + (args.beta * rejected.log_ratio).sigmoid()


def apo_down(chosen: Answers, rejected: Answers, args: DPOConfig) -> Tensor:
    """D'Oosterlinck et al. 2024, "Anchored Preference Optimization": both fall, and rejected answers further."""
    return (args.beta * chosen.log_ratio).sigmoid() + (args.beta * (rejected.log_ratio - chosen.log_ratio)).sigmoid()


def simpo(chosen: Answers, rejected: Answers, args: DPOConfig) -> Tensor:
    """The logistic loss of the gap in mean log-probs, with no reference. Meng et al. 2024, "SimPO"."""
    gap = chosen.log_prob / chosen.length - rejected.log_prob / rejected.length
    return softplus(args.simpo_gamma - args.beta * gap)


def orpo(chosen: Answers, rejected: Answers, args: DPOConfig) -> Tensor:
    """Hong et al. 2024, "ORPO": the odds-ratio term, with `beta` as its weight λ. It goes with `sft`."""
    return args.beta * softplus(
        log_odds(rejected.log_prob / rejected.length) - log_odds(chosen.log_prob / chosen.length)
    )


def cpo(chosen: Answers, rejected: Answers, args: DPOConfig) -> Tensor:
    """Xu et al. 2024, "Contrastive Preference Optimization": the preference term. It goes with `sft`."""
    return softplus(args.beta * (rejected.log_prob - chosen.log_prob))


def aot(upper: Tensor, lower: Tensor, args: DPOConfig) -> Tensor:
    """Melnyk et al. 2024, "Distributional Preference Alignment of LLMs via Optimal Transport".

    `upper` and `lower` are of one rank in two sorted lists, of which the first should dominate.
    """
    lead = args.beta * (upper - lower)
    return torch.lerp(softplus(-lead), softplus(lead), args.label_smoothing)


def implied_reward(log_ratio: Tensor, args: DPOConfig) -> Tensor:
    """Wang et al. 2023, "Beyond Reverse KL": the divergence's derivative at the ratio, up to a constant."""
    if args.f_divergence_type == "js_divergence":
        return logsigmoid(log_ratio) + math.log(2)
    power = {"reverse_kl": 0, "forward_kl": -1}.get(args.f_divergence_type, args.f_alpha_divergence_coef - 1)
    return log_ratio if abs(power) < 1e-6 else (power * log_ratio).clamp(max=80).expm1() / power


PAIR_LOSSES: dict[str, PairLoss] = {it: globals()[it] for it in get_args(LossName) if it not in (*SORTING, "sft")}
for _loss in PAIR_LOSSES.values():
    _loss.__doc__ = f"""{_loss.__doc__}

    Args:
        chosen: The preferred answer of each pair.
        rejected: The other answer.
        args: The settings, such as `beta`.
    """


def _margin(chosen: Answers, rejected: Answers, args: DPOConfig) -> Tensor:
    return args.beta * (chosen.score - rejected.score)


def _gap_per_token(chosen: Answers, rejected: Answers) -> Tensor:
    return chosen.score / chosen.length - rejected.score / rejected.length


def log_odds(log_probs: Tensor) -> Tensor:
    mean = log_probs.clamp(max=-1e-7)  # certainty has infinite odds
    return mean - (-mean.expm1()).log()
