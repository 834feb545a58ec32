"""The reference of DPO: a frozen model that scores each sequence once."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truestep.data.examples import TokenSequence
from truestep.models.modes import in_mode
from truestep.packing.planner import Group
from truestep.packing.scorer import Scorer


class Reference:
    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer
        self._log_probs: dict[bytes, NDArray[np.float32]] = {}

    def log_probs(self, pairs: Sequence[Group], budget: int) -> Tensor:
        """The log-prob of every trained token, in the order in which a `Scorer` gives them."""
        unscored = [pair for pair in pairs if not all(map(self._is_scored, pair))]
        if unscored:
            self._score(unscored, budget)
        known = [self._log_probs[_key(sequence)] for pair in pairs for sequence in pair]
        return torch.from_numpy(np.concatenate(known)).to(self.scorer.precision.device)

    def _is_scored(self, sequence: TokenSequence) -> bool:
        # A NaN may have spread from a neighbour in the micro-batch, so it is not taken as this sequence's score.
        known = self._log_probs.get(_key(sequence))
        return known is not None and not np.isnan(known).any()

    def _score(self, pairs: Sequence[Group], budget: int) -> None:
        for batch in self.scorer.planner.plan(pairs, budget):
            with torch.no_grad(), in_mode(self.scorer, training=False), self.scorer.ready_for(batch):
                log_probs = self.scorer(batch)[0].log_probs.cpu()
            per_sequence = log_probs.split([sequence.trained_count for sequence in batch.sequences])
            for sequence, values in zip(batch.sequences, per_sequence, strict=True):
                self._log_probs[_key(sequence)] = values.numpy().copy()


def _key(sequence: TokenSequence) -> bytes:
    return hashlib.blake2b(sequence.ids.tobytes() + sequence.trained.tobytes(), digest_size=16).digest()
