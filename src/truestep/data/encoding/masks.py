"""Marks the tokens to train, by their position in a text that was tokenised whole."""

from collections.abc import Sequence

import numpy as np
from transformers import PreTrainedTokenizerBase

from truestep.data.encoding.spans import Rendering, Span
from truestep.data.encoding.tokenizer_calls import Ids, Tokenised
from truestep.data.examples import TokenSequence, shared_length


def trained_from(start: int, ids: Ids) -> TokenSequence:
    trained = np.ones(len(ids), dtype=bool)
    trained[:start] = False
    return TokenSequence(ids, trained)


def after_prompt(prompt: Ids, wholes: Sequence[Ids]) -> list[TokenSequence]:
    """Train what follows the prompt. Its own tokens only locate its end: a token that spans that is trained."""
    start = min(shared_length(prompt, whole) for whole in wholes)
    return [trained_from(start, whole) for whole in wholes]


def between_prefixes(prefixes: Sequence[Ids], whole: Ids) -> TokenSequence:
    """Train from the end of the first prefix to that of the second, from the third to the fourth, and so on."""
    bounds, trained = [shared_length(prefix, whole) for prefix in prefixes], np.zeros(len(whole), dtype=bool)
    for start, end in zip(bounds[::2], bounds[1::2], strict=True):
        trained[start:end] = True
    return TokenSequence(whole, trained)


def of_spans(rendering: Rendering, found: Tokenised, tokenizer: PreTrainedTokenizerBase) -> TokenSequence:
    """Train the tokens that overlap the rendering's spans, each with its span's weight."""
    sequence = TokenSequence(found.ids, np.zeros(len(found.ids), dtype=bool))
    for span in rendering.spans:
        tokens = found.covering(span.start, span.end)
        sequence.trained[tokens] = span.weight > 0
        if span.weight not in (0, 1):
            sequence.weights = sequence.weights_or_ones
            sequence.weights[tokens] = span.weight
    for span in sorted(rendering.spans, reverse=True):  # from the end, since parting a token moves the later ones
        if span.splits_whitespace:
            sequence = _parted_at(span, rendering.text, sequence, found, tokenizer)
    return sequence


def _parted_at(
    span: Span, text: str, sequence: TokenSequence, found: Tokenised, tokenizer: PreTrainedTokenizerBase
) -> TokenSequence:
    """Part a token of whitespace that spans the prompt's end, since at inference the prompt has its first half."""
    place = found.covering(span.start, span.end).start
    if found.covering(span.start - 1, span.start).start != place:
        return sequence
    written = text[span.start : span.end]
    size = len(written) - len(written.lstrip())
    token = tokenizer.convert_ids_to_tokens(int(sequence.ids[place]))  # it has a character for each of whitespace
    halves = tokenizer.convert_tokens_to_ids([token[:-size], token[-size:]])
    if None in halves or tokenizer.unk_token_id in halves or tokenizer.decode(halves[1:]) != written[:size]:
        return sequence
    weights = None if sequence.weights is None else np.insert(sequence.weights, place, 1)
    parted = TokenSequence(
        np.insert(sequence.ids, place, halves[0]), np.insert(sequence.trained, place, False), weights
    )
    parted.ids[place + 1] = halves[1]
    return parted
