"""Renders the turn of a dialogue that is to be trained, under any chat template.

A trained turn is always the prompt that the model is given at inference, followed by what it should then write,
through the token that stops it. `invariants.py` checks that on the tokens.
"""

from contextlib import suppress
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from truestep.data.encoding.markup import ANSWER, MARK, Markup, MarkupFinder, find_markup, shared_markup
from truestep.data.encoding.reasoning import Reasoning, find_reasoning, may_reason
from truestep.data.encoding.rendering import Renderer
from truestep.data.examples import shared_length
from truestep.data.formats.messages import Message
from truestep.data.rows import RowError

Arguments = dict[str, Any]

PLAIN_TEXT = (
    "{% for message in messages %}{{ message.content }}{% if message.role == 'assistant' %}{{ eos_token }}"
    "{% elif not message.content[-1:].isspace() %}{{ '\\n\\n' }}{% endif %}{% endfor %}"
)
"""A template with no markup: a blank line follows each question, and an EOS each answer."""

_ARGUMENTS_REMEMBERED = 64


class Turn(NamedTuple):
    """The last message of a dialogue, as the model meets it at inference."""

    prompt: str
    written: str
    """What the model should write, through the token that stops it."""
    weight: float
    trailing: str = ""
    """Whitespace that the template puts after that token."""
    splits_whitespace: bool = False
    """Whether the template's own whitespace lies on both sides of the prompt's end, where no token may span it."""


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, day: date | None = None, source: str | None = None) -> None:
        self._bos, self.eos = tokenizer.bos_token or "", tokenizer.eos_token or ""
        self._source = source or str(tokenizer.chat_template)
        self.added_tokens = tuple(filter(str.strip, tokenizer.get_added_vocab()))
        self._renderer = Renderer(tokenizer, day, source)
        self._reasoning: dict[str, Reasoning] = {}

    @cached_property
    def markup(self) -> Markup:
        return find_markup(self._renderer, self.added_tokens, self._bos, self.eos)

    @cached_property
    def finder(self) -> MarkupFinder:
        return MarkupFinder(self.markup)

    def reasoning(self, arguments: Arguments) -> Reasoning:
        """Tell how the template treats reasoning. Only a plain option can change that, not tools or documents."""
        options = {name: value for name, value in arguments.items() if isinstance(value, bool | int | str)}
        if (key := repr(options)) not in self._reasoning:
            if len(self._reasoning) == _ARGUMENTS_REMEMBERED:
                self._reasoning.clear()
            self._reasoning[key] = find_reasoning(self._renderer, options, self._source)
        return self._reasoning[key]

    def render(self, messages: list[Message], arguments: Arguments, *, awaiting_answer: bool = False) -> str:
        text = self._renderer(messages, arguments, awaiting_answer=awaiting_answer)
        return text if awaiting_answer else text.removesuffix(self.markup.stray_header)

    def has_the_markup(self, text: str) -> bool:
        """Tell whether a text is a dialogue that this template has rendered already."""
        start, markup = text[:200].lstrip(), self.markup
        for head in (start, start.removeprefix(self._bos).lstrip()):
            if opening := next(filter(head.startswith, markup.openings), None):
                # A sentence may start with a mention of it.
                return not head.startswith(f"{opening} ") or f"{opening} " in markup.before_question
        # Some templates open with the bare system prompt.
        return bool(self._bos) and start.startswith(self._bos) and any(it in text for it in markup.openings)

    def without_closing_tokens(self, messages: list[Message]) -> list[Message]:
        """Strip closing tokens from answers that spell them out, since the template adds its own."""
        endings = self.endings
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and (said := message["content"].rstrip()).endswith(endings):
                while ending := next(filter(said.rstrip().endswith, endings), None):
                    said = said.rstrip().removesuffix(ending)
                messages = [*messages[:index], message | {"content": said}, *messages[index + 1 :]]
        return messages

    def without_last_token(self, text: str) -> str:
        """Strip the special token that a text ends with, if any."""
        return text.removesuffix(max(filter(text.endswith, self.added_tokens), key=len, default=""))

    @cached_property
    def endings(self) -> tuple[str, ...]:
        """The special tokens with which the template may end a dialogue's last answer, and the EOS."""
        markup = self.markup
        own = [it for it in self.added_tokens if it == markup.closing or (it in markup.after_answer and len(it) > 2)]
        return tuple(filter(None, [*own, self.eos])) if own else ()

    def turn(self, messages: list[Message], arguments: Arguments) -> Turn:
        """Render the last message, which is the assistant's, after the prompt that it has at inference."""
        history, message = messages[:-1], messages[-1]
        if not history:  # there is no prompt, so the turn starts where any other answer would differ
            text = self.render(messages, arguments)
            start = shared_length(text, self.render([ANSWER], arguments))
            return self._stopped(text[:start], text[start:], message)

        prompt = self.render(history, arguments, awaiting_answer=True)
        style = self.reasoning(arguments)
        if may_reason(message) and (adapted := style.adapted(message)) is not message:
            with suppress(RowError):  # a template may refuse reasoning beside a call, and the loss is then reported
                return self._stopped(prompt, self._written(prompt, history, adapted, arguments), adapted)
        return self._stopped(prompt, self._written(prompt, history, message, arguments), message)

    def _written(self, prompt: str, history: list[Message], message: Message, arguments: Arguments) -> str:
        style = self.reasoning(arguments)
        if style.is_off_after(prompt):
            message = style.removed_from(message)
        elif style.drops_inline and style.closing in message["content"]:
            # The template is given the answer alone, and the reasoning is put back in front of what it makes of that.
            thought, answer = style.split(message["content"])
            written = self._after(prompt, history, message | {"content": answer}, arguments).removeprefix(style.closing)
            return ("" if style.is_open_after(prompt) else f"{style.opening}\n") + thought + style.closing + written
        written = self._after(prompt, history, message, arguments)
        return style.continuing(prompt, written, message) if style.is_open_after(prompt) else written

    def _after(self, prompt: str, history: list[Message], message: Message, arguments: Arguments) -> str:
        """Render what the message adds to the prompt."""
        text = self.render([*history, message], arguments)
        if text.startswith(prompt):
            return text[len(prompt) :]

        # The answer changes the history, or the prompt opens the turn in a way of its own. So only what follows the
        # history's last words is compared.
        marked = with_mark(history, len(history) - 1)
        asked = self.render(marked, arguments, awaiting_answer=True)
        answered = self.render([*marked, message], arguments)
        if MARK in asked and MARK in answered:
            prompt, text = asked.rpartition(MARK)[2], answered.rpartition(MARK)[2]
        shared, header = shared_markup(prompt, text), self.markup.answer_header.strip()
        if header and header in prompt[shared:] and header in text[shared:]:  # they close the last turn differently
            prompt, text = (it[it.index(header, shared) :] for it in (prompt, text))
            shared = shared_markup(prompt, text)
        has_its_gap = prompt[shared:][-1:].isspace() and not message["content"][:1].isspace()
        return text[shared:].lstrip() if has_its_gap else text[shared:]

    def _stopped(self, prompt: str, written: str, message: Message) -> Turn:
        """Make the turn end with the token that stops it."""
        trailing = ""
        if stops := self.markup.missing_stops:
            written += stops["tool_calls" in message]
        elif (stripped := written.rstrip()) != written and stripped.endswith(self.added_tokens):
            written, trailing = stripped, written[len(stripped) :]
        splits = written[:1].isspace() and prompt[-1:].isspace() and not message["content"][:1].isspace()
        return Turn(prompt, written, message.get("weight", 1), trailing, splits)


def with_mark(messages: list[Message], index: int) -> list[Message]:
    """Put a mark after a message's last word, where taking it out of the rendering leaves the usual text."""
    content = messages[index]["content"]
    end = len(content.rstrip())
    marked = messages[index] | {"content": content[:end] + MARK + content[end:]}
    return [*messages[:index], marked, *messages[index + 1 :]]
