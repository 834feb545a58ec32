"""Renders a conversation in the form that a model was trained on."""

import json
import logging
from datetime import date
from typing import Any

from transformers import PreTrainedTokenizerBase

from truestep.data.encoding.chat import PLAIN_TEXT
from truestep.data.encoding.encoder import PLAIN
from truestep.data.encoding.markup import MARK, QUESTION
from truestep.data.encoding.rendering import Renderer
from truestep.data.formats.messages import Message, turn
from truestep.data.rows import RowError
from truestep.errors import InputError
from truestep.urls import HIDDEN

log = logging.getLogger(__name__)

_SHOWN = 200  # characters


class Prompter:
    """The template, its arguments and the system prompt of a run. `system` and `as_chat` replace what was recorded."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, record: dict[str, Any], system: str | None, as_chat: bool | None
    ) -> None:
        trained = record.get("prompting") or _of_an_earlier_release(record)
        self.tokenizer, self.form = tokenizer, _form(trained.get("form"), bool(tokenizer.chat_template), as_chat)
        if self.form != trained.get("form"):
            trained = {"system": trained.get("system")} if self.form != "text" else {}
        self.arguments: dict[str, Any] = trained.get("template_kwargs", {})
        self.system: str | None = trained.get("system") if system is None else system or None
        self.adds_bos = tokenizer.bos_token is not None and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        self.plain_template = self._plain_template(trained)
        """The Jinja template of a model that is prompted without its tokenizer's."""
        day = date.fromisoformat(record["template_date"]) if "template_date" in record else None
        self._renderer = Renderer(tokenizer, day, self.plain_template)
        if self.system and not self.takes_system:
            if system:
                lack = "its chat template" if self.has_history else "the plain text that it is prompted with"
                raise InputError(f"--system cannot be given to this model: {lack} has no place for a system prompt.")
            self.system = None  # which did not reach the model in training either
        is_stream = record.get("data", {}).get("train", {}).get("rows", 0) is None
        rows = "the stream's first rows" if is_stream else "all training rows"
        self._tell(trained, rows, is_system_given=system is not None)

    @property
    def has_history(self) -> bool:
        return self.form != "text"

    def render(self, messages: list[Message]) -> str:
        """Render just these messages, up to where the answer starts. Raises `RowError` if the template does."""
        return self._renderer(messages, self.arguments, awaiting_answer=True)

    def tokens(self, turns: list[Message]) -> list[int]:
        """Tokenise the prompt for the next answer, with the system prompt."""
        try:
            text = self.render([turn("system", self.system), *turns] if self.system else turns)
        except RowError as fault:
            raise InputError(f"The prompt cannot be made: {fault}.") from None
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _plain_template(self, trained: dict[str, Any]) -> str | None:
        if self.form == "chat":
            return None
        opening, ending = (json.dumps(trained.get(it, ""), ensure_ascii=False) for it in ("opening", "ending"))
        last_turn = "{{ " + opening + " + messages[-1].content + " + ending + " }}"
        return "{{ bos_token }}" * self.adds_bos + (PLAIN_TEXT if self.has_history else last_turn)

    @property
    def takes_system(self) -> bool:
        try:
            return MARK in self.render([turn("system", MARK), QUESTION])
        except RowError:
            return False

    def _tell(self, trained: dict[str, Any], rows: str, *, is_system_given: bool) -> None:
        if self.form == "text":
            shape = f"{trained.get('opening', '')}TEXT{trained.get('ending', '')}"
            around = f", as {_shown(shape)}" * (shape != "TEXT")
            log.info(f"Each turn is given alone as plain text{around}, and the model continues it.")
            if "".join(typed := trained.get("typed", ())).strip():
                log.info(f"To match the training prompts, write a turn as {_shown('...'.join(typed))}.")
        elif self.form == "plain dialogue":
            log.info("The turns are joined as plain text, with no chat template.")
        if self.arguments:
            log.info(f"The chat template is given what {rows} had: {_shown(self.arguments)}.")
        if is_system_given:
            return
        if self.system:
            log.info(f"The system prompt is the one that {rows} had: {_shown(self.system)}.")
            if HIDDEN in self.system:
                log.warning(f"The run's record has {HIDDEN} for a secret in that prompt. Give it whole with --system.")
        elif trained.get("systems_differ"):
            log.info("The training rows differ in their system prompt, so none of theirs is used. --system gives one.")


def _form(trained: str | None, has_template: bool, as_chat: bool | None) -> str:
    if (as_chat or (as_chat is None and trained == "chat")) and not has_template:
        raise InputError("The model is to be prompted in a chat template, but its tokenizer has none.")
    if as_chat is not None:
        return "chat" if as_chat else trained if trained and trained != "chat" else "text"
    if trained not in (None, "chat") and has_template:
        log.info("The model was trained without its chat template. --as_chat true applies it all the same.")
    return trained or ("chat" if has_template else "text")


def _of_an_earlier_release(record: dict[str, Any]) -> dict[str, Any]:
    """Tell the form from the description of the data, which is all that such a run has."""
    formats, _, styles = record.get("data", {}).get("train", {}).get("format", "").rpartition(", as ")
    if styles == PLAIN:
        return {"form": "plain dialogue" if "messages" in formats else "text"}
    return {"form": "chat"} if "chat" in styles else {}


def _shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _SHOWN else f"{text[: _SHOWN // 2]}...{text[-_SHOWN // 2 :]}"
