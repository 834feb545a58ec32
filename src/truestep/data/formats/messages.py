"""Converts messages and tools, as OpenAI and ShareGPT write them, to the form that chat templates take."""

import re
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from truestep.config.roles import normal
from truestep.data.formats.fields import Fields, as_text, required, unpacked, wrong_shape
from truestep.data.reading.json_files import parse_json
from truestep.data.rows import RowError, check_depth

Message = dict[str, Any]

USUAL_ROLES = frozenset({"system", "developer", "user", "assistant", "tool", "ipython"})
_ROLES = {
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bot", "chatbot", "model", "ai", "bing", "bard"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response"], "tool"),
    "tool_call": "function_call",
}
_KEYS = {"from": "role", "value": "content"} | {
    key: key for key in ("role", "content", "weight", "name", "tool_calls", "tool_call_id", "function_call")
}
_TEXT_PARTS = ("text", "input_text", "output_text")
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
    return [_message(item, f"{name}[{index}]") for index, item in enumerate(value)]


def transcript(text: str) -> list[Message] | None:
    """Split a text in the `Human:` and `Assistant:` style into turns. Returns None for any other text."""
    before, *parts = _SPEAKER.split(text)
    if before.strip() or len(parts) < 4:
        return None
    return [turn(_role(speaker), said.strip()) for speaker, said in zip(parts[::2], parts[1::2], strict=True)]


def _message(item: object, name: str) -> Message:
    if type(item) is dict and len(item) == 2:  # nearly all are this plain, and there may be millions
        role, content = item.get("role"), item.get("content")
        if type(role) is str and role in USUAL_ROLES and type(content) is str:
            return {"role": role, "content": as_text(content, f"{name}.content")}
    if isinstance(item, str) and item.startswith("{"):
        item = unpacked(item, name, "a message")

    # Arrow gives every message the keys of all the others, as None, and templates test for presence.
    present = {key: value for key, value in item.items() if value is not None} if isinstance(item, Mapping) else {}
    message = {_KEYS.get(normal(key), key): value for key, value in present.items()}
    message |= {key: present[key] for key in ("role", "content") if key in present}
    if not isinstance(message.get("role"), str):
        raise wrong_shape(name, "a message with 'role' and 'content'", item)
    check_depth(message)
    role = message["role"] = _role(message["role"])
    # Templates print or skip a role that they do not know, and its turns would go untrained.
    if meant := _misspelling_of(role):
        raise wrong_shape(f"{name}.role", repr(meant), role)
    if message.get("weight", 1) not in (0, 1):
        raise wrong_shape(f"{name}.weight", "0 or 1", message["weight"])

    if role == "function_call":
        message |= {"role": "assistant", "tool_calls": message.pop("content", None) or "nothing"}
    elif "function_call" in message:
        message["tool_calls"] = message.pop("function_call")
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = _tool_calls(calls, f"{name}.tool_calls")
    return message | {"content": _content(message.get("content", "" if calls else None), f"{name}.content")}


def _content(content: object, name: str) -> str:
    if not isinstance(content, list):
        return as_text(content, name)
    for part in content:
        if isinstance(part, Mapping) and part.get("type") not in _TEXT_PARTS:
            raise RowError(f"field {name!r} has a part of type {part.get('type')!r:.40}, and only text can be trained")
    return "".join(as_text(part.get("text") if isinstance(part, Mapping) else part, name) for part in content)


def has_null_argument(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], dict) and any(map(has_null_argument, value))
    if not isinstance(value, dict):
        return False
    if isinstance(arguments := value.get("arguments"), dict):
        return None in arguments.values()
    return any(has_null_argument(part) for part in value.values() if isinstance(part, list | dict))


def _tool_calls(calls: object, name: str) -> list[Mapping[str, object]]:
    calls = unpacked(calls, name, "a list of calls")
    return [_tool_call(call, name) for call in (calls if isinstance(calls, list | tuple) else [calls])]


def _tool_call(call: object, name: str) -> Mapping[str, object]:
    if not isinstance(call := _as_function(unpacked(call, name, "a list of calls")), Mapping):
        raise wrong_shape(name, "a list of calls", call)
    function = call.get("function")
    # OpenAI has the arguments as JSON text, which a template would quote a second time.
    if isinstance(function, Mapping) and isinstance(function.get("arguments"), str):
        with suppress(ValueError):
            if isinstance(arguments := parse_json(function["arguments"]), dict):
                return {**call, "function": {**function, "arguments": arguments}}
    return call


def _as_function(described: object) -> object:
    """Wrap a bare `{"name": ...}` as OpenAI's `{"type": "function", "function": ...}`."""
    if not isinstance(described, Mapping) or "name" not in described or {"type", "function"} & set(described):
        return described
    identity = {"id": described["id"]} if "id" in described else {}
    return identity | {"type": "function", "function": {key: it for key, it in described.items() if key != "id"}}


@lru_cache(maxsize=256)
def _role(written: str) -> str:
    role = normal(written)
    return _ROLES.get(role, role if role in (*USUAL_ROLES, "function_call") else written.strip().lower())


@lru_cache(maxsize=256)
def _misspelling_of(role: str) -> str | None:
    nearest = get_close_matches(role, ["assistant", "system"], n=1, cutoff=0.85)
    return nearest[0] if nearest and nearest[0] != role else None


def template_arguments(fields: Fields) -> dict[str, Any]:
    """Return a row's tools and `chat_template_kwargs`, as keyword arguments for the chat template."""
    arguments, tools = fields.get("chat_template_kwargs"), fields.get("tools")
    if arguments is None and tools is None:
        return {}
    arguments = {} if arguments in (None, "") else unpacked(arguments, "chat_template_kwargs", "a mapping")
    if not isinstance(arguments, Mapping):
        raise wrong_shape("chat_template_kwargs", "a mapping", arguments)
    tools = [] if tools is None or (isinstance(tools, str) and not tools) else unpacked(tools, "tools", "a list")
    if not isinstance(tools, list | tuple):
        raise wrong_shape("tools", "a list, or a list as JSON text", tools)
    check_depth([tools, arguments])
    described = [_as_function(unpacked(tool, "tools", "a list of objects")) for tool in tools]
    # Arrow fills in the arguments of other rows as None, which would hide a template's defaults.
    return ({"tools": described} if described else {}) | {key: it for key, it in arguments.items() if it is not None}
