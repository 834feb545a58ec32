"""The settings of the methods that hold the policy to a reference."""

from collections.abc import Iterator
from dataclasses import dataclass

from truestep.config.base import Settings
from truestep.config.pairs import PairArguments
from truestep.config.values import setting


@dataclass(kw_only=True)
class SyncArguments(Settings):
    sync_ref_model: bool = setting(False, "Move the reference towards the policy now and then (TR-DPO).")
    ref_model_sync_steps: int = setting(512, "Steps between those moves.", least=1)
    ref_model_mixup_alpha: float = setting(0.6, "The share of the way that each goes.", least=0)

    def _conflicts(self) -> Iterator[str]:
        yield from super()._conflicts()
        for name in ("ref_model_sync_steps", "ref_model_mixup_alpha"):
            if getattr(self, name) != getattr(SyncArguments, name) and not self.sync_ref_model:
                yield f"{name} has no effect without sync_ref_model."
        if self.ref_model_mixup_alpha > 1:
            yield f"ref_model_mixup_alpha must be at most 1, not {self.ref_model_mixup_alpha}."


@dataclass(kw_only=True)
class ReferenceArguments(SyncArguments, PairArguments):
    precompute_ref_log_probs: bool | None = setting(
        None, "Score with the reference before step 1, then let it go. Unset: yes, for the rows that the run reaches."
    )
    precompute_ref_batch_size: int | None = setting(
        None, "Rows in one pass of the reference; never changes the step. Unset: sized by tokens.", least=1
    )
    ref_cache_dir: str | None = setting(None, "Where precomputed scores are cached. Unset: the user's cache folder.")

    def _conflicts(self) -> Iterator[str]:
        yield from super()._conflicts()
        if self.sync_ref_model and self.precompute_ref_log_probs:
            yield "precompute_ref_log_probs cannot be used with sync_ref_model, under which the reference changes."
        if self.ref_cache_dir and (self.precompute_ref_log_probs is False or self.sync_ref_model):
            yield "ref_cache_dir has no effect: only precomputed scores are cached."
