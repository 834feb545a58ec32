"""What a head is, and the vocabulary head: run only where a token is trained, on a part of the logits at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from truestep.data.examples import TokenSequence
from truestep.models.casts import compute_dtype
from truestep.models.devices import is_a_gpu, sent_to
from truestep.scoring.compiling import Kernel
from truestep.scoring.in_place import can_add_in_place, is_plain
from truestep.scoring.linear_head import Band, Job, LinearHead
from truestep.scoring.scores import Detail, LogitTransform, Scores, Targets, TokenScores, joined

LOGITS_PER_CHUNK = 2**24  # 64 MB in fp32
_LOGITS_IN_A_CPU_CACHE = 2**20
_BYTES_KEPT_ON_A_CPU = 2**28
_TIMES_MORE_ON_A_GPU = 4  # which has few large kernels to launch, and no cache to fit
_BYTES_IN_A_GPU_BAND = 2**29
_NARROWEST_BAND = 256
_ALIGNMENT = 8  # a product whose width is no multiple of this misses a GPU's fast kernels


def workspace_bytes(device: torch.device) -> int:
    """Estimate the most that the head takes for its logits, however many tokens it scores."""
    return 2 * _bytes_kept(device)


def _bytes_kept(device: torch.device) -> int:
    return _BYTES_KEPT_ON_A_CPU * (_TIMES_MORE_ON_A_GPU if is_a_gpu(device) else 1)


class Head(Protocol[Scores]):
    """Turns hidden states at chosen tokens into what a loss reads."""

    @property
    def reads_every_token(self) -> bool:
        """Whether it needs states from the last trained token on, which predicting the trained tokens does not."""

    def __call__(
        self, states: Tensor, sequences: Sequence[TokenSequence], places: Sequence[NDArray[np.int64]]
    ) -> Scores:
        """Score the sequences in their order. `states[places[i][j]]` is the state of token `j` of sequence `i`."""


@dataclass(frozen=True)
class VocabularyHead:
    """Scores each trained token under the model's own output layer."""

    reads_every_token = False

    module: nn.Module
    transform: LogitTransform
    vocabulary_size: int
    adds_in_place: bool = False
    """Whether the weight's gradient may go straight into its `grad`, where `torch.autograd.grad` would not see it."""
    detail: Detail = Detail.METRICS
    differentiates_entropy: bool = False
    temperature: float = 1.0

    @staticmethod
    def of_logits(vocabulary_size: int) -> "VocabularyHead":
        """Make a head for states that are logits already."""
        return VocabularyHead(nn.Identity(), LogitTransform(), vocabulary_size)

    def __call__(
        self, states: Tensor, sequences: Sequence[TokenSequence], places: Sequence[NDArray[np.int64]]
    ) -> TokenScores:
        before = [at[sequence.targets - 1] for sequence, at in zip(sequences, places, strict=True)]
        return self.score(states, np.concatenate(before), np.concatenate([it.ids[it.targets] for it in sequences]))

    def score(self, states: Tensor, places: NDArray[np.int64], tokens: NDArray[np.int32]) -> TokenScores:
        """Rate `tokens[i]` as the token that follows `states[places[i]]`."""
        needed, rows = np.unique(places, return_inverse=True)
        states = states.index_select(0, sent_to(states.device, needed))
        is_linear = is_plain(self.module, nn.Linear)
        # Each target once, sorted by token for bands and by row for chunks of rows.
        keys = tokens.astype(np.int64) * len(needed) + rows if is_linear else rows * self.vocabulary_size + tokens
        _, order, as_given = np.unique(keys, return_index=True, return_inverse=True)
        scores = (self._by_bands if is_linear else self._by_rows)(states, rows[order], tokens[order])
        index = sent_to(states.device, as_given)
        return TokenScores(*(values[index] for values in scores))

    def _by_bands(self, states: Tensor, rows: NDArray[np.int64], tokens: NDArray[np.int32]) -> TokenScores:
        """Score all rows against a band of the vocabulary at a time, so that the weight is read once."""
        weight, bias, device = cast(Tensor, self.module.weight), self.module.bias, states.device
        edges = _band_edges(len(states), weight)
        counts = np.diff(np.searchsorted(tokens, edges))
        columns = tokens - np.repeat(edges[:-1], counts)
        targets = map(Targets, *(sent_to(device, it, torch.long).split(counts.tolist()) for it in (rows, columns)))
        bands = [Band(slice(*span), its) for span, its in zip(pairwise(edges), targets, strict=True)]
        bytes_kept = _bytes_kept(device) if torch.is_grad_enabled() else 0
        in_place = self.adds_in_place and can_add_in_place(weight)
        job = Job(
            self.transform.over(self.temperature), bands, self.detail, bytes_kept, in_place, self.differentiates_entropy
        )
        return TokenScores(*LinearHead.apply(states, weight, bias, job))

    def _by_rows(self, states: Tensor, rows: NDArray[np.int64], tokens: NDArray[np.int32]) -> TokenScores:
        """Call any other head as a module on chunks of rows, so that its adapter or its hooks apply."""

        def score(some: Tensor, targets: Targets) -> TokenScores:
            logits = self.transform.over(self.temperature)(self.module(some[None])[0])
            return _scores_of(logits, targets, self.detail, self.differentiates_entropy)

        room = LOGITS_PER_CHUNK * (_TIMES_MORE_ON_A_GPU if is_a_gpu(states.device) else 1)
        size = max(1, room // self.vocabulary_size)
        counts = np.bincount(rows // size).tolist()
        targets = map(Targets, *(sent_to(states.device, it, torch.long).split(counts) for it in (rows % size, tokens)))
        chunks = zip(states.split(size), targets, strict=True)
        return joined([checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks])


def _band_edges(row_count: int, weight: Tensor) -> list[int]:
    if is_a_gpu(weight.device) and not Kernel.has_failed:  # uncompiled, a band has several temporaries in fp32
        room = _BYTES_IN_A_GPU_BAND // compute_dtype(weight).itemsize
    else:
        room = min(LOGITS_PER_CHUNK, _LOGITS_IN_A_CPU_CACHE) if weight.is_cpu else LOGITS_PER_CHUNK
    width = max(room // row_count // _NARROWEST_BAND * _NARROWEST_BAND, min(_NARROWEST_BAND, room // 64), 1)
    aligned = len(weight) - len(weight) % _ALIGNMENT
    return sorted({*range(0, aligned, width), aligned, len(weight)})


def _scores_of(logits: Tensor, targets: Targets, detail: Detail, differentiates_entropy: bool) -> TokenScores:
    rows, tokens = targets
    log_probs = logits.log_softmax(dim=-1)
    scores = TokenScores(log_probs[rows, tokens], *logits.new_zeros(4, len(rows)))
    with torch.no_grad():
        if detail >= Detail.METRICS:
            scores = scores._replace(
                entropies=-log_probs.exp().mul_(log_probs).nansum(dim=-1)[rows],  # a ruled-out token gives 0 * -inf
                mean_logits=logits.mean(dim=-1)[rows],
                is_top=logits[rows, tokens] == logits.amax(dim=-1)[rows],
            )
        if detail >= Detail.COLLISIONS:
            scores = scores._replace(log_collisions=(2 * log_probs).logsumexp(dim=-1)[rows])
    if differentiates_entropy:
        scores = scores._replace(entropies=-(log_probs.exp() * log_probs.clamp(min=-1e30)).sum(dim=-1)[rows])
    return scores
