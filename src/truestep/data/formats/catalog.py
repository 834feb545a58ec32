"""The formats that rows come in, and the four kinds of content that they all reduce to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from truestep.data.examples import IGNORED_LABEL, shared_length
from truestep.data.formats import fields as read
from truestep.data.formats.fields import Fields
from truestep.data.formats.messages import Message, holds_messages, messages, template_arguments, transcript, turn
from truestep.data.rows import RowError

_FOR_TEMPLATE = ("tools", "chat_template_kwargs")
_AROUND_A_PROMPT = ("context", "system", "history", *_FOR_TEMPLATE)
_PER_TOKEN = ("labels", "attention_mask", "completion_mask", "assistant_masks", "position_ids")
_PAIR = ("chosen", "rejected")


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Dialogue:
    messages: list[Message]
    template_arguments: dict[str, Any]
    is_from_text: bool = False
    """Whether it was built from text columns, so that a model without a template can train on it as plain text."""


@dataclass(frozen=True)
class Completions:
    """A prompt with one completion, or with the chosen and the rejected one. All text, or all messages."""

    prompt: Any
    completions: tuple[Any, ...]
    template_arguments: dict[str, Any]
    is_from_text: bool = False


@dataclass(frozen=True)
class TokenIds:
    """One sequence of a pretokenised row."""

    ids: list[int]
    labelled: list[bool]
    masks: dict[str, list[int]] = field(default_factory=dict)


Content = Text | Dialogue | Completions | tuple[TokenIds, ...]


@dataclass(frozen=True)
class Format:
    """The roles that a row's columns must play, and how to read such a row."""

    roles: tuple[str, ...]
    read: Callable[[Fields], Content]
    """Makes the content from the row's values, keyed by role."""
    optional: tuple[str, ...] = _FOR_TEMPLATE
    names: Mapping[str, str] = field(default_factory=dict)
    """The one column name that a role accepts. Roles not listed accept any of their aliases."""

    @property
    def name(self) -> str:
        return " + ".join(self.names.get(role, role) for role in self.roles)


def _exact_names(*roles: str) -> dict[str, str]:
    return {role: role for role in roles}


def completions_format(*names: str) -> Format:
    """Describe rows with a `prompt` and a completion under each of `names`: all text, or all messages."""
    return Format(("prompt", *names), partial(_completions, names=names), names=_exact_names("prompt", *names))


def sft_formats(text_field: str = "text", as_chat: bool | None = None) -> list[Format]:
    """List the formats of SFT in order of precedence, since a row may have the fields of several."""
    tokens = Format(("input_ids",), _tokens, (*_PER_TOKEN, "seq_lengths"))
    plain = Format(("text",), lambda fields: Text(read.text(fields, "text")), (), {"text": text_field})
    if text_field != "text":
        return [tokens, plain]
    roles = ("prompt", "completion")
    exchange = partial(Format, roles, _prompt_with_answer, _AROUND_A_PROMPT)
    dialogue = partial(Format, ("messages",), _dialogue, ("system", *_FOR_TEMPLATE))
    exchanges = [exchange({"prompt": "instruction", "completion": "output"}), exchange()]
    return [
        tokens,
        exchange(_exact_names(*roles)) if as_chat else completions_format("completion"),
        dialogue(_exact_names("messages")),
        *([dialogue(), *exchanges, plain] if as_chat else [plain, dialogue(), *exchanges]),
    ]


def pair_formats(as_chat: bool | None = None) -> list[Format]:
    roles = ("prompt", *_PAIR)
    answered = partial(Format, roles, _prompt_with_pair, _AROUND_A_PROMPT)
    return [
        Format(("prompt_ids", "chosen_ids", "rejected_ids"), _token_pair),
        answered(_exact_names(*roles)) if as_chat else completions_format(*_PAIR),
        answered({"prompt": "instruction"} | _exact_names(*_PAIR)),
        Format(("messages", *_PAIR), _messages_with_pair, ("system", *_FOR_TEMPLATE)),
        answered(),
        Format(_PAIR, _transcripts if as_chat else _pair_with_implicit_prompt),
    ]


def prompt_of(content: Content) -> object:
    """Return a row's prompt, in a form that is equal for rows that ask the same."""
    if isinstance(content, tuple):
        first = content[0]
        marks = np.array([first.labelled, *first.masks.values()]).all(axis=0)
        return first.ids[: int(np.argmax(marks)) or None] if marks.size else []
    if isinstance(content, Text):
        return content.text
    prompt = content.messages[:-1] or content.messages if isinstance(content, Dialogue) else content.prompt
    if isinstance(prompt, str):
        # An implicit prompt ends with whatever words its two answers happen to open with.
        return prompt.rpartition("\n\nAssistant:")[0] or prompt
    return prompt[0]["content"] if len(prompt) == 1 else [message["content"] for message in prompt]


def _with_system(fields: Fields, turns: list[Message]) -> list[Message]:
    if not (system := read.optional_text(fields, "system")) or turn("system", system) in turns[:1]:
        return turns
    if turns[0]["role"] == "system":
        raise RowError("field 'system' differs from the system turn that the messages open with")
    return [turn("system", system), *turns]


def _dialogue(fields: Fields) -> Dialogue:
    return Dialogue(_with_system(fields, messages(fields, "messages")), template_arguments(fields))


def _all_text_or_all_messages(fields: Fields, *names: str) -> list[Any]:
    if holds_messages(read.required(fields, names[0])):
        return [messages(fields, name, may_be_one=True) for name in names]
    return [read.text(fields, name) for name in names]


def _completions(fields: Fields, names: tuple[str, ...]) -> Completions:
    if _repeats_its_prompt(fields, names):
        return _pair_with_implicit_prompt(fields)
    if not holds_messages(read.required(fields, "prompt")) and all(holds_messages(fields.get(it)) for it in names):
        if names == _PAIR:
            return _prompt_with_pair(fields)
        fields = {**fields, "prompt": [turn("user", read.text(fields, "prompt"))]}
    prompt, *completions = _all_text_or_all_messages(fields, "prompt", *names)
    if isinstance(prompt, list):
        return Completions(prompt, _without_prompt(prompt, completions), template_arguments(fields))
    return Completions(prompt, tuple(completions), template_arguments(fields))


def _without_prompt(prompt: list[Message], completions: list[list[Message]]) -> tuple[list[Message], ...]:
    are_whole = all(len(it) > len(prompt) and it[: len(prompt)] == prompt for it in completions)
    return tuple(it[len(prompt) :] if are_whole else it for it in completions)


def _repeats_its_prompt(fields: Fields, names: tuple[str, ...]) -> bool:
    """Detect UltraFeedback's format: two whole dialogues, with the user's turn repeated as a text prompt."""
    if names != _PAIR or not isinstance(fields.get("prompt"), str) or not holds_messages(fields.get("chosen")):
        return False
    return any(it["content"] == fields["prompt"] for it in messages(fields, "chosen", may_be_one=True)[:-1])


def _pair_with_implicit_prompt(fields: Fields) -> Completions:
    chosen, rejected = _all_text_or_all_messages(fields, *_PAIR)
    if isinstance(chosen, str):
        split = len(chosen[: shared_length(chosen, rejected)].removesuffix(" "))
        split *= any(map(str.isspace, chosen[: split + 1]))  # less than a word in common is chance
    else:
        split = len(list(takewhile(lambda turns: turns[0] == turns[1], zip(chosen[:-1], rejected[:-1], strict=False))))
    if split == 0:
        raise RowError("field 'prompt' is missing, and 'chosen' and 'rejected' do not start with a shared one")
    return Completions(chosen[:split], (chosen[split:], rejected[split:]), template_arguments(fields))


def _transcripts(fields: Fields) -> Completions:
    """Read a pair of whole texts as dialogues, if both mark their speakers."""
    turns = {name: transcript(it) for name in _PAIR if isinstance(it := fields.get(name), str)}
    return _pair_with_implicit_prompt({**fields, **turns} if all(turns.values()) else fields)


def _prompt_turns(fields: Fields) -> tuple[list[Message], Fields]:
    """Return the turns before the answer, and the fields with OpenAI's nested `messages` and `tools` lifted out."""
    prompt = read.required(fields, "prompt")
    if isinstance(prompt, str) and prompt.lstrip().startswith(('{"messages":', "{'messages':")):
        prompt = read.unpacked(prompt, "prompt", "an object with 'messages'")
    if isinstance(prompt, Mapping) and "messages" in prompt:
        fields = {**fields, "prompt": prompt["messages"], "tools": prompt.get("tools") or fields.get("tools")}
    if holds_messages(fields["prompt"]):
        return _with_system(fields, messages(fields, "prompt", may_be_one=True)), fields

    turns = []
    expected = "a list of [question, answer] pairs"
    history = [] if fields.get("history") is None else read.unpacked(fields["history"] or [], "history", expected)
    if not isinstance(history, list) or not all(isinstance(item, list | tuple) and len(item) == 2 for item in history):
        raise read.wrong_shape("history", expected, history)
    for question, answer in history:
        turns += [turn("user", read.as_text(question, "history")), turn("assistant", read.as_text(answer, "history"))]
    request = read.text(fields, "prompt"), read.optional_text(fields, "context")
    return _with_system(fields, [*turns, turn("user", "\n\n".join(part for part in request if part))]), fields


def _answer(fields: Fields, name: str, *, may_be_packed: bool = True) -> list[Message]:
    value = read.required(fields, name)
    if holds_messages(value) and (may_be_packed or not isinstance(value, str)):
        return messages(fields, name, may_be_one=True)
    return [turn("assistant", read.as_text(value, name))]


def _prompt_with_answer(fields: Fields) -> Dialogue | Completions:
    prompt, fields = _prompt_turns(fields)
    if holds_messages(fields["prompt"]):
        return Completions(prompt, _without_prompt(prompt, [_answer(fields, "completion")]), template_arguments(fields))
    answer = _answer(fields, "completion", may_be_packed=False)
    return Dialogue([*prompt, *answer], template_arguments(fields), is_from_text=True)


def _prompt_with_pair(fields: Fields) -> Completions:
    prompt, fields = _prompt_turns(fields)
    return _pair(prompt, fields, is_from_text=not holds_messages(fields["prompt"]))


def _messages_with_pair(fields: Fields) -> Completions:
    return _pair(_with_system(fields, messages(fields, "messages")), fields, is_from_text=False)


def _pair(prompt: list[Message], fields: Fields, *, is_from_text: bool) -> Completions:
    answers = _without_prompt(prompt, [_answer(fields, name) for name in _PAIR])
    if all(len(answer) > 1 and answer[0]["role"] in ("system", "user") for answer in answers):
        return _pair_with_implicit_prompt(fields)  # each is a whole dialogue
    return Completions(prompt, answers, template_arguments(fields), is_from_text)


def _tokens(fields: Fields) -> tuple[TokenIds, ...]:
    ids = np.array(read.integers(fields, "input_ids"), dtype=np.int64)
    given = [name for name in _PER_TOKEN if fields.get(name) is not None]
    columns = {name: np.array(read.integers(fields, name, len(ids)), dtype=np.int64) for name in given}
    labels = columns.pop("labels", ids)
    if np.any((labels != ids) & (labels != IGNORED_LABEL)):
        raise RowError(f"field 'labels' must hold the token of 'input_ids' at the same place, or {IGNORED_LABEL}")
    unpadded = np.flatnonzero(columns.pop("attention_mask", np.ones_like(ids)))

    restarts = np.flatnonzero(columns.pop("position_ids", np.ones_like(ids))[unpadded][1:] == 0) + 1
    lengths = np.diff([0, *restarts, len(unpadded)]).tolist()
    if fields.get("seq_lengths") is not None:
        lengths = read.integers(fields, "seq_lengths")
    if sum(lengths) != len(unpadded) or min(lengths, default=-1) < 0:
        raise read.wrong_shape("seq_lengths", f"lengths that add up to {len(unpadded)}", lengths)
    is_labelled = labels != IGNORED_LABEL
    return tuple(
        TokenIds(
            ids[at].tolist(), is_labelled[at].tolist(), {name: mask[at].tolist() for name, mask in columns.items()}
        )
        for at in np.split(unpadded, np.cumsum(lengths)[:-1])
    )


def _token_pair(fields: Fields) -> tuple[TokenIds, ...]:
    prompt, *answers = (read.integers(fields, name) for name in ("prompt_ids", "chosen_ids", "rejected_ids"))
    return tuple(TokenIds(prompt + answer, [False] * len(prompt) + [True] * len(answer)) for answer in answers)
