"""Reads a message's content where it is a list of parts: text, images, reasoning, calls and their results."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from truestep.data.formats.content import IMAGE, Message
from truestep.data.formats.fields import Fields, as_text, without_nulls
from truestep.data.formats.flags import ORDERS, WEIGHTS
from truestep.data.formats.tools import tool_calls
from truestep.data.rows import RowError

_IMAGES = ("image", "image_url", "input_image")


@dataclass
class Parts:
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Mapping[str, object]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    images: list[tuple[str, Fields]] = field(default_factory=list)
    """The parts that are images, each with its field's name. `texts` marks their places."""
    flags: list[dict[str, Any]] = field(default_factory=list)
    """What each part says about training it, if any part says something."""

    @property
    def text(self) -> str:
        return "".join(self.texts)


def read_parts(content: object, name: str, *, may_have_images: bool = False) -> Parts:
    if not isinstance(content, list):
        return Parts([as_text(content, name)])
    parts = Parts()
    for item in content:
        part = without_nulls(item) if isinstance(item, Mapping) else {"text": item}
        if may_have_images and is_an_image(part):
            parts.texts.append(IMAGE)
            parts.images.append((name, part))
            continue
        kind = part.get("type") or next((key for key in part if key in _READERS), None) or next(iter(part), None)
        if not isinstance(kind, str) or kind not in _READERS:
            raise RowError(f"field {name!r} has a part of type {kind!r:.40}, and only text can be trained")
        # Without a `type`, the key that names the kind holds the rest.
        _READERS[kind](parts, part if "type" in part else part | without_nulls(part[kind]), name)
        parts.flags.append({key: value for key, value in part.items() if key in ORDERS or key in WEIGHTS})
    parts.flags = parts.flags if any(parts.flags) else []
    return parts


def is_an_image(part: object) -> bool:
    """Tell whether a part is an image, by its `type`, or else by its key, as in Bedrock and Gemini."""
    if not isinstance(part, Mapping):
        return False
    if (kind := part.get("type")) is not None:
        return isinstance(kind, str) and kind in _IMAGES
    inline = without_nulls(part.get("inline_data") or part.get("inlineData"))
    is_inline = str(_first(inline, "mime_type", "mimeType")).startswith("image/")
    return is_inline or any(part.get(it) is not None for it in _IMAGES)


def _first(part: Fields, *keys: str) -> Any:
    return next((part[key] for key in keys if key in part), None)


def _text(parts: Parts, part: Fields, name: str) -> None:
    if part.get("thought") is True:
        _reasoning(parts, part, name)
    else:
        parts.texts.append(as_text(_first(part, "text", "value", "content"), name))


def _reasoning(parts: Parts, part: Fields, name: str) -> None:
    part = without_nulls(part.get("reasoningText")) or part
    parts.thoughts.append(as_text(_first(part, "text", "value", "thinking", "reasoning", "content"), name))


def _call(parts: Parts, part: Fields, name: str) -> None:
    if "value" in part:
        parts.calls += tool_calls(part["value"], name)
        return
    arguments = _first(part, "input", "args", "arguments") or {}
    call = {"id": _first(part, "id", "toolUseId"), "name": as_text(part.get("name"), name), "arguments": arguments}
    parts.calls += tool_calls(without_nulls(call), name)


def _result(parts: Parts, part: Fields, name: str) -> None:
    given = _first(part, "response", "content", "value")
    is_parts = isinstance(given, list) and "response" not in part
    text = "".join(_spelt(it, name) for it in given) if is_parts else _as_json(given, name)
    result = {"role": "tool", "content": text, "name": part.get("name")}
    parts.results.append(without_nulls(result | {"tool_call_id": _first(part, "id", "toolUseId", "tool_use_id")}))


def _spelt(part: object, name: str) -> str:
    data = without_nulls(part).get("json")
    return read_parts([part], name).text if data is None else _as_json(data, name)


def _as_json(value: object, name: str) -> str:
    if value is not None and not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)
    return as_text(value or "", name)


_READERS: dict[str, Callable[[Parts, Fields, str], None]] = {
    **dict.fromkeys(["text", "input_text", "output_text"], _text),
    **dict.fromkeys(["reasoning", "thinking", "reasoningContent"], _reasoning),
    **dict.fromkeys(["tool_call", "tool_use", "toolUse", "functionCall", "function_call"], _call),
    **dict.fromkeys(["tool_result", "toolResult", "functionResponse", "function_response"], _result),
}
"""By a part's `type`, or else by its key, as in Bedrock and Gemini."""
