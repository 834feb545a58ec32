"""The settings of direct preference optimisation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, cast

from truestep.config.losses import (
    OF_ANY_DIVERGENCE,
    READERS_OF,
    REFERENCE_FREE,
    SORTING,
    WITH_SFT,
    LossName,
    name_of,
    wrong_signature,
)
from truestep.config.reference import ReferenceArguments
from truestep.config.values import setting

_OF_THE_REFERENCE = ("precompute_ref_log_probs", "precompute_ref_batch_size", "ref_cache_dir", "sync_ref_model")


@dataclass(kw_only=True)
class DPOConfig(ReferenceArguments):
    """Settings of `DPOTrainer`, under TRL's names. Each argument is a field with its help; see docs/settings.md.

    Example:
        DPOConfig("runs/dpo", beta=0.05, loss_type=["sigmoid", "sft"], loss_weights=[1, 0.2])
    """

    _images = "trained"

    beta: float = setting(0.1, "How strongly the policy is held to the reference.", above=0)
    loss_type: list[LossName | Callable[..., Any]] = setting(cast(Any, "sigmoid"), "One loss, or several to add up.")
    loss_weights: list[float] | None = setting(None, "A weight for each loss. Unset: 1.")
    label_smoothing: float = setting(0.0, "The share of labels that are taken to be flipped.", least=0, below=0.5)
    f_divergence_type: Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"] = setting(
        "reverse_kl", "The divergence that holds the policy to the reference."
    )
    f_alpha_divergence_coef: float = setting(0.5, "The alpha of `alpha_divergence`.")
    ld_alpha: float | None = setting(None, "Weight of the tokens by which an answer is the longer one.", least=0)
    use_weighting: bool = setting(False, "Weight each pair by how likely the policy is to give its answers (WPO).")
    discopop_tau: float = setting(0.05, "The temperature of `discopop`.", above=0)
    simpo_gamma: float = setting(0.5, "The margin that `simpo` aims at.")

    @property
    def _needs_reference(self) -> bool:
        names = {loss if isinstance(loss, str) else "" for loss in self.loss_type}
        return not (names & REFERENCE_FREE and names <= {*REFERENCE_FREE, "sft"})

    def _conflicts(self) -> Iterator[str]:
        yield from super()._conflicts()
        yield from self._loss_conflicts()
        yield from self._reference_conflicts()
        if (self.ld_alpha or 0) > 1:
            yield f"ld_alpha must be at most 1, not {self.ld_alpha}."

    def _loss_conflicts(self) -> Iterator[str]:
        every = [name_of(loss) for loss in self.loss_type]
        names = {loss for loss in self.loss_type if isinstance(loss, str)}
        if not every or len(set(every)) < len(every):
            yield f"loss_type must name at least one loss, and none twice, not {every}."
        for function in filter(callable, self.loss_type):
            yield from wrong_signature(function, "chosen", "rejected", "args")
        if self.loss_weights is not None and len(self.loss_weights) != len(every):
            yield f"loss_weights has {len(self.loss_weights)} weights, but loss_type has {len(every)} losses."
        for name, readers in READERS_OF.items():
            if self._is_set(name) and names.isdisjoint(readers) and not self._has_user_loss:
                yield f"{name} has no effect on {' or '.join(every)}; it is read by {', '.join(sorted(readers))}."
        if self._is_set("f_divergence_type") and names & OF_ANY_DIVERGENCE:
            for name in sorted(names - OF_ANY_DIVERGENCE - {"sft"}):
                yield f"f_divergence_type cannot be used with {name}, which is defined for reverse_kl alone."
        if self._is_set("f_alpha_divergence_coef") and self.f_divergence_type != "alpha_divergence":
            yield "f_alpha_divergence_coef has no effect without f_divergence_type='alpha_divergence'."
        if "exo_pair" in names and not self.label_smoothing:
            yield "exo_pair needs label_smoothing above 0; its paper uses 1e-3."
        if self.ld_alpha is not None and every == ["sft"]:
            yield "ld_alpha has no effect on sft."
        if self.use_weighting and (unweighted := names & {"sft", *WITH_SFT, *SORTING}):
            yield f"use_weighting cannot be used with {', '.join(sorted(unweighted))}, which is no mean over pairs."
        if self.weight_column and (sorting := names & SORTING):
            yield f"weight_column cannot be used with {', '.join(sorted(sorting))}, which mixes the pairs of a step."

    def _reference_conflicts(self) -> Iterator[str]:
        for name in _OF_THE_REFERENCE:
            if getattr(self, name) and not self._needs_reference:
                yield f"{name} has no effect: {' and '.join(map(name_of, self.loss_type))} needs no reference."

    def _is_set(self, name: str) -> bool:
        return getattr(self, name) != getattr(DPOConfig, name)
