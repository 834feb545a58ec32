"""Builds the token cache's key from everything that decides a table's tokens."""

import hashlib
import json
from functools import cache
from importlib.metadata import version
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from truestep import __version__
from truestep.config import roles


def key_of(*facts: object) -> str:
    return hashlib.sha256(json.dumps([_code(), *facts], default=repr).encode()).hexdigest()[:32]


def tokenizer_facts(tokenizer: PreTrainedTokenizerBase | None) -> list[object] | None:
    """Describes a tokenizer for the key. Returns None if it runs Python code of its own, which no key can describe."""
    if tokenizer is None:
        return []
    kind, backend = type(tokenizer), getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or not kind.__module__.startswith("transformers.") or "apply_chat_template" in vars(tokenizer):
        return None
    tokenizer("")  # the backend remembers the padding and truncation of the last call
    try:
        description = hashlib.sha256(backend.to_str().encode()).hexdigest()
    except Exception:  # all that a backend with a part written in Python raises
        return None
    options = ("chat_template", "special_tokens_map", "split_special_tokens")
    return [kind.__qualname__, description, *(getattr(tokenizer, name, None) for name in options)]


@cache
def _code() -> list[str]:
    """Hashes the code that makes tokens, so that any change to it, released or not, misses the cache."""
    hasher = hashlib.sha256()
    for path in [*sorted(Path(__file__).parents[1].rglob("*.py")), Path(roles.__file__)]:
        hasher.update(path.read_bytes())
    return [hasher.hexdigest(), __version__, *map(version, ("transformers", "tokenizers", "jinja2"))]
