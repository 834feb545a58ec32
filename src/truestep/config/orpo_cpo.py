"""The settings of ORPO and CPO."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from truestep.config import upstream
from truestep.config.pairs import PairArguments
from truestep.config.values import setting

_UPSTREAM = {
    **PairArguments._upstream_settings,
    **upstream.without_effect("as in TRL, it is for encoder-decoders", "max_completion_length"),
    **upstream.only("the model must be a causal language model", is_encoder_decoder=False),
    **upstream.only("set sample_prompts", generate_during_eval=False),
}


@dataclass(kw_only=True)
class ORPOConfig(PairArguments):
    """Settings of `ORPOTrainer`, under TRL's names. Each argument is a field with its help; see docs/settings.md.

    Example:
        ORPOConfig("runs/orpo", beta=0.1, learning_rate=8e-6)
    """

    _upstream_settings = _UPSTREAM | upstream.without_effect("padding is never read", "padding_value")
    _images = "unused"

    beta: float = setting(0.1, "The weight of the odds-ratio term, which the paper calls λ.", least=0)


@dataclass(kw_only=True)
class CPOConfig(PairArguments):
    """Settings of `CPOTrainer`, under TRL's names. Each argument is a field with its help; see docs/settings.md.

    Example:
        CPOConfig("runs/simpo", loss_type="simpo", cpo_alpha=0, beta=2, simpo_gamma=0.5)
    """

    _upstream_settings = _UPSTREAM
    _images = "unused"

    beta: float = setting(0.1, "What the difference of the two answers' rewards is multiplied by.", above=0)
    loss_type: Literal["sigmoid", "hinge", "ipo", "simpo", "alphapo"] = setting(
        "sigmoid", "The preference loss. `alphapo` is `simpo` without the likelihood."
    )
    label_smoothing: float = setting(0.0, "The share of labels that are taken to be flipped.", least=0, below=1)
    cpo_alpha: float = setting(1.0, "The weight of the chosen answers' negative log-likelihood.", least=0)
    simpo_gamma: float = setting(0.5, "The margin that `simpo` aims at.")
    alpha: float = setting(0.0, "Makes a reward `(1 - p ** -alpha) / alpha` of the probability; 0 leaves its log.")

    @property
    def _nll_weight(self) -> float:
        return 0.0 if self.loss_type == "alphapo" else self.cpo_alpha

    def _unused(self) -> Iterator[str]:
        yield from super()._unused()
        unread = {"hinge": ["label_smoothing"], "ipo": ["label_smoothing"], "alphapo": ["cpo_alpha"]}
        names = unread.get(self.loss_type, []) + ["simpo_gamma"] * (self.loss_type not in ("simpo", "alphapo"))
        yield from self._unused_with("loss_type", *names)
