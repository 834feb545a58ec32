"""Reading one field of a row as text, messages or tokens, or saying why it is not."""

import json
import reprlib
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache
from typing import Any

from truestep.data.rows import RowError

Fields = Mapping[str, Any]
Message = dict[str, Any]

_MISNAMED_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


def required(fields: Fields, name: str) -> Any:
    if fields.get(name) is None:
        raise RowError(f"field {name!r} is {'null' if name in fields else 'missing'}")
    return fields[name]


def wrong_shape(name: str, expected: str, value: Any) -> RowError:
    return RowError(f"field {name!r} must be {expected}, not {reprlib.repr(value)}")


def as_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise wrong_shape(name, "text", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise RowError(f"field {name!r} holds half of a character, {value[error.start]!r}") from None
    return value


def text(fields: Fields, name: str) -> str:
    return as_text(required(fields, name), name)


def optional_text(fields: Fields, name: str) -> str:
    return "" if fields.get(name) is None else text(fields, name)


def integers(fields: Fields, name: str, length: int | None = None) -> list[int]:
    value = required(fields, name)
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple) or not all(isinstance(item, int) and abs(item) < 2**31 for item in value):
        raise wrong_shape(name, "a list of whole numbers", value)
    if length not in (None, len(value)):
        raise RowError(f"field {name!r} has {len(value)} entries, but 'input_ids' has {length}")
    return list(value)


def messages(fields: Fields, name: str) -> list[Message]:
    value = required(fields, name)
    if not isinstance(value, list | tuple) or not value:
        raise wrong_shape(name, "a list of messages", value)
    return [_message(item, f"{name}[{index}]") for index, item in enumerate(value)]


def _message(item: Any, name: str) -> Message:
    if not isinstance(item, Mapping) or not isinstance(role := item.get("role"), str):
        raise wrong_shape(name, "a message with 'role' and 'content'", item)
    # Templates print or skip a role that they do not know, and its turns would go untrained.
    if role != (usual := _usual_name(role)):
        raise wrong_shape(f"{name}.role", repr(usual), role)

    # Arrow gives every message the keys of all the others, as None, and templates test for presence.
    message = {key: value for key, value in item.items() if value is not None}
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        content = "".join(as_text(part.get("text"), f"{name}.content") for part in content)
    return message | {"content": as_text(content, f"{name}.content")}


@cache
def _usual_name(role: str) -> str:
    role = role.strip().lower()
    misspelt = get_close_matches(role, ["assistant", "system"], n=1, cutoff=0.85)
    return misspelt[0] if misspelt else _MISNAMED_ROLES.get(role, role)


def template_arguments(fields: Fields) -> dict[str, Any]:
    """What a row hands to the chat template besides its messages."""
    arguments = fields.get("chat_template_kwargs") or {}
    if not isinstance(arguments, Mapping):
        raise wrong_shape("chat_template_kwargs", "a mapping", arguments)
    tools = fields.get("tools") or []
    if isinstance(tools, str):
        try:
            tools = json.loads(tools)
        except ValueError:
            raise wrong_shape("tools", "a list, or a list as JSON text", tools) from None
    return {"tools": tools or None, **arguments}
