"""Tokenising many texts in one call, each as its row asks."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from truestep.data.examples import TokenSequence, shared_length


class Tokenised:
    """One text's tokens."""

    __slots__ = ("_encoding", "_text", "_tokenizer", "added", "ids")

    def __init__(self, ids: list[int], added: Sequence[int], encoding: Any, text: str, tokenizer: Any) -> None:
        self.ids, self._encoding, self._text, self._tokenizer = ids, encoding, text, tokenizer
        self.added = added
        """For each token of a plain text, whether the tokenizer put it there."""

    def covering(self, start: int, end: int) -> slice:
        """The tokens that overlap these characters."""
        if self._encoding is None:
            first, last = (
                shared_length(self.ids, self._tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"])
                for part in (self._text[:start], self._text[:end])
            )
            return slice(first, last)
        places, span = range(len(self.ids)), self._encoding.token_to_chars
        first = bisect_right(places, start, key=lambda place: span(place)[1])
        return slice(first, bisect_left(places, end, lo=first, key=lambda place: span(place)[0]))


class Plan(NamedTuple):
    """The texts that a row needs tokenised, and how their tokens become its sequences."""

    texts: list[str]
    are_plain: bool
    """Whether the tokenizer adds its special tokens. A chat template has spelt them out."""
    finish: Callable[[list[Tokenised]], list[TokenSequence]]


def carry_out(plans: Sequence[Plan], tokenizer: Any) -> list[list[TokenSequence]]:
    results = {
        are_plain: iter(
            _tokenise([it for p in plans if p.are_plain is are_plain for it in p.texts], are_plain, tokenizer)
        )
        for are_plain in (False, True)
    }
    return [plan.finish([next(results[plan.are_plain]) for _ in plan.texts]) for plan in plans]


def _tokenise(texts: list[str], are_plain: bool, tokenizer: Any) -> list[Tokenised]:
    if not texts:
        return []
    batch = tokenizer(
        texts,
        add_special_tokens=are_plain,
        return_special_tokens_mask=are_plain,
        return_attention_mask=False,
        return_token_type_ids=False,
        verbose=False,
    )
    added = batch["special_tokens_mask"] if are_plain else [()] * len(texts)
    encodings = getattr(batch, "encodings", None) or [None] * len(texts)
    return [Tokenised(*it, tokenizer) for it in zip(batch["input_ids"], added, encodings, texts, strict=True)]
