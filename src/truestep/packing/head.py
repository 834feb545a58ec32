"""The vocabulary head, run only where a token is trained and on a part of the logits at a time."""

from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from truestep.models.devices import sent_to
from truestep.packing.in_place import can_add_in_place, is_plain
from truestep.packing.linear_head import Band, Job, LinearHead
from truestep.packing.scores import Detail, LogitTransform, Targets, TokenScores

LOGITS_PER_CHUNK = 2**24  # 64 MB in fp32
_LOGITS_IN_A_CPU_CACHE = 2**20
_NARROWEST_BAND = 256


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
        order = np.argsort(tokens if is_linear else rows, kind="stable")
        scores = (self._by_bands if is_linear else self._by_rows)(states, rows[order], tokens[order], detail)
        as_given = sent_to(states.device, np.argsort(order))
        return TokenScores(*(values[as_given] for values in scores))

    def _by_bands(
        self, states: Tensor, rows: NDArray[np.int64], tokens: NDArray[np.int32], detail: Detail
    ) -> TokenScores:
        """All rows against a band of the vocabulary at a time, which goes over the weight and its gradient once."""
        room = min(LOGITS_PER_CHUNK, _LOGITS_IN_A_CPU_CACHE) if states.is_cpu else LOGITS_PER_CHUNK
        width = max(room // len(states) // _NARROWEST_BAND * _NARROWEST_BAND, min(_NARROWEST_BAND, room // 64), 1)
        weight, bias = cast(Tensor, self.module.weight), self.module.bias
        starts = np.arange(0, len(weight), width)
        counts = np.bincount(tokens // width, minlength=len(starts)).tolist()
        targets = (sent_to(states.device, it, torch.long).split(counts) for it in (rows, tokens % width))
        bands = [Band(slice(start, start + width), Targets(*its)) for start, *its in zip(starts, *targets, strict=True)]
        job = Job(
            self.transform, bands, detail, torch.is_grad_enabled(), self.adds_in_place and can_add_in_place(weight)
        )
        return TokenScores(*LinearHead.apply(states, weight, bias, job))

    def _by_rows(
        self, states: Tensor, rows: NDArray[np.int64], tokens: NDArray[np.int32], detail: Detail
    ) -> TokenScores:
        """Any other head is called as a module, so that its adapter or its hooks apply."""

        def score(some: Tensor, targets: Targets) -> TokenScores:
            return _scores_of(self.transform(self.module(some[None])[0]), targets, detail)

        size = max(1, LOGITS_PER_CHUNK // self.vocabulary_size)
        counts = np.bincount(rows // size).tolist()
        targets = map(Targets, *(sent_to(states.device, it, torch.long).split(counts) for it in (rows % size, tokens)))
        chunks = zip(states.split(size), targets, strict=True)
        return TokenScores.joined([checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks])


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
