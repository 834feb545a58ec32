"""From a model's logits to the weights that a token is drawn by, in the order that `generate` has."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from truestep.models.devices import sent_to
from truestep.rollout.sampling.rules import Rules

_FIRST_LOOK = 64  # the likeliest tokens, among which a CPU looks for top_p's last. A whole sort takes as long as a pass


class Penalties:
    """Changes the logits before the temperature, by what each completion and its prompt have so far."""

    def __init__(self, rules: Rules, prompts: Sequence[NDArray[np.int32]], size: int, device: torch.device) -> None:
        self._rules, self._prompts, self._seen = rules, prompts, None
        if rules.repetition_penalty != 1:
            seen = np.zeros((len(prompts), size), dtype=bool)
            for row, prompt in zip(seen, prompts, strict=True):
                row[prompt[prompt < size]] = True
            self._seen = sent_to(device, seen)

        banned_until = np.zeros(size, dtype=np.int64)
        banned_until[list(rules.begin_suppress_tokens)] = 1
        np.maximum.at(banned_until, list(rules.eos_token_id), rules.min_new_tokens)
        banned_until[list(rules.suppress_tokens)] = rules.max_new_tokens
        self._banned_until = sent_to(device, banned_until) if banned_until.any() else None

        self._by_history: list[Callable[..., Tensor]] = []
        if rules.sequence_bias:
            biases = {tuple(map(int, phrase)): float(bias) for phrase, bias in rules.sequence_bias}
            self._by_history.append(transformers.SequenceBiasLogitsProcessor(biases))
        if rules.no_repeat_ngram_size:
            self._by_history.append(transformers.NoRepeatNGramLogitsProcessor(rules.no_repeat_ngram_size))
        if phrases := [list(it) for it in rules.bad_words_ids if len(it) > 1 or it[0] not in rules.eos_token_id]:
            self._by_history.append(transformers.NoBadWordsLogitsProcessor(phrases))

    def __call__(self, logits: Tensor, rows: Tensor, written: Tensor, place: Tensor) -> Tensor:
        """Return the same tensor if there is no penalty. `rows` are the completions whose logits these are."""
        if self._by_history:  # one at a time, as they would read padding as tokens. Only these wait for the device
            each = zip(logits.split(1), rows.tolist(), strict=True)
            logits = torch.cat([self._after(it, self._prompts[row], written[row, : int(place)]) for it, row in each])
        if self._seen is not None:
            penalty = self._rules.repetition_penalty
            logits = torch.where(logits < 0, logits * penalty, logits / penalty).where(self._seen[rows], logits)
        if self._banned_until is not None:
            logits = logits + torch.where(place < self._banned_until, -torch.inf, 0.0)
        return logits

    def note(self, rows: Tensor, tokens: Tensor) -> None:
        if self._seen is not None:
            self._seen[rows, tokens] = torch.ones_like(tokens, dtype=torch.bool)

    def _after(self, logits: Tensor, prompt: NDArray[np.int32], written: Tensor) -> Tensor:
        history = torch.cat([sent_to(logits.device, prompt.astype(np.int64)), written])[None]
        for processor in self._by_history:
            logits = processor(history, logits)
        return logits


def tempered(logits: Tensor, temperature: float) -> Tensor:
    """Divide by the temperature, and shift each row so that its greatest is 0."""
    shifted = logits - logits.amax(dim=1, keepdim=True)
    return shifted if temperature == 1 else shifted.div_(temperature)


def filtered(weights: Tensor, rules: Rules) -> Tensor:
    """Set to 0 the weights of the tokens that are ruled out. Each row's greatest is 1.

    Tokens of equal weight stay or go together, so that the result does not depend on how a device sorts.
    """
    size, least = weights.shape[1], None
    if 0 < rules.top_k < size:
        top = weights.topk(rules.top_k).values
        least = top[:, -1:]
        if rules.top_p < 1:
            least = _last_within(top, rules.top_p * weights.where(weights >= least, 0).sum(dim=1, keepdim=True))
    elif rules.top_p < 1:
        least = _least_of_the_top(weights, rules.top_p * weights.sum(dim=1, keepdim=True))
    if least is not None or rules.min_p:
        weights = weights.masked_fill(weights < (rules.min_p if least is None else least.clamp(min=rules.min_p)), 0)

    if rules.typical_p < 1:
        typical: Any = transformers.TypicalLogitsWarper(rules.typical_p)
        weights = weights.masked_fill(typical(None, weights.nan_to_num(1).log()).isinf(), 0)
    # Hewitt et al. 2022. transformers' own eta sampling would wait for a GPU at each token.
    if rules.epsilon_cutoff:
        weights = _at_least(weights, rules.epsilon_cutoff)
    if eta := rules.eta_cutoff:
        entropies = torch.special.entr(weights / weights.sum(dim=1, keepdim=True)).sum(dim=1, keepdim=True)
        weights = _at_least(weights, (eta**0.5 / entropies.exp()).clamp(max=eta))
    return weights


def _at_least(weights: Tensor, probability: Tensor | float) -> Tensor:
    """Keep the tokens that are so likely, and the likeliest in any case."""
    least = torch.minimum(probability * weights.sum(dim=1, keepdim=True), weights.amax(dim=1, keepdim=True))
    return weights.masked_fill(weights < least, 0)


def _least_of_the_top(weights: Tensor, mass: Tensor, count: int = _FIRST_LOOK) -> Tensor:
    """Find the least weight among the fewest tokens that have this mass together."""
    if not weights.is_cpu or count >= weights.shape[1]:
        return _last_within(weights.sort(descending=True).values, mass)
    top = weights.topk(count).values
    least, is_short = _last_within(top, mass), top.sum(dim=1) < mass[:, 0]
    if is_short.any():
        least[is_short] = _least_of_the_top(weights[is_short], mass[is_short], 16 * count)
    return least


def _last_within(descending: Tensor, mass: Tensor) -> Tensor:
    return descending.gather(1, (descending.cumsum(dim=1)[:, :-1] < mass).sum(dim=1, keepdim=True))
