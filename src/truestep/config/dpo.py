"""The settings of direct preference optimisation."""

from dataclasses import dataclass

from truestep.config import peers
from truestep.config.training import LanguageModelArguments
from truestep.config.values import setting


@dataclass(kw_only=True)
class DPOConfig(LanguageModelArguments):
    """Settings of `DPOTrainer`, under TRL's names."""

    peer_settings = peers.RUN | peers.LANGUAGE_MODEL | peers.DPO

    learning_rate: float = setting(1e-6, "Peak learning rate.", least=0)
    beta: float = setting(0.1, "How strongly the policy is held to the reference.", above=0)
    disable_dropout: bool = setting(True, "Turn the policy's dropout off, as the reference's always is.")
