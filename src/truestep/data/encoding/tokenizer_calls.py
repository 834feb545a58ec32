"""Tokenising many texts in one call, each as its row asks."""

import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerFast

from truestep.data.examples import TokenSequence, shared_length


class Tokenised(NamedTuple):
    ids: list[int]
    added: Sequence[int]
    """For each token of a plain text, whether the tokenizer put it there."""
    covering: Callable[[int, int], slice]
    """For a rendered dialogue, the tokens that overlap a span of characters."""


class Plan(NamedTuple):
    """The texts that a row needs tokenised, and how their tokens become its sequences."""

    texts: list[str]
    are_plain: bool
    """Whether the tokenizer adds its special tokens. A chat template has spelt them out."""
    finish: Callable[[list[Tokenised]], list[TokenSequence]]


class Batcher:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def carry_out(self, plans: Sequence[Plan]) -> list[list[TokenSequence]]:
        plain = self._by_the_tokenizer([it for plan in plans if plan.are_plain for it in plan.texts], are_plain=True)
        rendered = self._rendered([it for plan in plans if not plan.are_plain for it in plan.texts])
        return [plan.finish([next(plain if plan.are_plain else rendered) for _ in plan.texts]) for plan in plans]

    def _rendered(self, texts: list[str]) -> Iterator[Tokenised]:
        """Tracking offsets is about a third of a tokenizer's work. Where each token is known bytes, they add up."""
        if (sizes := self._bytes_of_tokens) is None:
            yield from self._by_the_tokenizer(texts, are_plain=False)
            return
        self._tokenizer("")  # which clears the backend of an earlier call's padding and truncation
        encodings = self._tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        for text, encoding in zip(texts, encodings, strict=True):
            ids = encoding.ids
            bounds = [0, *accumulate(map(sizes.__getitem__, ids))]
            if bounds[-1] == len(text.encode()) and unicodedata.is_normalized("NFC", text):
                yield Tokenised(ids, (), _by_bytes(text, bounds))
            else:
                yield from self._by_the_tokenizer([text], are_plain=False)

    def _by_the_tokenizer(self, texts: list[str], *, are_plain: bool) -> Iterator[Tokenised]:
        batch = self._tokenizer(
            texts,
            add_special_tokens=are_plain,
            return_special_tokens_mask=are_plain,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )
        encodings = getattr(batch, "encodings", None)
        for place, (text, ids) in enumerate(zip(texts, batch["input_ids"], strict=True)):
            covering = _by_offsets(encodings[place]) if encodings else _by_prefixes(text, ids, self._tokenizer)
            yield Tokenised(ids, batch["special_tokens_mask"][place] if are_plain else (), covering)

    @cached_property
    def _bytes_of_tokens(self) -> list[int] | None:
        """For a byte-level tokenizer that adds nothing to a text, so that a right total shows that nothing is lost."""
        tokenizer = self._tokenizer
        methods = [getattr(type(tokenizer), name, None) for name in ("__call__", "_encode_plus")]
        if methods != [PreTrainedTokenizerFast.__call__, PreTrainedTokenizerFast._encode_plus]:
            return None
        backend = tokenizer.backend_tokenizer
        if type(backend.decoder).__name__ != "ByteLevel" or type(backend.normalizer).__name__ not in (
            "NoneType",
            "NFC",
        ):
            return None
        if backend.model.__class__.__name__ != "BPE" or backend.model.unk_token or backend.model.end_of_word_suffix:
            return None
        vocabulary = backend.get_vocab()
        sizes = [0] * (max(vocabulary.values()) + 1)
        for token, number in vocabulary.items():
            sizes[number] = len(token)  # a character stands for a byte
        for number, token in backend.get_added_tokens_decoder().items():
            sizes[number] = len(token.content.encode())
        probe = "a b\n\xe9"
        adds_up = sum(sizes[it] for it in tokenizer(probe, add_special_tokens=False)["input_ids"]) == len(
            probe.encode()
        )
        return sizes if adds_up else None


def _by_bytes(text: str, bounds: list[int]) -> Callable[[int, int], slice]:
    def covering(start: int, end: int) -> slice:
        if not text.isascii():
            start, end = len(text[:start].encode()), len(text[:end].encode())
        return slice(bisect_right(bounds, start) - 1, bisect_left(bounds, end))

    return covering


def _by_offsets(encoding: Any) -> Callable[[int, int], slice]:
    def covering(start: int, end: int) -> slice:
        places, span = range(len(encoding)), encoding.token_to_chars
        first = bisect_right(places, start, key=lambda place: span(place)[1])
        return slice(first, bisect_left(places, end, lo=first, key=lambda place: span(place)[0]))

    return covering


def _by_prefixes(text: str, ids: list[int], tokenizer: Any) -> Callable[[int, int], slice]:
    def covering(start: int, end: int) -> slice:
        prefixes = tokenizer([text[:start], text[:end]], add_special_tokens=False, verbose=False)["input_ids"]
        return slice(*(shared_length(ids, prefix) for prefix in prefixes))

    return covering
