"""The settings of a reward model."""

from collections.abc import Iterator
from dataclasses import dataclass

from truestep.config.language_model import LanguageModelArguments
from truestep.config.training import TrainingArguments
from truestep.config.values import setting

_UPSTREAM = {name: it for name, it in LanguageModelArguments._upstream_settings.items() if name != "pad_token"}
_NOT_SUPPORTED = {
    "a reward model does not generate": ("sample_prompts", "predict_with_generate", "generation_config"),
    "a comparison has no classes to smooth": ("label_smoothing_factor",),
}


@dataclass(kw_only=True)
class RewardConfig(LanguageModelArguments, TrainingArguments):
    """Settings of `RewardTrainer`, under TRL's names. Each argument is a field with its help; see docs/settings.md.

    Example:
        RewardConfig("runs/reward", learning_rate=5e-5, center_rewards_coefficient=0.01)
    """

    _upstream_settings = _UPSTREAM

    learning_rate: float = setting(1e-4, "Peak learning rate.", least=0)
    max_length: int | None = setting(1024, "Drop a row that has a text of more tokens than this.", least=2)
    center_rewards_coefficient: float | None = setting(
        None, "The weight of a term that draws the sum of two compared rewards towards 0.", least=0
    )
    disable_dropout: bool = setting(True, "Turn the model's dropout off.")
    eos_token: str | None = setting(None, "The token that ends a text, in place of the tokenizer's.")
    pad_token: str | None = setting(
        None, "The token to pad with, which a decoder never scores. Unset: the tokenizer's, or else its EOS."
    )

    def _unused(self) -> Iterator[str]:
        yield from super()._unused()
        if self.label_names:
            yield "label_names has no effect: a row's label is the order of its answers."

    def _conflicts(self) -> Iterator[str]:
        yield from super()._conflicts()
        for reason, names in _NOT_SUPPORTED.items():
            yield from (f"{name} is not supported: {reason}." for name in names if getattr(self, name))
        if self.truncation_mode != "keep_start":
            yield "truncation_mode is not supported: a row that is too long is dropped, and never cut."
