"""What the objectives of GRPO and RLOO share: rollouts as padded tensors, and the correction for a user's sampler."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from truestep.config.policy import PolicyArguments
from truestep.distributed.base import Processes
from truestep.models.devices import sent_to
from truestep.objective import MicroBatch, Sums, Term
from truestep.scoring.head import VocabularyHead
from truestep.scoring.planner import SequenceBatch
from truestep.scoring.scorer import Routing
from truestep.scoring.scores import TokenScores
from truestep.tasks.policy.rollouts import Rollout
from truestep.tasks.policy.splitter import RolloutSplitter, rollouts_of
from truestep.tasks.sequences.objective import Scored, SequenceObjective

Args = TypeVar("Args", bound=PolicyArguments)


class Padded:
    """A micro-batch of rollouts, as tensors: [completion, token], padded with zeros, or else [completion, 1]."""

    def __init__(self, rollouts: Sequence[Rollout], log_probs: Tensor, entropies: Tensor | None) -> None:
        self.rollouts, self._counts = rollouts, [it.trained_count for it in rollouts]
        self._device, self.token_count = log_probs.device, len(log_probs)
        self.log_probs, self.mask = self._padded(log_probs), self._padded(torch.ones_like(log_probs))
        self.entropies = None if entropies is None else self._padded(entropies)
        self.advantages = sent_to(self._device, [[it.advantage] for it in rollouts], torch.float32)
        self.lengths = self.mask.sum(1, keepdim=True)

    def stored(self, name: str) -> Tensor | None:
        """Arrange a field that the rollouts have for each token, or None if they lack it."""
        arrays = [getattr(it, name) for it in self.rollouts if it.sequences]
        if not arrays or any(it is None for it in arrays):
            return None
        return self._padded(sent_to(self._device, np.concatenate(arrays), torch.float32))

    @cached_property
    def old_log_probs(self) -> Tensor:
        """The log-probs at sampling. While the weights are the same, they are exactly the present ones."""
        old = None if self.rollouts[0].is_fresh else self.stored("log_probs")
        return self.log_probs.detach() if old is None else old

    @cached_property
    def log_ratios(self) -> Tensor:
        return self.log_probs - self.old_log_probs

    def total(self, values: Tensor) -> Tensor:
        """Sum each completion's tokens."""
        return (values * self.mask).sum(1, keepdim=True)

    def mean(self, values: Tensor) -> Tensor:
        return self.total(values) / self.lengths.clamp(min=1)

    def metric(self, values: Tensor, *, of_tokens: bool = True) -> tuple[Tensor, float]:
        """Make a metric that is a mean over tokens, or else over completions."""
        values = values.detach().float()
        return (self.total(values).sum(), self.token_count) if of_tokens else (values.sum(), len(self.rollouts))

    def _padded(self, values: Tensor) -> Tensor:
        return pad_sequence(list(values.split(self._counts)), batch_first=True)


@dataclass(frozen=True)
class PolicyObjective(SequenceObjective[Args]):
    """A subclass defines `sums_of`. The reference has scored the rollouts already, when they were sampled."""

    def sums_of(self, batch: Padded) -> Sums:
        raise NotImplementedError

    def loss(self, batch: Scored[TokenScores]) -> Sums:
        return self._with_entropy(Padded(rollouts_of(batch.examples), batch.scores.log_probs, batch.scores.entropies))

    @property
    def head(self) -> VocabularyHead:
        return replace(self.scorer.head, temperature=self.args.temperature)

    @property
    def splitter(self) -> RolloutSplitter:
        return RolloutSplitter(**vars(super().splitter))

    def prepare(self, batches: list[MicroBatch], processes: Processes) -> list[MicroBatch]:
        return [replace(it, known=self._without_a_pass(it.inputs)) if it.known and it.inputs else it for it in batches]

    @contextmanager
    def forward(self, batch: MicroBatch) -> Iterator[Sums]:
        with super().forward(batch) as sums:
            if batch.inputs.is_filler:
                sums = Sums({name: Term(term.total * 0, None) for name, term in sums.losses.items()})
            yield sums

    def score(self, batch: SequenceBatch, head: Any) -> tuple[Scored[Any], list[Routing]]:
        return SequenceObjective.score(replace(self, reference=None), batch, head)

    def correction(self, batch: Padded, sums: Sums) -> Tensor | None:
        """Give the weights that undo a user's sampler's difference from the policy, and add their metrics to `sums`."""
        args, reported = self.args, batch.stored("reported_log_probs")
        if reported is None or not args.vllm_importance_sampling_correction or not batch.rollouts[0].needs_pass:
            return None
        gaps, is_known = (batch.old_log_probs - reported).nan_to_num(0.0), batch.mask * ~reported.isnan()
        of_tokens, clips = (
            args.vllm_importance_sampling_mode.startswith("token"),
            "truncate" in args.vllm_importance_sampling_mode,
        )
        raw = (gaps if of_tokens else batch.total(gaps)).exp()
        least, most = args.vllm_importance_sampling_clip_min or 0.0, args.vllm_importance_sampling_clip_max or torch.inf
        is_outside = (raw < least) | (raw > most)
        weights = raw.clamp(least, most) if clips else raw.masked_fill(is_outside, 0)

        known_count = sum(int(np.isfinite(it.reported_log_probs).sum()) for it in batch.rollouts)  # type: ignore[arg-type]
        sums.metrics["sampling/sampling_logp_difference/mean"] = (gaps.abs() * is_known).sum(), known_count
        sums.extremes["sampling/sampling_logp_difference/max"] = gaps.abs().max(), "max"
        sums.metrics["sampling/frac_modified_importance_sampling_ratio"] = batch.metric(is_outside, of_tokens=of_tokens)
        is_padding = batch.mask == 0 if of_tokens else torch.zeros_like(is_outside)
        for name, values in (
            ("sampling/importance_sampling_ratio", weights),
            ("sampling/raw_importance_sampling_ratio", raw),
        ):
            sums.metrics[f"{name}/mean"] = batch.metric(values, of_tokens=of_tokens)
            sums.extremes[f"{name}/min"] = values.masked_fill(is_padding, torch.inf).min(), "min"
            sums.extremes[f"{name}/max"] = values.masked_fill(is_padding, 0).max(), "max"
        return weights

    def add_clip_metrics(self, batch: Padded, ratios: Tensor, sums: Sums, *, of_tokens: bool) -> None:
        """Add the shares of the ratios that the clip has taken the gradient from."""
        low = (ratios < 1 - self.args.epsilon) & (batch.advantages < 0)
        high = (ratios > 1 + self.args._epsilon_high) & (batch.advantages > 0)
        for name, values in ("low", low), ("high", high), ("region", low | high):
            sums.metrics[f"clip_ratio/{name}_mean"] = batch.metric(values, of_tokens=of_tokens)
        if batch.token_count:
            sums.extremes["clip_ratio/low_min"] = batch.mean(low).masked_fill(batch.lengths == 0, 1).min(), "min"
            sums.extremes["clip_ratio/high_max"] = batch.mean(high).max(), "max"

    def _without_a_pass(self, batch: SequenceBatch) -> Sums:
        """Compute what rollouts without a gradient add to the metrics, as if the policy were the one that sampled."""
        rollouts = [replace(it, is_fresh=True) for it in rollouts_of(batch.examples)]
        padded = Padded(rollouts, torch.zeros(sum(it.trained_count for it in rollouts)), None)
        padded.entropies = padded.stored("entropies")
        return self._with_entropy(padded)

    def _with_entropy(self, batch: Padded) -> Sums:
        sums = self.sums_of(batch)
        if batch.entropies is not None:
            sums.metrics["entropy"] = batch.metric(batch.entropies)
        return sums
