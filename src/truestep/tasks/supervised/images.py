"""The collator of rows with images, for a processor whose images are no mere stretches of tokens, as Mllama's.

It also serves a dataset that augments its images, and a run that began with it and is resumed.
Other rows with images are examples like any other.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import ProcessorMixin

from truestep.data.examples import IGNORED_LABEL, shared_length
from truestep.data.formats.content import Message
from truestep.data.formats.fields import number
from truestep.data.formats.images import pictures_in
from truestep.data.formats.turn_flags import weigh_turn
from truestep.data.rows import RowError
from truestep.errors import InputError

Span = tuple[int, int]


@dataclass(frozen=True)
class _Rendered:
    text: str
    images: list[Any]
    answers: list[tuple[str, str, int]] | None
    """For each answer, the text before it, the text up to its end, and how many images those have. None trains all."""


@dataclass
class ImageCollator:
    """Pads rows that have an `image` or `images`, and `messages`, a `prompt` and a `completion`, or a text.

    It trains what SFT trains of such rows without images, and never an image's own tokens.
    """

    processor: Any
    text_field: str = "text"
    completion_only: bool | None = None
    assistant_only: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.processor, ProcessorMixin):
            raise InputError("The rows have images, so pass the model's processor as processing_class.")

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        rendered = list(map(self._rendered, rows))
        batch = self._processed([it.text for it in rendered], [it.images for it in rendered])
        ids, is_trained = batch["input_ids"], batch["attention_mask"].bool().clone()
        for row, its in zip(rendered, is_trained, strict=True):
            if row.answers is not None:
                spans = list(self._spans(row, int(its.sum())))
                its.fill_(False)
                for start, end in spans:
                    its[start:end] = True
        is_image = torch.isin(ids, ids.new_tensor(self._image_tokens))
        return batch | {"labels": ids.where(is_trained & ~is_image, IGNORED_LABEL)}

    @property
    def _image_tokens(self) -> list[int]:
        owners = self.processor, self.processor.tokenizer
        return [it for owner in owners if isinstance(it := getattr(owner, "image_token_id", None), int)]

    def _processed(self, texts: list[str], images: list[list[Any]]) -> dict[str, Tensor]:
        options = {"padding": len(texts) > 1, "padding_side": "right", "add_special_tokens": False}
        return dict(self.processor(text=texts, images=images if any(images) else None, return_tensors="pt", **options))

    def _rendered(self, row: Mapping[str, Any]) -> _Rendered:
        try:
            images = [it.pixels() for it in pictures_in(row)]
        except RowError as problem:
            raise InputError(f"A row with images cannot be read: {problem}.") from None
        prompt, completion = row.get("prompt"), row.get("completion")
        if row.get("messages") is not None:
            is_whole = self.assistant_only is False or (self.assistant_only is None and self.completion_only is False)
            return self._dialogue(row, row["messages"], images, None if is_whole else 0)
        if isinstance(prompt, list) and isinstance(completion, list):
            first = len(prompt) if self.completion_only is not False else 0 if self.assistant_only else None
            return self._dialogue(row, prompt + completion, images, first)
        if isinstance(prompt, str) and isinstance(completion, str):
            text = self._plain(prompt + completion)
            before = text[: text.index(prompt) + len(prompt)]
            return _Rendered(text, images, None if self.completion_only is False else [(before, text, len(images))])
        if isinstance(row.get(self.text_field), str):
            return _Rendered(self._plain(row[self.text_field]), images, None)
        raise InputError(
            f"A row with images needs `messages`, `prompt` and `completion`, or `{self.text_field}`, but has {[*row]}."
        )

    def _plain(self, text: str) -> str:
        """Spell out the BOS and the EOS that plain text gets."""
        tokenizer = self.processor.tokenizer
        bos = tokenizer.bos_token if tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id else ""
        eos = tokenizer.eos_token or ""
        return bos + text.removeprefix(bos).removesuffix(eos) + eos

    def _dialogue(
        self, row: Mapping[str, Any], given: list[Message], images: list[Any], first: int | None
    ) -> _Rendered:
        """Render a dialogue whose answers are trained from the turn `first`."""
        if isinstance(system := row.get("system"), str) and system and given[0]["role"] != "system":
            given, first = [{"role": "system", "content": system}, *given], first and first + 1
        messages = _with_places_for(len(images), given)
        left_out = [at for at, it in enumerate(messages) if _is_ruled_out(it)]
        if left_out and first is None:
            raise InputError("A row with images has a turn that is not to be trained. Set assistant_only_loss=True.")
        options = {"tools": row.get("tools") or None, **(row.get("chat_template_kwargs") or {}), "tokenize": False}

        def text(count: int, *, asks: bool = False) -> str:
            return self.processor.apply_chat_template(messages[:count], add_generation_prompt=asks, **options)

        turns = [at for at, it in enumerate(messages) if it["role"] == "assistant" and at >= max(1, first or 0)]
        turns = [at for at in turns if at not in left_out and first is not None]
        answers = [(text(at, asks=True), text(at + 1), _places(messages[:at])) for at in turns]
        return _Rendered(text(len(messages)), images, None if first is None else answers)

    def _spans(self, row: _Rendered, length: int) -> Iterator[Span]:
        """Find each answer among the text's tokens, and move it by as many as the images before it have added."""
        whole, special = self._ids(row.text), set(self.processor.tokenizer.added_tokens_decoder)
        added = {0: 0, len(row.images): length - len(whole)}
        for before, through, count in row.answers or ():
            asked, answered = self._ids(before), self._ids(through)
            start, end = shared_length(asked, whole), shared_length(answered, whole)
            closing = next((it for it in answered[: start - 1 : -1] if it in special), None)
            if closing is not None and (found := np.flatnonzero(whole[start:] == closing)).size:
                # What follows the closing token is not the model's to write. A template may also rewrite a past turn.
                end = start + 1 + int(found[found < end - start][-1] if end == len(answered) else found[0])
            if count not in added:
                added[count] = self._processed([before], [row.images[:count]])["input_ids"].shape[1] - len(asked)
            yield start + added[count], end + added[count]

    def _ids(self, text: str) -> Any:
        return np.array(self.processor.tokenizer(text, add_special_tokens=False)["input_ids"])


def _is_ruled_out(turn: Message) -> bool:
    list(weigh_turn(weighed := dict(turn), {}, obeys_verdicts=True))
    return turn["role"] == "assistant" and number(weighed.get("weight")) == 0


def _with_places_for(count: int, given: list[Message]) -> list[Message]:
    """Give each turn a list of parts. Images without a place of their own open the first question."""
    messages = [_without_nulls(it) | {"content": _parts(it.get("content"))} for it in given]
    if not _places(messages) and (question := next((it for it in messages if it["role"] == "user"), None)):
        question["content"][:0] = [{"type": "image"}] * count
    if _places(messages) != count:
        raise InputError(f"A row has {count} images, but its messages have places for {_places(messages)}.")
    return messages


def _parts(content: Any) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(map(_part, content or ()))


def _part(part: Mapping[str, Any]) -> dict[str, Any]:
    """Leave an image's part only its place, since a template may fetch what it names."""
    return {"type": "image"} if part.get("type") == "image" else _without_nulls(part)


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the keys that Arrow has filled in, which a template would take as given."""
    return {name: value for name, value in fields.items() if value is not None}


def _places(messages: list[Message]) -> int:
    return sum(part.get("type") == "image" for it in messages for part in it["content"])
