"""Gives a turn's reasoning to a chat template in the form that the template reads.

Data has it under one of several keys, or in the content between `<think>` tags. Templates differ in the same ways.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from truestep.data.encoding.markup import ANSWER, ANSWERED, ASKED, CALL, MARK, QUESTION, REASONING_TAG, TAG
from truestep.data.formats.messages import REASONING_KEYS, STATED_REASONING, Message
from truestep.data.rows import RowError

OPENING_TAG, CLOSING_TAG = "<think>", "</think>"
SWITCHES = {"enable_thinking": True, "thinking": True, "thinking_mode": "thinking"}
"""The arguments with which templates turn reasoning on."""

_END_OF_A_PROMPT = 80  # characters


@dataclass(frozen=True)
class Reasoning:
    """How a template treats reasoning, under some arguments."""

    key: str | None
    needs_a_call: bool
    """Whether it reads the key only in a turn that calls a tool."""
    opening: str
    closing: str
    knows_tags: bool
    """Whether those are tags like `<think>`, which an answer's content may hold too."""
    keeps_inline: bool
    """Whether reasoning in a last turn's content comes out as one block."""
    usual_prompt: str

    @property
    def drops_inline(self) -> bool:
        """Whether reasoning reaches this template neither in the content nor under a key."""
        return self.knows_tags and not self.keeps_inline and not self.key

    @property
    def is_off(self) -> bool:
        return self.is_off_after(self.usual_prompt)

    def is_off_after(self, prompt: str) -> bool:
        """Tell whether a prompt closes the block, so that the model cannot reason."""
        return (self.knows_tags or bool(self.key)) and prompt[-_END_OF_A_PROMPT:].rstrip().endswith(self.closing)

    def is_open_after(self, prompt: str) -> bool:
        return prompt[-_END_OF_A_PROMPT:].rstrip().endswith(self.opening)

    def has_a_place_in(self, message: Message) -> bool:
        return self.knows_tags or (self.key is not None and (not self.needs_a_call or "tool_calls" in message))

    def is_in(self, message: Message) -> bool:
        """Tell whether a message has reasoning that this template would treat as such."""
        return bool(self.split(message["content"])[0] or (_key_of(message) and self.has_a_place_in(message)))

    def split(self, content: str) -> tuple[str, str]:
        """Split content into its reasoning, without tags or leading whitespace, and what follows the closing tag."""
        thought, tag, answer = content.partition(self.closing)
        return (self._without_opening(thought), answer) if tag and self.knows_tags else ("", content)

    def adapted(self, message: Message) -> Message:
        """Move a message's reasoning to where the template reads it."""
        content, opening, closing = message["content"], OPENING_TAG, CLOSING_TAG
        if self.knows_tags:
            opening, closing = self.opening, self.closing
        if opening != OPENING_TAG and content.lstrip().startswith(OPENING_TAG):
            content = content.replace(OPENING_TAG, opening, 1).replace(CLOSING_TAG, closing, 1)
            message = message | {"content": content}
        is_inline = content.lstrip().startswith(opening)

        if not (source := _key_of(message)):
            if is_inline and self.key and not self.keeps_inline and closing in content and self.knows_tags:
                thought, answer = self.split(content)
                return message | {self.key: thought.strip(), "content": answer.lstrip()}
            return message
        if source == self.key or (source != STATED_REASONING and not self.has_a_place_in(message)):
            return message
        thought, rest = message[source], {key: it for key, it in message.items() if key != source}
        if self.key and self.has_a_place_in(message):
            return rest | {self.key: thought}
        # If it has both, the key's loss is reported.
        return message if is_inline else rest | {"content": f"{opening}\n{thought.strip()}\n{closing}\n\n{content}"}

    def removed_from(self, message: Message) -> Message:
        content = message["content"]
        if (answer := self.split(content)[1]) != content:
            content = answer.lstrip()
        return {key: it for key, it in message.items() if key not in REASONING_KEYS} | {"content": content}

    def continuing(self, prompt: str, written: str, message: Message) -> str:
        """Make a turn follow a prompt that has opened the block. One without reasoning has to close it."""
        if written.lstrip().startswith(self.opening):
            return self._without_opening(written)
        if self.closing in written or message["content"].lstrip().startswith(self.opening):
            return written
        return self.closing + ("\n\n" if self.knows_tags and prompt.endswith("\n") else "") + written

    def _without_opening(self, text: str) -> str:
        return text.lstrip().removeprefix(self.opening).lstrip()


def may_reason(message: Message) -> bool:
    """Rule out the many plain messages quickly."""
    return len(message) > 2 or "<" in message["content"]


def _key_of(message: Message) -> str | None:
    return next((key for key in REASONING_KEYS if isinstance(message.get(key), str) and message[key].strip()), None)


def find_reasoning(render: Callable[..., str], arguments: dict[str, Any], source: str) -> Reasoning:
    """Find out how the template with this `source` treats reasoning, by rendering some in each form."""

    def after_question(*answer: Message) -> str:
        try:
            return render([QUESTION, *answer], arguments, awaiting_answer=not answer).rpartition(ASKED)[2]
        except RowError:
            return ""

    prompt = after_question()
    tag = REASONING_TAG.search(prompt) or next((it for it in REASONING_TAG.finditer(source) if "/" in it[0]), None)
    key, needs_a_call = None, False
    opening, closing = (f"<{tag[1]}>", f"</{tag[1]}>") if tag else (OPENING_TAG, CLOSING_TAG)
    for message, name in product((ANSWER, CALL), [it for it in REASONING_KEYS if it != STATED_REASONING]):
        before, is_rendered, after = after_question(message | {name: MARK}).partition(MARK)
        if is_rendered:
            key, needs_a_call = name, message is CALL
            if (opens := re.search(rf"(?:{TAG})\w*(?=\s*\Z)", before)) and (closes := re.search(TAG, after)):
                opening, closing = opens[0], closes[0]
            break
    knows_tags = bool((tag or key) and REASONING_TAG.fullmatch(closing))
    inline = after_question(ANSWER | {"content": f"{opening}\n{MARK}\n{closing}\n\n{ANSWERED}"}) if knows_tags else ""
    keeps_inline = MARK in inline and inline.count(closing) == 1 and inline.count(opening) <= 1
    return Reasoning(key, needs_a_call, opening, closing, knows_tags, keeps_inline, prompt)
