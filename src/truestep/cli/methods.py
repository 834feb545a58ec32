"""The methods that have a command."""

from typing import NamedTuple

import truestep
from truestep.config.language_model import LanguageModelArguments


class Method(NamedTuple):
    config: type[LanguageModelArguments]
    title: str
    summary: str
    tokenised: str
    """The function that turns rows into examples, as `module:name`, since importing it takes seconds."""
    has_reference: bool = False
    has_rewards: bool = False

    @property
    def trainer(self) -> type:
        return getattr(truestep, self.config.__name__.replace("Config", "Trainer"))


METHODS = {
    "sft": Method(
        truestep.SFTConfig,
        "SFT",
        "Fine-tune on texts, dialogues, or prompts with completions.",
        "truestep.tasks.supervised.texts:tokenised_texts",
    ),
    "dpo": Method(
        truestep.DPOConfig,
        "DPO",
        "Train on pairs of a chosen and a rejected answer.",
        "truestep.tasks.pairs.task:tokenised_pairs",
        has_reference=True,
    ),
    "kto": Method(
        truestep.KTOConfig,
        "KTO",
        "Train on answers that each have a thumb up or down, or on pairs.",
        "truestep.tasks.kto:tokenised",
        has_reference=True,
    ),
    "reward": Method(
        truestep.RewardConfig,
        "a reward model",
        "Train a reward model on pairs, or on ranked answers.",
        "truestep.tasks.reward:tokenised",
    ),
    "distill": Method(
        truestep.DistillationConfig,
        "distillation",
        "Train a student towards a teacher's distribution, on given text or its own samples.",
        "truestep.tasks.distillation:tokenised",
    ),
    "grpo": Method(
        truestep.GRPOConfig,
        "GRPO",
        "Train on sampled completions, by how each one's reward compares with its group's.",
        "truestep.tasks.sequences.prompts:tokenised_prompts",
        has_rewards=True,
    ),
    "rloo": Method(
        truestep.RLOOConfig,
        "RLOO",
        "Train on sampled completions by REINFORCE, with the other completions' reward as the baseline.",
        "truestep.tasks.sequences.prompts:tokenised_prompts",
        has_rewards=True,
    ),
}
