"""The formats that rows come in, and the four kinds of content that they all reduce to."""

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np

from truestep.data import fields as read
from truestep.data.examples import shared_length
from truestep.data.fields import Fields, Message
from truestep.data.rows import RowError, Table
from truestep.errors import InputError

IGNORED_LABEL = -100

_ALPACA_EXTRAS = ("input", "system", "history", "tools", "chat_template_kwargs")
_PER_TOKEN = ("labels", "attention_mask", "completion_mask", "assistant_masks", "position_ids")


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Dialogue:
    messages: list[Message]
    template_arguments: dict[str, Any]


@dataclass(frozen=True)
class Completions:
    """A prompt with one completion, or with the chosen and the rejected one. All text, or all messages."""

    prompt: Any
    completions: tuple[Any, ...]
    template_arguments: dict[str, Any]


@dataclass(frozen=True)
class Tokens:
    """One sequence of a row that is tokenised already."""

    ids: list[int]
    labelled: list[bool]
    masks: dict[str, list[int]] = field(default_factory=dict)


Content = Text | Dialogue | Completions | tuple[Tokens, ...]


@dataclass(frozen=True)
class Format:
    fields: tuple[str, ...]
    read: Callable[[Fields], Content]
    optional: tuple[str, ...] = ("tools", "chat_template_kwargs")

    @property
    def name(self) -> str:
        return " + ".join(self.fields)


def sft_formats(text_field: str) -> list[Format]:
    """In order of precedence, for rows that have the fields of several."""
    tokens = Format(("input_ids",), _tokens, (*_PER_TOKEN, "seq_lengths"))
    plain = Format((text_field,), lambda fields: Text(read.text(fields, text_field)), ())
    if text_field != "text":
        return [tokens, plain]
    return [
        tokens,
        Format(("prompt", "completion"), lambda fields: _completions(fields, "completion")),
        Format(("messages",), _dialogue),
        plain,
        Format(("instruction", "output"), _alpaca_dialogue, _ALPACA_EXTRAS),
    ]


def pair_formats() -> list[Format]:
    return [
        Format(("prompt_ids", "chosen_ids", "rejected_ids"), _token_pair),
        Format(("prompt", "chosen", "rejected"), lambda fields: _completions(fields, "chosen", "rejected")),
        Format(("instruction", "chosen", "rejected"), _alpaca_pair, _ALPACA_EXTRAS),
        Format(("chosen", "rejected"), _pair_with_implicit_prompt),
    ]


def recognise(table: Table, formats: Sequence[Format]) -> Format:
    """One format for the whole table, so that a row which lacks a field is reported, not read as another format."""
    columns = table.columns
    for candidate in formats:
        if all(name in columns for name in candidate.fields):
            return candidate
    nearest = max(formats, key=lambda candidate: sum(name in columns for name in candidate.fields))
    missing = [name for name in nearest.fields if name not in columns]
    hint = f"field {missing[0]!r} is missing. " if len(missing) < len(nearest.fields) else "no known format. "
    raise InputError(
        f"{table.rows[0].origin}: {hint}The rows have the fields {reprlib.repr(columns)}, and need one of: "
        f"{'; '.join(candidate.name for candidate in formats)}."
    )


def _dialogue(fields: Fields) -> Dialogue:
    return Dialogue(read.messages(fields, "messages"), read.template_arguments(fields))


def _all_text_or_all_messages(fields: Fields, *names: str) -> list[Any]:
    reader = read.messages if isinstance(read.required(fields, names[0]), list | tuple) else read.text
    return [reader(fields, name) for name in names]


def _completions(fields: Fields, *names: str) -> Completions:
    if _repeats_its_prompt(fields, names):
        return _pair_with_implicit_prompt(fields)
    prompt, *completions = _all_text_or_all_messages(fields, "prompt", *names)
    if isinstance(prompt, list) and all(len(it) > len(prompt) and it[: len(prompt)] == prompt for it in completions):
        completions = [dialogue[len(prompt) :] for dialogue in completions]  # each was the whole dialogue
    return Completions(prompt, tuple(completions), read.template_arguments(fields))


def _repeats_its_prompt(fields: Fields, names: tuple[str, ...]) -> bool:
    """UltraFeedback's shape: two whole dialogues, with the user's turn once more as text."""
    if len(names) < 2 or not isinstance(fields.get("prompt"), str) or not isinstance(fields.get("chosen"), list):
        return False
    return any(turn["content"] == fields["prompt"] for turn in read.messages(fields, "chosen")[:-1])


def _pair_with_implicit_prompt(fields: Fields) -> Completions:
    chosen, rejected = _all_text_or_all_messages(fields, "chosen", "rejected")
    if isinstance(chosen, str):
        split = len(chosen[: shared_length(chosen, rejected)].removesuffix(" "))
        split *= any(map(str.isspace, chosen[: split + 1]))  # less than a word in common is chance
    else:
        split = len(list(takewhile(lambda turns: turns[0] == turns[1], zip(chosen[:-1], rejected[:-1], strict=False))))
    if split == 0:
        raise RowError("field 'prompt' is missing, and 'chosen' and 'rejected' do not start with a shared one")
    return Completions(chosen[:split], (chosen[split:], rejected[split:]), read.template_arguments(fields))


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _alpaca_prompt(fields: Fields) -> list[Message]:
    turns = [_turn("system", system)] if (system := read.optional_text(fields, "system")) else []
    history = fields.get("history") or []
    if not isinstance(history, list) or not all(isinstance(item, list | tuple) and len(item) == 2 for item in history):
        raise read.wrong_shape("history", "a list of [question, answer] pairs", history)
    for exchange in history:
        for role, content in zip(("user", "assistant"), exchange, strict=True):
            turns.append(_turn(role, read.as_text(content, "history")))
    request = read.text(fields, "instruction"), read.optional_text(fields, "input")
    return [*turns, _turn("user", "\n\n".join(part for part in request if part))]


def _alpaca_dialogue(fields: Fields) -> Dialogue:
    turns = [*_alpaca_prompt(fields), _turn("assistant", read.text(fields, "output"))]
    return Dialogue(turns, read.template_arguments(fields))


def _alpaca_pair(fields: Fields) -> Completions:
    answers = tuple([_turn("assistant", read.text(fields, name))] for name in ("chosen", "rejected"))
    return Completions(_alpaca_prompt(fields), answers, read.template_arguments(fields))


def _tokens(fields: Fields) -> tuple[Tokens, ...]:
    ids = np.array(read.integers(fields, "input_ids"), dtype=np.int64)
    columns = {
        name: np.array(read.integers(fields, name, len(ids)), dtype=np.int64)
        for name in _PER_TOKEN
        if fields.get(name) is not None
    }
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
    return tuple(
        Tokens(
            ids[places].tolist(),
            (labels[places] != IGNORED_LABEL).tolist(),
            {name: mask[places].tolist() for name, mask in columns.items()},
        )
        for places in np.split(unpadded, np.cumsum(lengths)[:-1])
    )


def _token_pair(fields: Fields) -> tuple[Tokens, ...]:
    prompt, *answers = (read.integers(fields, name) for name in ("prompt_ids", "chosen_ids", "rejected_ids"))
    return tuple(Tokens(prompt + answer, [False] * len(prompt) + [True] * len(answer)) for answer in answers)
