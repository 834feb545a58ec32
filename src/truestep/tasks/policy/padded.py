"""What a policy-gradient loss reads."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from truestep.models.devices import sent_to
from truestep.tasks.policy.rollouts import Rollout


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
        present = self.log_probs.detach()
        if self.rollouts[0].is_fresh:
            return present
        # A rollout_func's completion has none if it had no gradient then. A changed setting may have given it one.
        arrays = [np.full(it.trained_count, np.nan) if it.log_probs is None else it.log_probs for it in self.rollouts]
        old = self._padded(sent_to(self._device, np.concatenate(arrays), torch.float32))
        return old.where(~old.isnan(), present)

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
