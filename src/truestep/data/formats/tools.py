"""Converts tools and their calls, as each vendor writes them, to OpenAI's form, which chat templates take."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from truestep.data.formats.fields import Fields, unpacked, without_nulls, wrong_shape
from truestep.data.reading.values import parse_json
from truestep.data.rows import check_depth


def template_arguments(fields: Fields) -> dict[str, Any]:
    """Return a row's tools and `chat_template_kwargs`, as keyword arguments for the chat template."""
    arguments, tools = fields.get("chat_template_kwargs"), fields.get("tools")
    if tools is None and "tool_config" in fields:  # Bedrock
        tools = without_nulls(fields["tool_config"]).get("tools")
    if arguments is None and tools is None:
        return {}
    arguments = {} if arguments in (None, "") else unpacked(arguments, "chat_template_kwargs", "a mapping")
    if not isinstance(arguments, Mapping):
        raise wrong_shape("chat_template_kwargs", "a mapping", arguments)
    tools = [] if tools is None or (isinstance(tools, str) and not tools) else unpacked(tools, "tools", "a list")
    if not isinstance(tools, list | tuple):
        raise wrong_shape("tools", "a list, or a list as JSON text", tools)
    check_depth([tools, arguments])
    described = [it for tool in tools for it in _functions(unpacked(tool, "tools", "a list of objects"))]
    # Arrow fills in the arguments of other rows as None, which would hide a template's defaults.
    return ({"tools": described} if described else {}) | {key: it for key, it in arguments.items() if it is not None}


def _functions(tool: object) -> list[object]:
    """List the functions that one entry of a row's tools describes."""
    given = without_nulls(tool)
    if declared := given.get("functionDeclarations", given.get("function_declarations")):  # Gemini
        return list(map(_as_function, declared if isinstance(declared, list) else [declared]))
    if spec := without_nulls(given.get("toolSpec")):  # Bedrock
        schema = without_nulls(spec.pop("inputSchema", None))
        return [_as_function(spec | ({"parameters": schema.get("json", schema)} if schema else {}))]
    if "input_schema" in given:  # Anthropic
        return [_as_function({"parameters" if key == "input_schema" else key: it for key, it in given.items()})]
    return [_as_function(tool)]


def tool_calls(calls: object, name: str) -> list[Mapping[str, object]]:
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


def has_null_argument(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], dict) and any(map(has_null_argument, value))
    if not isinstance(value, dict):
        return False
    if isinstance(arguments := value.get("arguments"), dict):
        return None in arguments.values()
    return any(has_null_argument(part) for part in value.values() if isinstance(part, list | dict))
