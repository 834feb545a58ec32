"""The four kinds of content that rows of every shape reduce to."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from truestep.data.images import Picture

Message = dict[str, Any]
IMAGE = "\ufdd0image\ufdd1"
"""Marks an image's place in a message's text. Unicode keeps these two characters for such private use."""
SOURCES = "truestep_images"
"""The key of a message's parts that are images, until the row's images are read."""


@dataclass(frozen=True)
class Text:
    text: str
    trained: tuple[tuple[int, int], ...] | None = None
    """The start and end of each stretch of characters that is trained, unless all are."""
    images: tuple[Picture, ...] = field(default=(), kw_only=True)


@dataclass(frozen=True)
class Dialogue:
    messages: list[Message]
    template_arguments: dict[str, Any]
    is_from_text: bool = False
    """Whether it was built from text columns, so that a model without a template can train on it as plain text."""
    images: tuple[Picture, ...] = field(default=(), kw_only=True)


@dataclass(frozen=True)
class Completions:
    """A prompt with one completion, or with the chosen and the rejected one. All text, or all messages."""

    prompt: Any
    completions: tuple[Any, ...]
    template_arguments: dict[str, Any]
    is_from_text: bool = False
    images: tuple[Picture, ...] = field(default=(), kw_only=True)

    @property
    def asked(self) -> Any:
        """What tells this row's question from another's."""
        return self.prompt


@dataclass(frozen=True)
class Prompt(Completions):
    """A prompt with no completion, since the model is to write one."""

    given: list[Message] | None = field(default=None, kw_only=True, repr=False)
    """The messages as the user wrote them, if that is the usual way."""
    had_answer: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class TokenIds:
    """One sequence of a pretokenised row."""

    ids: list[int]
    labelled: list[bool]
    masks: dict[str, list[int]] = field(default_factory=dict)


Content = Text | Dialogue | Completions | tuple[TokenIds, ...]


def prompt_of(content: Content) -> object:
    """Return a row's prompt, in a form that is equal for rows that ask the same."""
    if isinstance(content, tuple):
        first = content[0]
        marks = np.array([first.labelled, *first.masks.values()]).all(axis=0)
        return first.ids[: int(np.argmax(marks)) or None] if marks.size else []
    if content.images:
        return prompt_of(replace(content, images=())), [it.digest for it in content.images]
    if isinstance(content, Text):
        return content.text
    prompt = content.messages[:-1] or content.messages if isinstance(content, Dialogue) else content.asked
    if isinstance(prompt, str):
        # An implicit prompt ends with whatever words its two answers happen to open with.
        return prompt.rpartition("\n\nAssistant:")[0] or prompt
    return prompt[0]["content"] if len(prompt) == 1 else [message["content"] for message in prompt]


def turns_of(content: Content) -> list[Message]:
    """List all of a row's messages. Plain text and tokens have none."""
    if isinstance(content, Dialogue):
        return content.messages
    if isinstance(content, Completions) and not isinstance(content.prompt, str):
        return [turn for turns in (content.prompt, *content.completions) for turn in turns]
    return []
