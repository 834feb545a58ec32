"""The settings of Kahneman-Tversky optimisation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from truestep.config.base import changed_names
from truestep.config.losses import wrong_signature
from truestep.config.pairs import OF_BATCHES
from truestep.config.reference import ReferenceArguments
from truestep.config.values import setting


@dataclass(kw_only=True)
class KTOConfig(ReferenceArguments):
    """Settings of `KTOTrainer`, under TRL's names. Each argument is a field with its help; see docs/settings.md.

    Example:
        KTOConfig("runs/kto", beta=0.1, undesirable_weight=2.5, global_batch_size=32)
    """

    beta: float = setting(0.1, "How strongly the policy is held to the reference.", above=0)
    loss_type: Literal["kto", "apo_zero_unpaired"] | Callable[..., Any] = setting(
        "kto", "The loss of an answer. `apo_zero_unpaired` is `kto` without the KL estimate."
    )
    desirable_weight: float = setting(1.0, "Multiplies the loss of each good answer.", least=0)
    undesirable_weight: float = setting(1.0, "Multiplies the loss of each bad answer.", least=0)
    train_sampling_strategy: Literal["random", "sequential"] = setting(
        "random", "`random` keeps a prompt's answers in one step. `sequential` is TRL's order: shuffled once, by row."
    )

    @property
    def _estimates_kl(self) -> bool:
        return (getattr(self.loss_type, "__name__", None) or self.loss_type) != "apo_zero_unpaired"

    def _unused(self) -> Iterator[str]:
        yield from super()._unused()
        if given := [it for it in changed_names(self) if it in OF_BATCHES or it.startswith("torch_compile")]:
            yield f"{', '.join(given)} has no effect on training: KTO runs on tokenised rows, without a collator."

    def _conflicts(self) -> Iterator[str]:
        yield from super()._conflicts()
        if callable(self.loss_type):
            yield from wrong_signature(self.loss_type, "answers", "args")
        if "loss" in (self.include_for_metrics or ()):
            yield "include_for_metrics cannot have 'loss': in KTO, the pass that makes the logits computes none."
        if not (self.desirable_weight or self.undesirable_weight):
            yield "desirable_weight and undesirable_weight are both 0, so nothing would be trained."
