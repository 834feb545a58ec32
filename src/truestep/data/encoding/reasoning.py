"""Gives a turn's reasoning to a chat template in the form that the template reads.

Data has it under one of several keys, or in the content between `<think>` tags. Templates differ in the same ways.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from truestep.data.encoding.markup import ANSWER, ANSWERED, ASKED, CALL, MARK, QUESTION, TAG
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
    knows_tags: bool
    """Whether it reads or writes `<think>` tags. To any other template they are text."""
    keeps_inline: bool
    """Whether reasoning in a last turn's content comes out as one block."""
    opening: str
    closing: str
    is_off: bool
    """Whether the generation prompt closes the block, so that the model cannot reason."""

    def is_open_after(self, prompt: str) -> bool:
        return prompt[-_END_OF_A_PROMPT:].rstrip().endswith(self.opening)

    def continuing(self, prompt: str, written: str) -> str:
        """Make a turn follow a prompt that has opened the block. One without reasoning has to close it."""
        if written.lstrip().startswith(self.opening):
            return written.lstrip().removeprefix(self.opening).lstrip()
        if self.closing in written:
            return written
        return self.closing + ("\n\n" if prompt.endswith(f"{OPENING_TAG}\n") else "") + written

    @property
    def drops_inline(self) -> bool:
        """Whether reasoning reaches this template neither in the content nor under a key."""
        return self.knows_tags and not self.keeps_inline and not self.key

    def has_a_place_in(self, message: Message) -> bool:
        return self.knows_tags or (self.key is not None and (not self.needs_a_call or "tool_calls" in message))

    def is_in(self, message: Message) -> bool:
        """Tell whether a message has reasoning that this template would treat as such."""
        is_inline = self.knows_tags and CLOSING_TAG in message["content"] and split_inline(message["content"])[0]
        return bool(is_inline or (_key_of(message) and self.has_a_place_in(message)))

    def adapted(self, message: Message) -> Message:
        """Move a message's reasoning to where the template reads it."""
        if source := _key_of(message):
            if source == self.key or (source != STATED_REASONING and not self.has_a_place_in(message)):
                return message
            reasoning, rest = message[source], {key: it for key, it in message.items() if key != source}
            if self.key and self.has_a_place_in(message):
                return rest | {self.key: reasoning}
            if message["content"].lstrip().startswith(OPENING_TAG):  # it has both, and the key's loss is reported
                return message
            return rest | {"content": f"{OPENING_TAG}\n{reasoning.strip()}\n{CLOSING_TAG}\n\n{message['content']}"}
        if (
            self.key
            and self.knows_tags
            and not self.keeps_inline
            and message["content"].lstrip().startswith(OPENING_TAG)
        ):
            reasoning, answer = split_inline(message["content"])
            return message | {self.key: reasoning.strip(), "content": answer.lstrip()}
        return message

    def removed_from(self, message: Message) -> Message:
        content = message["content"]
        if self.knows_tags and CLOSING_TAG in content:
            content = split_inline(content)[1].lstrip()
        return {key: it for key, it in message.items() if key not in REASONING_KEYS} | {"content": content}


def _key_of(message: Message) -> str | None:
    return next((key for key in REASONING_KEYS if isinstance(message.get(key), str) and message[key].strip()), None)


def split_inline(content: str) -> tuple[str, str]:
    """Split content into its reasoning, without tags or leading whitespace, and what follows the closing tag."""
    reasoning, tag, answer = content.partition(CLOSING_TAG)
    return (reasoning.lstrip().removeprefix(OPENING_TAG).lstrip(), answer) if tag else ("", content)


def find_reasoning(render: Callable[..., str], arguments: dict[str, Any], source: str) -> Reasoning:
    """Find out how the template with this `source` treats reasoning, by rendering some in each form."""

    def after_question(*answer: Message) -> str:
        try:
            return render([QUESTION, *answer], arguments, awaiting_answer=not answer).rpartition(ASKED)[2]
        except RowError:
            return ""

    key, needs_a_call, opening, closing = None, False, OPENING_TAG, CLOSING_TAG
    for message, name in product((ANSWER, CALL), [it for it in REASONING_KEYS if it != STATED_REASONING]):
        before, is_rendered, after = after_question(message | {name: MARK}).partition(MARK)
        if is_rendered:
            key, needs_a_call = name, message is CALL
            if (opens := re.search(rf"(?:{TAG})\w*(?=\s*\Z)", before)) and (closes := re.search(TAG, after)):
                opening, closing = opens[0], closes[0]
            break
    inline = after_question(ANSWER | {"content": f"{OPENING_TAG}\n{MARK}\n{CLOSING_TAG}\n\n{ANSWERED}"})
    prompt = after_question()
    knows_tags = closing == CLOSING_TAG and (CLOSING_TAG in source or OPENING_TAG in prompt)
    keeps_inline = MARK in inline and inline.count(CLOSING_TAG) == 1 and inline.count(OPENING_TAG) <= 1
    is_off = (key is not None or knows_tags) and prompt.rstrip().endswith(closing)
    return Reasoning(key, needs_a_call, knows_tags, keeps_inline, opening, closing, is_off)
