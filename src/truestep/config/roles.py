"""The names that people give to columns, by the role that a column plays."""

import json
import re
import shlex
from collections.abc import Mapping
from functools import lru_cache


def answer_names(side: str) -> tuple[str, ...]:
    """List the names of one of the two answers that a vote is about, such as `response_a` or `output1`."""
    stems = ("answer", "response", "output", "completion", "conversation")
    return tuple(f"{stem}{gap}{side}" for stem in stems for gap in ("_", ""))


ALIASES: dict[str, tuple[str, ...]] = {
    "prompt": ("prompt", "instruction", "question", "q", "query", "input", "problem", "user", "human"),
    "completion": ("completion", "output", "response", "answer", "a", "solution", "assistant"),
    "chosen": ("chosen", "preferred_output", "chosen_response", "response_chosen", "preferred", "accepted"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response", "response_rejected", "reject"),
    "messages": ("messages", "conversations", "conversation", "dialogue", "chat"),
    "text": ("text",),
    "context": ("input", "context"),
    "system": ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "tool_config": ("toolconfig", "tool_config"),
    "reasoning": (
        *("reasoning", "reasoning_content", "reasoning_trace", "thinking", "think", "thought", "thoughts"),
        *("cot", "complex_cot", "long_cot", "chain_of_thought", "rationale"),
    ),
    "answer_a": answer_names("a"),
    "answer_b": answer_names("b"),
    "winner": ("winner", "preference", "preferred", "better", "choice", "vote", "better_response_id"),
    "label": ("label",),
    **{role: (role,) for role in ("answers", "scores", "ranks", "margin")},
}
ABOUT_TRAINING = ("train", "weight", "ignore")
"""What `--columns` can also say of a column, in any format: it picks the rows, weights them, or is not read."""

# Their names are too common to tell a header from data.
_ORDINARY_WORDS = ("reasoning", "winner", "label", "answers", "scores", "ranks", "margin")
KNOWN = frozenset(
    {name for role, names in ALIASES.items() if role not in _ORDINARY_WORDS for name in names}
    | {"input_ids", "prompt_ids", "chosen_ids", "rejected_ids", "chosen_messages", "rejected_messages"}
    | {"contents", "text_input", "input_text", "output_text", "message_id", "parent_id"}
)


@lru_cache(maxsize=4096)
def normal(name: object) -> str:
    """Normalise a column name: drop case, spacing, punctuation, and the `(2)` that tells equal headers apart."""
    return re.sub(r"[\W_]+", "_", re.sub(r" \(\d+\)$", "", str(name)).casefold()).strip("_") or str(name).strip()


def role_named(name: str) -> str:
    """Return the role that `--columns` means by a name. `input` is the context, as in Alpaca."""
    for role in ("context", *ALIASES, *ABOUT_TRAINING):
        if normal(name) in ALIASES.get(role, (role,)):
            return role
    raise ValueError(f"{name!r} is not a role. The roles are {', '.join([*ALIASES, *ABOUT_TRAINING])}")


def ignored_columns(chosen: Mapping[str, str]) -> list[str]:
    """List the columns that `ignore` names. It is the one role that may have several."""
    return chosen["ignore"].split(",") if "ignore" in chosen else []


def columns_flag(chosen: Mapping[str, str], /, **more: object) -> str:
    """Spell the `--columns` that adds `more` to what is chosen already, ready to be pasted into a shell."""
    roles = {role: column for role, column in chosen.items() if column not in more.values()}
    roles |= {role: str(column) for role, column in more.items()}
    roles.pop("ignore", None)
    ignored = [*ignored_columns(chosen), *([str(more["ignore"]).replace(",", " ")] if "ignore" in more else [])]
    if any("," in column for column in roles.values()):
        text = json.dumps(roles | ({"ignore": ",".join(ignored)} if ignored else {}), ensure_ascii=False)
    else:
        text = ",".join([*map("=".join, roles.items()), *(f"ignore={column}" for column in ignored)])
    return f"`--columns {shlex.quote(text)}`"
