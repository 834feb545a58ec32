"""The vocabulary head, run only where a token is trained and on a part of the logits at a time."""

from dataclasses import dataclass
from itertools import pairwise
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from truestep.models.casts import compute_dtype
from truestep.models.devices import is_a_gpu, sent_to
from truestep.scoring.compiling import Kernel
from truestep.scoring.in_place import can_add_in_place, is_plain
from truestep.scoring.linear_head import Band, Job, LinearHead
from truestep.scoring.scores import Detail, LogitTransform, Targets, TokenScores

LOGITS_PER_CHUNK = 2**24  # 64 MB in fp32
_LOGITS_IN_A_CPU_CACHE = 2**20
_BYTES_KEPT_ON_A_CPU = 2**28
_TIMES_MORE_ON_A_GPU = 4  # which has few large kernels to launch, and no cache to fit
_BYTES_IN_A_GPU_BAND = 2**29
_NARROWEST_BAND = 256
_ALIGNMENT = 8  # a product whose width is no multiple of this misses a GPU's fast kernels


def workspace_bytes(device: torch.device) -> int:
    """About the most that the head takes for its logits, however many tokens it scores."""
    return 2 * _bytes_kept(device)


def _bytes_kept(device: torch.device) -> int:
    return _BYTES_KEPT_ON_A_CPU * (_TIMES_MORE_ON_A_GPU if is_a_gpu(device) else 1)


@dataclass(frozen=True)
class Head:
    module: nn.Module
    transform: LogitTransform
    vocabulary_size: int
    adds_in_place: bool = False
    """Whether the weight's gradient may go straight into its `grad`, where `torch.autograd.grad` would not see it."""

    def score(
        self, states: Tensor, places: NDArray[np.int64], tokens: NDArray[np.int32], detail: Detail = Detail.METRICS
    ) -> TokenScores:
        """How the model, in `states[places[i]]`, rates `tokens[i]` as the next token."""
        needed, rows = np.unique(places, return_inverse=True)
        states = states.index_select(0, sent_to(states.device, needed))
        is_linear = is_plain(self.module, nn.Linear)
        # Each target once, sorted by token for bands and by row for chunks of rows.
        keys = tokens.astype(np.int64) * len(needed) + rows if is_linear else rows * self.vocabulary_size + tokens
        _, order, as_given = np.unique(keys, return_index=True, return_inverse=True)
        scores = (self._by_bands if is_linear else self._by_rows)(states, rows[order], tokens[order], detail)
        index = sent_to(states.device, as_given)
        return TokenScores(*(values[index] for values in scores))

    def _by_bands(
        self, states: Tensor, rows: NDArray[np.int64], tokens: NDArray[np.int32], detail: Detail
    ) -> TokenScores:
        """All rows against a band of the vocabulary at a time, which goes over the weight and its gradient once."""
        weight, bias, device = cast(Tensor, self.module.weight), self.module.bias, states.device
        edges = _band_edges(len(states), weight)
        counts = np.diff(np.searchsorted(tokens, edges))
        columns = tokens - np.repeat(edges[:-1], counts)
        targets = map(Targets, *(sent_to(device, it, torch.long).split(counts.tolist()) for it in (rows, columns)))
        bands = [Band(slice(*span), its) for span, its in zip(pairwise(edges), targets, strict=True)]
        bytes_kept = _bytes_kept(device) if torch.is_grad_enabled() else 0
        job = Job(self.transform, bands, detail, bytes_kept, self.adds_in_place and can_add_in_place(weight))
        return TokenScores(*LinearHead.apply(states, weight, bias, job))

    def _by_rows(
        self, states: Tensor, rows: NDArray[np.int64], tokens: NDArray[np.int32], detail: Detail
    ) -> TokenScores:
        """Any other head is called as a module, so that its adapter or its hooks apply."""

        def score(some: Tensor, targets: Targets) -> TokenScores:
            return _scores_of(self.transform(self.module(some[None])[0]), targets, detail)

        room = LOGITS_PER_CHUNK * (_TIMES_MORE_ON_A_GPU if is_a_gpu(states.device) else 1)
        size = max(1, room // self.vocabulary_size)
        counts = np.bincount(rows // size).tolist()
        targets = map(Targets, *(sent_to(states.device, it, torch.long).split(counts) for it in (rows % size, tokens)))
        chunks = zip(states.split(size), targets, strict=True)
        return TokenScores.joined([checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks])


def _band_edges(row_count: int, weight: Tensor) -> list[int]:
    if is_a_gpu(weight.device) and not Kernel.has_failed:  # uncompiled, a band has several temporaries in fp32
        room = _BYTES_IN_A_GPU_BAND // compute_dtype(weight).itemsize
    else:
        room = min(LOGITS_PER_CHUNK, _LOGITS_IN_A_CPU_CACHE) if weight.is_cpu else LOGITS_PER_CHUNK
    width = max(room // row_count // _NARROWEST_BAND * _NARROWEST_BAND, min(_NARROWEST_BAND, room // 64), 1)
    aligned = len(weight) - len(weight) % _ALIGNMENT
    return sorted({*range(0, aligned, width), aligned, len(weight)})


def _scores_of(logits: Tensor, targets: Targets, detail: Detail) -> TokenScores:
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
    return scores
