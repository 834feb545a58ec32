"""Runs a chat template with a fixed date, and by a faster path once that has given the same text."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils import chat_template_utils

from truestep.data.formats.content import IMAGE
from truestep.data.formats.messages import Message, turn
from truestep.data.rows import RowError
from truestep.errors import one_line

_CLOCK = "strftime_now"
_RENDERINGS_COMPARED = 16
_WORDS = turn("user", "q7z")


def prints_date(tokenizer: PreTrainedTokenizerBase) -> bool:
    return _CLOCK in str(getattr(tokenizer, "chat_template", None))


class Renderer:
    """Renders messages with the tokenizer's template, or with `source` in its place."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, day: date | None, source: str | None = None) -> None:
        self._tokenizer, self._source = tokenizer, source
        self._clock = _clock_at(day) if day and not source and prints_date(tokenizer) else ""
        self._fast_path = self._compile()
        self._left_to_compare = _RENDERINGS_COMPARED
        self._needs_parts = not self._shows(_WORDS) and self._shows(_as_parts(_WORDS))

    def __call__(self, messages: list[Message], arguments: dict[str, Any], *, awaiting_answer: bool = False) -> str:
        if self._needs_parts or any(IMAGE in it["content"] for it in messages):
            messages = [_as_parts(it) if self._needs_parts or IMAGE in it["content"] else it for it in messages]
        try:
            text = self._render(messages, arguments, awaiting_answer)
            if not text.isascii():
                text.encode()  # half a character would stop the tokenizer, and its whole batch
        except Exception as error:  # a template is a program, and can raise anything
            raise RowError(f"the chat template cannot render the messages: {one_line(error)}") from None
        return text

    def _render(self, messages: list[Message], arguments: dict[str, Any], awaiting_answer: bool) -> str:
        if self._fast_path is None or arguments or max(map(len, messages)) > 2:
            return self._with_any_arguments(messages, arguments, awaiting_answer)
        if not self._left_to_compare:
            return self._fast_path(messages, awaiting_answer)
        self._left_to_compare -= 1
        text = self._apply_chat_template(messages, {}, awaiting_answer)
        fast, self._fast_path = self._fast_path, None
        with suppress(Exception):
            self._fast_path = fast if fast(messages, awaiting_answer) == text else None
        return text

    def _shows(self, message: Message) -> bool:
        try:
            return _WORDS["content"] in self._apply_chat_template([message], {}, awaiting_answer=True)
        except Exception:
            return False

    def _with_any_arguments(self, messages: list[Message], arguments: dict[str, Any], awaiting_answer: bool) -> str:
        try:
            return self._apply_chat_template(messages, arguments, awaiting_answer)
        except TypeError:  # some templates join a call's arguments to other text
            return self._apply_chat_template(list(map(_with_arguments_as_text, messages)), arguments, awaiting_answer)

    def _apply_chat_template(self, messages: list[Message], arguments: dict[str, Any], awaiting_answer: bool) -> str:
        if self._source or self._clock:
            arguments = {"chat_template": self._template(arguments.get("tools")), **arguments}
        return self._tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=awaiting_answer, **arguments
        )

    def _template(self, tools: list[object] | None) -> str:
        return self._source or self._clock + self._tokenizer.get_chat_template(None, tools)

    def _compile(self) -> Callable[[list[Message], bool], str] | None:
        """Compile the template in transformers' sandbox, to run without copies that plain messages do not need."""
        method = getattr(self._tokenizer.apply_chat_template, "__func__", None)
        if method is not PreTrainedTokenizerBase.apply_chat_template:
            return None
        try:
            template = chat_template_utils._compile_jinja_template(self._template(None))
        except Exception:  # the function is private and may go; a broken template is reported when it is run
            return None
        fixed = {**template.globals, **self._tokenizer.special_tokens_map, "tools": None, "documents": None}

        def render(messages: list[Message], awaiting_answer: bool) -> str:
            variables = {**fixed, "messages": messages, "add_generation_prompt": awaiting_answer}
            context = template.environment.context_class(template.environment, variables, None, template.blocks)
            return "".join(template.root_render_func(context))

        return render


def _clock_at(day: date) -> str:
    """Write a macro that shadows `strftime_now` with a fixed day, since no function can be passed to the sandbox."""
    directives = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcCdDeFgGhHIjmMpRSTuUVwWxXyYzZf"]
    steps = [("%%", "\ue000")]
    for directive in directives:
        with suppress(ValueError):  # not every platform has them all
            steps.append((directive, day.strftime(directive)))
    filters = "".join(f"|replace({json.dumps(old)},{json.dumps(new)})" for old, new in [*steps, ("\ue000", "%")])
    return "{% macro " + _CLOCK + "(format) %}{{ format" + filters + " }}{% endmacro %}\n"


def _as_parts(message: Message) -> Message:
    """Write the content as a list of parts, which is all that some templates of models for images read."""
    first, *others = message["content"].split(IMAGE)
    parts = [{"type": "text", "text": first}] if first or not others else []
    for text in others:
        parts += [{"type": "image"}, *([{"type": "text", "text": text}] if text else [])]
    return message | {"content": parts}


def _with_arguments_as_text(message: Message) -> Message:
    def changed(call: Mapping[str, object]) -> Mapping[str, object]:
        function = call.get("function")
        if not isinstance(function, Mapping) or not isinstance(function.get("arguments"), Mapping):
            return call
        return {**call, "function": {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}}

    return message | {"tool_calls": list(map(changed, message["tool_calls"]))} if "tool_calls" in message else message
