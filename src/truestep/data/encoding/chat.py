"""Finds the assistant's turns in what a chat template renders, and what the template leaves out."""

import re
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from truestep.data.encoding.rendering import Renderer
from truestep.data.examples import shared_length
from truestep.data.formats.messages import USUAL_ROLES, Message, turn
from truestep.data.rows import RowError

# Private-use characters: no answer starts with one, so a rendering with it parts from the real one at the answer.
_ASKED, _ANSWERED = "\ue001", "\ue000"
_PLACEHOLDER = turn("assistant", _ANSWERED)
_REASONING = ("reasoning_content", "thinking", "reasoning")

PLAIN_TEXT = (
    "{% for message in messages %}{{ message.content }}{% if message.role == 'assistant' %}{{ eos_token }}"
    "{% elif not message.content[-1:].isspace() %}{{ '\\n\\n' }}{% endif %}{% endfor %}"
)
"""A template with no markup: a blank line follows each question, and an EOS each answer."""


@dataclass
class Rendering:
    text: str
    trained_spans: list[tuple[int, int]] = field(default_factory=list)


@dataclass(frozen=True)
class Markup:
    """The strings that a template puts around turns. Each is empty if the template has none, or it was not found."""

    openings: tuple[str, ...] = ()
    answer_header: str = ""
    closing: str = ""
    before_answer: str = ""
    """The text between the generation prompt and the answer, such as a space."""


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, day: date | None = None, source: str | None = None) -> None:
        self._tokenizer, self._eos = tokenizer, tokenizer.eos_token or ""
        self._added_tokens = tuple(filter(str.strip, tokenizer.get_added_vocab()))
        self.render = Renderer(tokenizer, day, source)

    @cached_property
    def markup(self) -> Markup:
        try:
            question = self.render([turn("user", _ASKED)], {})
            prompt = self.render([turn("user", _ASKED)], {}, awaiting_answer=True)
            whole = self.render([turn("user", _ASKED), _PLACEHOLDER], {})
        except RowError:
            return Markup()
        if _ASKED not in whole or _ANSWERED not in whole:
            return Markup()
        before = whole.partition(_ASKED)[0].removeprefix(self._tokenizer.bos_token or "").strip()
        after = whole.rpartition(_ANSWERED)[2].strip()
        openings = [it for it in self._added_tokens if it in before and it not in after and not it[0].isalnum()]
        spelt_out = re.match(r"[<\[][^\s>\]]+[>\]]", before)
        closing = max(filter(after.startswith, self._added_tokens), key=len, default=after)
        header = prompt[len(question) :] if prompt.startswith(question) else ""
        gap = whole[len(prompt) : whole.rindex(_ANSWERED)] if whole.startswith(prompt) else ""
        return Markup(tuple(openings or ([spelt_out[0]] if spelt_out else [])), header, closing, gap)

    def opens_with_markup(self, text: str) -> bool:
        start = text[:200].lstrip().removeprefix(self._tokenizer.bos_token or "").lstrip()
        return start.startswith(self.markup.openings)

    def without_closing_tokens(self, messages: list[Message]) -> list[Message]:
        """Strip the closing token from answers that spell it out, since the template adds it."""
        endings = self._endings
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and (said := message["content"].rstrip()).endswith(endings):
                said = said.removesuffix(next(filter(said.endswith, endings)))
                messages = [*messages[:index], message | {"content": said}, *messages[index + 1 :]]
        return messages

    @cached_property
    def _endings(self) -> tuple[str, ...]:
        closing = self.markup.closing
        return (closing, self._eos or closing) if closing in self._added_tokens else ()

    def omissions(self, messages: list[Message], arguments: dict[str, Any], text: str) -> list[str]:
        """List what the rendered `text` leaves out. Lost tool calls raise, since their turns would teach silence."""

        def is_unchanged(changed: list[Message], **others: object) -> bool:
            try:
                return self.render(changed, arguments | others) == self.render(messages, arguments)
            except RowError:
                return False

        remarks = []
        for index, message in enumerate(messages):
            role, content = message["role"], message["content"]
            if role not in USUAL_ROLES:
                remarks.append(f"the role {role!r:.40} is unknown, so its turns are not trained")
            if content.startswith(self.markup.openings):
                remarks.append("a message holds the model's chat markup, and is wrapped in it again")
            keys = ["content"] if content not in text else []
            keys += [key for key in _REASONING if message.get(key)] if index == len(messages) - 1 else []
            for key in keys:
                changed = message | {key: f"{message[key]}{_ASKED}"}
                if is_unchanged([*messages[:index], changed, *messages[index + 1 :]]):
                    what = f"the {role!r:.40} turn" if key == "content" else repr(key)
                    remarks.append(f"the chat template does not render {what}")
        if any("tool_calls" in message for message in messages):
            without = [{key: value for key, value in message.items() if key != "tool_calls"} for message in messages]
            if is_unchanged(without):
                raise RowError(
                    "the chat template does not render 'tool_calls'. Use a model or a chat_template_path that does"
                )
        if arguments.get("tools") and is_unchanged(messages, tools=None):
            remarks.append("the chat template does not render 'tools'")
        return remarks

    def assistant_turns(self, messages: list[Message], arguments: dict[str, Any], first: int = 0) -> list[Rendering]:
        """Render texts that train each assistant turn from `first` on once, in the context it has at inference.

        That is one text, unless the template rewrites a turn when others follow it (by dropping its reasoning, say).
        """
        renderings: list[Rendering] = []
        for index in reversed(range(first, len(messages))):
            if messages[index]["role"] != "assistant" or messages[index].get("weight") == 0:
                continue
            text, start = self._up_to_turn(messages[: index + 1], arguments)
            through_turn = self._through_closing_token(text)
            for rendering in renderings:
                if end := self._shared_end(through_turn, rendering.text):
                    rendering.trained_spans.append((start, end))
                    break
            else:
                renderings.append(Rendering(text, [(start, len(through_turn))]))
        return renderings

    def _up_to_turn(self, messages: list[Message], arguments: dict[str, Any]) -> tuple[str, int]:
        """Render the dialogue, and return the text with the offset at which its last message starts."""
        history = messages[:-1]
        text = self.render(messages, arguments)
        prompt = self.render(history, arguments, awaiting_answer=True) if history else None
        if prompt is not None and text.startswith(prompt):
            return text, len(prompt)

        start = shared_length(text, self.render([*history, _PLACEHOLDER], arguments))
        if prompt is None:
            return text, start
        if self._shared_end(self._through_closing_token(self.render(history, arguments)), text):
            # Only the turn's opening differs: the prompt adds something, such as the start of a reasoning block.
            return text, shared_length(text, prompt)
        # The answer's presence changes the history: some templates keep the system prompt only for a last user turn.
        start = len(text[:start].removesuffix(self.markup.before_answer))
        return prompt + text[start:], len(prompt)

    def _through_closing_token(self, text: str) -> str:
        """Strip whitespace that follows a closing token. Without such a token, the whitespace closes the turn."""
        stripped = text.rstrip()
        return stripped if len(stripped) < len(text) and stripped.endswith(self._added_tokens) else text

    def _shared_end(self, through_turn: str, longer: str) -> int | None:
        """Return the offset at which the turn ends in `longer`, or None if it is changed there."""
        if longer.startswith(through_turn):
            return len(through_turn)
        # Some templates put an EOS after the dialogue's last closing token.
        closed = through_turn.removesuffix(self._eos).rstrip()
        return len(closed) if closed.endswith(self._added_tokens) and longer.startswith(closed) else None
