"""Tokenises the texts of many rows in one call, and maps spans of characters to tokens."""

import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from truestep.data.encoding.long_texts import LongText
from truestep.data.examples import TokenSequence, shared_length

_CHARACTERS_A_CALL = 1_000_000  # the tokenizer takes over 100 bytes for each

Ids = NDArray[np.int32]


class Tokenised(NamedTuple):
    ids: Ids
    special_tokens_mask: Sequence[int]
    """For a plain text's first and last token, at least, whether the tokenizer added it."""
    covering: Callable[[int, int], slice]
    """Finds the tokens that overlap a span of characters, in a rendered dialogue."""


class Plan(NamedTuple):
    """The texts that a row needs tokenised, and how their tokens become its sequences."""

    texts: list[str]
    are_plain: bool
    """Whether the tokenizer adds its special tokens. A chat template has spelt them out."""
    finish: Callable[[list[Tokenised]], list[TokenSequence]]


class Batcher:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer

    def carry_out(self, plans: Sequence[Plan]) -> list[list[TokenSequence]]:
        usual = [plan for plan in plans if not self._is_long(plan)]
        plain = self._by_the_tokenizer([it for plan in usual if plan.are_plain for it in plan.texts], are_plain=True)
        rendered = self._rendered([it for plan in usual if not plan.are_plain for it in plan.texts])

        def tokenised(plan: Plan) -> list[Tokenised]:
            if not self._is_long(plan):
                return [next(plain if plan.are_plain else rendered) for _ in plan.texts]
            texts = (LongText(it, self._tokenizer, adds_special_tokens=plan.are_plain) for it in plan.texts)
            return [Tokenised(it.ids, it.added_at_the_ends, it.covering) for it in texts]

        return [plan.finish(tokenised(plan)) for plan in plans]

    def one_rendered(self, text: str) -> Tokenised:
        return next(self._rendered([text]))

    def _is_long(self, plan: Plan) -> bool:
        return sum(map(len, plan.texts)) > _CHARACTERS_A_CALL and getattr(self._tokenizer, "is_fast", False)

    def _rendered(self, texts: list[str]) -> Iterator[Tokenised]:
        """Tokenise rendered dialogues. Where it can, it sums token sizes, as offsets take a third of the time."""
        if (sizes := self._token_sizes) is None:
            yield from self._by_the_tokenizer(texts, are_plain=False)
            return
        self._tokenizer("")  # which clears the backend of an earlier call's padding and truncation
        encodings = self._tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        for text, encoding in zip(texts, encodings, strict=True):
            ids = encoding.ids
            bounds = [0, *accumulate(map(sizes.__getitem__, ids))]
            if bounds[-1] == len(text.encode()) and unicodedata.is_normalized("NFC", text):
                yield Tokenised(np.array(ids, np.int32), (), _by_bytes(text, bounds))
            else:
                yield from self._by_the_tokenizer([text], are_plain=False)

    def _by_the_tokenizer(self, texts: list[str], *, are_plain: bool) -> Iterator[Tokenised]:
        unwanted = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
        batch = self._tokenizer(texts, add_special_tokens=are_plain, return_special_tokens_mask=are_plain, **unwanted)
        for place, (text, ids) in enumerate(zip(texts, batch["input_ids"], strict=True)):
            if encodings := getattr(batch, "encodings", None):
                covering = _by_offsets(encodings[place].token_to_chars, range(len(ids)))
            else:
                covering = _by_prefixes(text, ids, self._tokenizer)
            added = batch["special_tokens_mask"][place] if are_plain else ()
            yield Tokenised(np.array(ids, np.int32), added, covering)

    @cached_property
    def _token_sizes(self) -> list[int] | None:
        """Each token's size in bytes, if the tokenizer is byte-level and adds nothing, so that sums can be checked."""
        tokenizer = self._tokenizer
        methods = [getattr(type(tokenizer), name, None) for name in ("__call__", "_encode_plus")]
        if methods != [PreTrainedTokenizerFast.__call__, PreTrainedTokenizerFast._encode_plus]:
            return None
        backend = tokenizer.backend_tokenizer
        kinds = [type(it).__name__ for it in (backend.decoder, backend.model, backend.normalizer)]
        is_byte_level = kinds in (["ByteLevel", "BPE", "NoneType"], ["ByteLevel", "BPE", "NFC"])
        if not is_byte_level or backend.model.unk_token or backend.model.end_of_word_suffix:
            return None
        vocabulary = backend.get_vocab()
        sizes = [0] * (max(vocabulary.values()) + 1)
        for token, number in vocabulary.items():
            sizes[number] = len(token)  # a character stands for a byte
        for number, token in backend.get_added_tokens_decoder().items():
            sizes[number] = len(token.content.encode())
        probe = "a b\n\xe9"
        ids = tokenizer(probe, add_special_tokens=False)["input_ids"]
        return sizes if sum(sizes[it] for it in ids) == len(probe.encode()) else None


def _by_bytes(text: str, bounds: list[int]) -> Callable[[int, int], slice]:
    def covering(start: int, end: int) -> slice:
        if not text.isascii():
            start, end = len(text[:start].encode()), len(text[:end].encode())
        return slice(bisect_right(bounds, start) - 1, bisect_left(bounds, end))

    return covering


def _by_offsets(span: Callable[[int], tuple[int, int]], places: range) -> Callable[[int, int], slice]:
    def covering(start: int, end: int) -> slice:
        first = bisect_right(places, start, key=lambda place: span(place)[1])
        return slice(first, bisect_left(places, end, lo=first, key=lambda place: span(place)[0]))

    return covering


def _by_prefixes(text: str, ids: list[int], tokenizer: PreTrainedTokenizerBase) -> Callable[[int, int], slice]:
    def covering(start: int, end: int) -> slice:
        prefixes = tokenizer([text[:start], text[:end]], add_special_tokens=False, verbose=False)["input_ids"]
        return slice(*(shared_length(ids, prefix) for prefix in prefixes))

    return covering
