"""The names that people give to columns, by the role that a column plays."""

import re
from functools import lru_cache

ALIASES: dict[str, tuple[str, ...]] = {
    "prompt": ("prompt", "instruction", "question", "q", "query", "input", "problem", "user", "human"),
    "completion": ("completion", "output", "response", "answer", "a", "solution", "assistant"),
    "chosen": ("chosen", "preferred_output", "chosen_response", "response_chosen", "preferred", "accepted"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response", "response_rejected", "reject"),
    "messages": ("messages", "conversations", "conversation", "dialogue", "chat"),
    "text": ("text",),
    "context": ("input", "context"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
KNOWN = frozenset(
    {name for names in ALIASES.values() for name in names} | {"input_ids", "prompt_ids", "chosen_ids", "rejected_ids"}
)


@lru_cache(maxsize=4096)
def normal(name: object) -> str:
    """Normalise a column name: drop case, spacing, punctuation, and the `(2)` that tells equal headers apart."""
    return re.sub(r"[\W_]+", "_", re.sub(r" \(\d+\)$", "", str(name)).casefold()).strip("_") or str(name).strip()


def role_named(name: str) -> str:
    """Return the role that `--columns` means by a name. `input` is the context, as in Alpaca."""
    for role in ("context", *ALIASES):
        if normal(name) in ALIASES[role]:
            return role
    raise ValueError(f"{name!r} is not a role. The roles are {', '.join(ALIASES)}")
