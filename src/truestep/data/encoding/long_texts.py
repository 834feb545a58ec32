"""Tokenises a very long text in overlapping windows, since a tokenizer's memory is a large multiple of its input."""

from array import array
from bisect import bisect_right
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

_WINDOW, _OVERLAP = 50_000, 2_000  # characters
_ROOM_FOR_A_WINDOW = 40_000_000  # bytes


class _Window(NamedTuple):
    """The tokens of `text[opening:...]` that start at or after the character `start`."""

    opening: int
    start: int
    tokens_before: int


class LongText:
    """A text's tokens. They are those of the whole text, unless one depends on characters over `_OVERLAP` away."""

    def __init__(self, text: str, tokenizer: PreTrainedTokenizerBase, *, adds_special_tokens: bool) -> None:
        self._text, self._tokenizer = text, tokenizer
        self._windows: list[_Window] = []
        before, after = self._added_around() if adds_special_tokens else ([], [])
        tokens, window = array("i", before), _Window(0, 0, len(before))
        while True:
            self._windows.append(window)
            ids, starts, _ = self._tokenised(window)
            # The last tokens may be cut short, so the next window takes over at a token well before them.
            kept = int(np.searchsorted(starts, window.start + _WINDOW))
            tokens.frombytes(ids[:kept].tobytes())
            if kept == len(ids) and window.start + _WINDOW >= len(text):
                break
            start = int(starts[kept]) if kept < len(ids) else window.start + _WINDOW
            opening = int(starts[min(int(np.searchsorted(starts, start - _OVERLAP)), kept - 1)]) if kept else start
            window = _Window(opening, start, window.tokens_before + kept)

        tokens.extend(after)
        self.ids = np.frombuffer(tokens, dtype=np.int32)
        self.added_at_the_ends = [len(before), len(after)]

    def covering(self, start: int, end: int) -> slice:
        """Find the tokens that overlap a span of characters."""
        first, last = self._window_at(start), self._window_at(end)
        return slice(
            first.tokens_before + int(np.searchsorted(self._tokenised(first)[2], start, side="right")),
            last.tokens_before + int(np.searchsorted(self._tokenised(last)[1], end)),
        )

    def _window_at(self, place: int) -> _Window:
        return self._windows[bisect_right(self._windows, place, key=lambda it: it.start) - 1]

    def _tokenised(self, window: _Window) -> tuple[NDArray[np.int32], NDArray[np.int64], NDArray[np.int64]]:
        """Return a window's tokens, and the characters of the whole text at which they start and end."""
        bytes(_ROOM_FOR_A_WINDOW)  # raises MemoryError where the tokenizer would abort the process
        piece = self._text[window.opening : window.start + _WINDOW + _OVERLAP]
        found = self._tokenizer(piece, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = np.array(found["offset_mapping"], dtype=np.int64).reshape(-1, 2).T + window.opening
        first = np.searchsorted(starts, window.start)
        return np.array(found["input_ids"], dtype=np.int32)[first:], starts[first:], ends[first:]

    def _added_around(self) -> tuple[list[int], list[int]]:
        found = self._tokenizer("a", return_special_tokens_mask=True)
        ids, is_added = found["input_ids"], found["special_tokens_mask"]
        return ids[: is_added.index(0)], ids[len(ids) - is_added[::-1].index(0) :]
