"""Converts messages, as each tool writes them, to the form that chat templates take."""

import math
import re
from collections.abc import Mapping
from difflib import get_close_matches
from functools import lru_cache

from truestep.config.roles import ALIASES, normal
from truestep.data.formats.content import SOURCES, Message
from truestep.data.formats.fields import Fields, as_text, required, unpacked, weight, without_nulls, wrong_shape
from truestep.data.formats.flags import WEIGHTS, plain_name
from truestep.data.formats.parts import read_parts
from truestep.data.formats.tools import tool_calls
from truestep.data.rows import MAX_CHARACTERS, RowError, check_depth

STATED_REASONING = "stated_reasoning"
"""The key of reasoning that is to be trained under any template. The other keys are a template's own."""
REASONING_KEYS = (STATED_REASONING, "reasoning_content", "thinking", "reasoning")
USUAL_ROLES = frozenset({"system", "developer", "user", "assistant", "tool", "ipython"})
UTTERANCE = ("text", "content", "message")
_ROLES = {
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bot", "chatbot", "model", "ai", "bing", "bard"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response"], "tool"),
    "tool_call": "function_call",
}
_KEYS = {"from": "role", "value": "content", "tool_call": "function_call"} | {
    key: key for key in ("role", "content", "name", "tool_calls", "tool_call_id", "function_call")
}
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content|value)["']\s*:""", re.IGNORECASE)
_NAMES_A_SPEAKER = re.compile(
    rf"""["'](role|from)["']\s*:\s*["']\s*({"|".join(sorted({*USUAL_ROLES, *_ROLES}))})\s*["']""", re.IGNORECASE
)
_HAS_CONTENT = re.compile(r"""["'](content|value|tool_calls)["']\s*:""", re.IGNORECASE)
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def holds_messages(value: object) -> bool:
    """Tell whether a value holds messages. Text must plainly spell them out, since an answer may be other JSON."""
    if isinstance(value, str):
        return bool(_MESSAGES_AS_TEXT.match(value) and _NAMES_A_SPEAKER.search(value) and _HAS_CONTENT.search(value))
    return isinstance(value, list | tuple | Mapping) or getattr(value, "ndim", 0) > 0


def messages(fields: Fields, name: str, *, may_be_one: bool = False) -> list[Message]:
    value = required(fields, name)
    if type(value) is not list:
        value = unpacked(value, name, "a list of messages")
        value = [value] if may_be_one and isinstance(value, Mapping) else value
    if not isinstance(value, list | tuple) or not value:
        raise wrong_shape(name, "a list of messages", value)
    turns: list[Message] = []
    for index, item in enumerate(value):
        if type(item) is dict and len(item) == 2:  # nearly all are this plain, and there may be millions
            role, content = item.get("role"), item.get("content")
            if type(role) is str and role in USUAL_ROLES and type(content) is str:
                if not content.isascii() or len(content) > MAX_CHARACTERS:
                    as_text(content, f"{name}[{index}].content")
                turns.append({"role": role, "content": content})
                continue
        _add(turns, item, f"{name}[{index}]")
    return turns


def transcript(text: str) -> list[Message] | None:
    """Split a text in the `Human:` and `Assistant:` style into turns. Returns None for any other text."""
    before, *parts = _SPEAKER.split(text)
    if before.strip() or len(parts) < 4:
        return None
    return [turn(_role(speaker), said.strip()) for speaker, said in zip(parts[::2], parts[1::2], strict=True)]


def is_part_of(thought: str, text: object) -> bool:
    """Tell whether a text has the reasoning in it already, however the two are spaced."""
    return isinstance(text, str) and "".join(thought.split()) in "".join(text.split())


def role_of(written: object) -> str | None:
    """Return the usual name of a speaker, or None for one that is not known."""
    return role if isinstance(written, str) and (role := _role(written)) in USUAL_ROLES else None


def _add(turns: list[Message], item: object, name: str) -> None:
    """Append the turns that one item stands for. A tool's results are turns of their own."""
    message = _with_usual_keys(item, name)
    is_call = message["role"] == "function_call"
    if is_call:
        message |= {"role": "assistant", "tool_calls": message.pop("content", None) or "nothing"}
    elif "function_call" in message:
        message["tool_calls"] = message.pop("function_call")
    calls = tool_calls(given, f"{name}.tool_calls") if (given := message.pop("tool_calls", None)) else []
    if "candidates" in message and "content" not in message:
        raise RowError(f"field '{name}' has 'candidates', which only a pair's last turn may have, in dpo")

    may_be_silent = calls or any(key in message for key in REASONING_KEYS)
    parts = read_parts(message.get("content", "" if may_be_silent else None), f"{name}.content", may_have_images=True)
    message["content"] = parts.text
    if parts.images:
        message[SOURCES] = parts.images
    if calls or parts.calls:
        message["tool_calls"] = calls + parts.calls
    if any(parts.thoughts):
        message[STATED_REASONING] = "".join(parts.thoughts)
    if parts.flags:
        message.setdefault("train_detail", parts.flags)

    turns += parts.results
    if is_call and turns and _can_take_calls(turns[-1], message):
        turns[-1].setdefault("tool_calls", []).extend(calls)
        turns[-1] = message | turns[-1]
    elif message["content"] or "tool_calls" in message or not parts.results:
        turns.append(message)


def _with_usual_keys(item: object, name: str) -> Message:
    if isinstance(item, str) and item.startswith("{"):
        item = unpacked(item, name, "a message")
    present = without_nulls(item)  # templates test for a key's presence
    message = {_KEYS.get(normal(key), key): value for key, value in present.items()}
    message |= {key: present[key] for key in ("role", "content") if key in present}
    if "content" not in message and "parts" in message:  # Gemini, where the role may be left out
        parts = message.pop("parts")
        message = {"role": "user", "content": [parts] if isinstance(parts, Mapping) else parts} | message
    for key, others in (("role", ("author",)), ("content", UTTERANCE)):
        if key not in message and (other := next((it for it in message if normal(it) in others), None)):
            message[key] = message.pop(other)
    if not isinstance(message.get("role"), str):
        raise wrong_shape(name, "a message with 'role' and 'content'", item)
    check_depth(message)
    role = message["role"] = _role(message["role"])
    # Templates print or skip a role that they do not know, and its turns would go untrained.
    if meant := _misspelling_of(role):
        raise wrong_shape(f"{name}.role", repr(meant), role)

    if weights := [key for key in message if plain_name(key) in WEIGHTS]:
        message["weight"] = math.prod([weight(message.pop(key), f"{name}.{key}") for key in weights])
    if role in ("assistant", "function_call") and not any(key in message for key in REASONING_KEYS):
        # A `rationale` is as likely a grader's.
        keys = (key for key in message if normal(key) in ALIASES["reasoning"] and normal(key) != "rationale")
        if key := next((key for key in keys if isinstance(message[key], str)), ""):
            thought = as_text(message[key], f"{name}.{key}")
            message |= {} if is_part_of(thought, message.get("content")) else {STATED_REASONING: thought}
    return message


def _can_take_calls(earlier: Message, call: Message) -> bool:
    """Tell whether a call that is written as a turn of its own belongs to the turn before, with nothing lost."""
    shared_keys = (earlier.keys() & call.keys()) - {"content", "tool_calls"}
    return all(earlier[key] == call[key] for key in shared_keys)


@lru_cache(maxsize=256)
def _role(written: str) -> str:
    role = normal(written)
    return _ROLES.get(role, role if role in (*USUAL_ROLES, "function_call") else written.strip().lower())


@lru_cache(maxsize=256)
def _misspelling_of(role: str) -> str | None:
    nearest = get_close_matches(role, ["assistant", "system"], n=1, cutoff=0.85)
    return nearest[0] if nearest and nearest[0] != role else None
