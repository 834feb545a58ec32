"""What decides a table's tokens, as the key under which they are cached."""

import hashlib
import json
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from truestep import __version__
from truestep.config import roles


def key_of(*facts: Any) -> str:
    return hashlib.sha256(json.dumps([_code(), *facts], default=repr).encode()).hexdigest()[:32]


def tokenizer_facts(tokenizer: Any) -> list[Any] | None:
    """None for a tokenizer that runs Python code of its own, which no key can describe."""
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
    options = [
        getattr(tokenizer, name, None) for name in ("chat_template", "special_tokens_map", "split_special_tokens")
    ]
    return [kind.__qualname__, description, *options]


@cache
def _code() -> list[str]:
    """Any change to the code that makes tokens misses the cache, released or not."""
    hasher = hashlib.sha256()
    for path in [*sorted(Path(__file__).parents[1].rglob("*.py")), Path(roles.__file__)]:
        hasher.update(path.read_bytes())
    return [hasher.hexdigest(), __version__, *map(version, ("transformers", "tokenizers", "jinja2"))]
