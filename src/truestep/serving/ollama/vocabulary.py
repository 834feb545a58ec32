"""Makes Ollama split text into the tokens that the model was trained on, as far as its importer allows."""

import json
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils import cached_file

from truestep.serving.ollama.files import edited

_PIECES = "tokenizer.model"
_SINGLE_DIGITS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
"""Qwen2's rule for splitting text into words. Ollama knows a rule only by the checksum of its pattern."""
_KNOWN_RULES = ([_SINGLE_DIGITS], [_SINGLE_DIGITS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")])  # and Llama 3's
_TWO_DIGITS = re.compile(r"\d\d", re.ASCII)


class Vocabulary:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, origins: Iterable[str]) -> None:
        """`origins` name the models whose files may have the tokenizer's SentencePiece model."""
        backend = getattr(tokenizer, "backend_tokenizer", None)
        described = json.loads(backend.to_str()) if backend else {}
        self._added = tokenizer.get_added_vocab()
        first = described.get("pre_tokenizer") or {}
        self._steps: list[dict[str, Any]] = first.get("pretokenizers", [first])
        self._is_of_bytes = any(it.get("type") == "ByteLevel" for it in self._steps)
        self._pieces = None if self._is_of_bytes else next(filter(None, map(_pieces_of, origins)), None)
        self._rules = [it["pattern"].get("Regex") for it in self._steps if it.get("type") == "Split"]
        self._adds_space = "\u2581" in "".join(tokenizer.tokenize(f"{tokenizer.eos_token}a")[1:])
        words = tokenizer.get_vocab().keys() - self._added.keys()
        # Ollama lacks GPT-2's rule, and falls back on one that cuts "can't" in three. Qwen2's is far nearer.
        self._borrows_rule = self._is_of_bytes and not self._rules and not any(map(_TWO_DIGITS.search, words))

    @property
    def obstacle(self) -> str | None:
        if self._is_of_bytes or self._pieces:
            return None
        return f"its tokenizer is not byte-level BPE, and no {_PIECES} of SentencePiece was found for it"

    def difference(self, architecture: str) -> str | None:
        """Tell where Ollama would still give the model other tokens than transformers does."""
        if self._borrows_rule:
            return (
                "A prompt that has a blank line may get another answer in Ollama than in `truestep chat`, since Ollama "
                "turns it into other tokens than this model's tokenizer does. Use single line breaks in prompts."
            )
        if self._is_of_bytes and self._rules not in _KNOWN_RULES:
            return "Ollama may not know this tokenizer's rule for splitting text, which can change an answer."
        if self._pieces and not self._adds_space and not architecture.startswith("Gemma3"):
            return "Ollama puts a space after each special token, unlike this tokenizer, which can change an answer."
        return None

    def complete(self, folder: Path) -> None:
        if self._pieces:
            shutil.copyfile(self._pieces, folder / _PIECES)
            (folder / "added_tokens.json").write_text(json.dumps(self._added, indent=2), encoding="utf-8")
        if self._borrows_rule:
            # The pattern matches all of a text, and neighbouring matches are joined. So only Ollama is affected.
            idle = {"type": "Split", "pattern": {"Regex": _SINGLE_DIGITS}, "behavior": "Contiguous", "invert": False}
            with edited(folder / "tokenizer.json") as described:
                described["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [idle, *self._steps]}

    def remove_stale(self, folder: Path) -> None:
        """Delete an earlier export's SentencePiece model, which Ollama would prefer to `tokenizer.json`."""
        if not self._pieces:
            (folder / _PIECES).unlink(missing_ok=True)


def _pieces_of(name: str) -> str | None:
    with suppress(OSError, ValueError):
        return cached_file(name, _PIECES)
    return None
