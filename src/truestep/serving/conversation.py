"""A conversation with a model, whose answers are written as they are generated."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from truestep.data.formats.messages import Message, turn
from truestep.errors import InputError, one_line
from truestep.models.generation import positions_of, stop_tokens
from truestep.serving.prompter import Prompter

log = logging.getLogger(__name__)


class Conversation:
    def __init__(
        self, model: PreTrainedModel, prompter: Prompter, temperature: float | None, max_new_tokens: int
    ) -> None:
        self._model, self._prompter, self._max_new_tokens = model, prompter, max_new_tokens
        self._positions, self._stops = positions_of(model), stop_tokens(model)
        self._options: dict[str, Any] = {"num_beams": 1, "num_return_sequences": 1, "max_length": None}
        if temperature is not None:
            self._options |= {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        if model.generation_config.pad_token_id is None and self._stops:  # or transformers says so at each turn
            self._options["pad_token_id"] = self._stops[0]
        self.turns: list[Message] = []

    def answer(self, question: str, write: Callable[[str], None]) -> None:
        """Write the answer piece by piece, and then a line break. One that is interrupted is kept as far as it got."""
        turns, ids = self._fitted([*self.turns, turn("user", question)])
        room = min(self._max_new_tokens, self._positions - len(ids)) if self._positions else self._max_new_tokens
        prompt = torch.tensor([ids], device=self._model.device)
        stream = TextStream(self._prompter.tokenizer, self._stops, write)
        try:
            self._model.generate(
                input_ids=prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=room,
                streamer=stream,
                tokenizer=self._prompter.tokenizer,  # for any stop strings
                **self._options,
            )
        except RuntimeError as error:  # such as memory that runs out, or logits that overflow
            raise InputError(f"The model failed to answer: {one_line(error):.300}") from error
        finally:
            write("\n")
            self.turns = [*turns, turn("assistant", stream.text)] if self._prompter.has_history else []
        if len(stream.tokens) == room:  # of which none is a stop token
            limit = "--max_new_tokens" if room == self._max_new_tokens else "the end of the model's context"
            log.warning(f"The answer was cut off after {room:,} tokens, by {limit}.")

    def _fitted(self, turns: list[Message]) -> tuple[list[Message], list[int]]:
        """Tokenise the prompt, leaving out the earliest exchanges until there is room for an answer."""
        ids, limit, count = self._prompter.tokens(turns), self._positions, len(turns)
        if not ids:
            raise InputError("The model's tokenizer has no token for that text.")
        if not limit:
            return turns, ids
        while len(turns) > 1 and len(ids) + min(self._max_new_tokens, limit // 4) > limit:
            ids = self._prompter.tokens(turns := turns[2:])
        if len(ids) >= limit:
            raise InputError(f"The prompt has {len(ids):,} tokens, which fills the model's context of {limit:,}.")
        if dropped := count - len(turns):
            log.warning(f"The model's context of {limit:,} tokens is full, so it forgets the {dropped} earliest turns.")
        return turns, ids


class TextStream:
    """A streamer for `generate` that writes whole characters, where transformers' own waits for whole words."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stops: list[int], write: Callable[[str], None]) -> None:
        self._tokenizer, self._stops, self._write = tokenizer, stops, write
        self._is_past_prompt = False
        self.tokens: list[int] = []
        self.text = ""

    def put(self, tokens: torch.Tensor) -> None:
        if self._is_past_prompt:
            self.tokens += [it for it in tokens.flatten().tolist() if it not in self._stops]
            self._extend_to(self._decoded().rstrip("\ufffd"))  # which may be the start of a character
        self._is_past_prompt = True

    def end(self) -> None:
        self._extend_to(self._decoded())

    def _decoded(self) -> str:
        return self._tokenizer.decode(self.tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _extend_to(self, text: str) -> None:
        if piece := text[len(self.text) :]:
            self.text += piece
            self._write(piece)
