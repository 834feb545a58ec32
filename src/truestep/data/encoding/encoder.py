"""Turns content into tokens. A text is tokenised whole, never in pieces, and masked by position."""

from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from truestep.data.encoding.chat import PLAIN_TEXT, ChatTemplate
from truestep.data.encoding.tokenizer_calls import Plan, Tokenised
from truestep.data.examples import TokenSequence, shared_length
from truestep.data.formats.catalog import Completions, Content, Dialogue, Text, TokenIds
from truestep.data.formats.messages import Message
from truestep.data.rows import RowError
from truestep.errors import InputError

_PROMPT_IS_REWRITTEN = (
    "the chat template changes the prompt once an answer follows; as in TRL, all from the first change on is trained"
)
_WEIGHT_IS_UNUSED = "a message's 'weight' has no effect, since it is not only the assistant's turns that are trained"
_STAYS_PLAIN = (
    "the prompt and its answer stay plain text, as in TRL, though the model has a chat template. "
    "--as_chat true applies it, and --as_chat false silences this"
)
_TEXT_STAYS_PLAIN = "the text is trained as it is, without the model's chat template (--as_chat false silences this)"
_GIVE_A_TEMPLATE = "--chat_template_path NAME takes the template of another model, or of a .jinja file"
_HAS_NO_TEMPLATE = (
    f"the model has no chat template, so question and answer are joined as plain text. {_GIVE_A_TEMPLATE}, "
    "and --as_chat false silences this"
)


@dataclass
class Encoder:
    """Plans how a row is tokenised and masked. The options are `SFTConfig`'s; unset, each follows the content."""

    tokenizer: PreTrainedTokenizerBase
    completion_only: bool | None = None
    assistant_only: bool | None = None
    as_chat: bool | None = None
    day: date | None = None
    """The date that a template prints as today's."""
    remarks: set[str] = field(default_factory=set)
    """Warnings about the row planned last."""
    style: str = ""
    """How that row is trained, in words for the user."""

    @property
    def trains_whole_dialogues(self) -> bool:
        return self.assistant_only is False or (self.assistant_only is None and self.completion_only is False)

    def plan(self, content: Content) -> Plan:
        self.remarks.clear()
        if isinstance(content, tuple):
            self.style, sequences = "tokens", [self._masked(tokens) for tokens in content]
            return Plan([], False, lambda _: sequences)
        if self.tokenizer is None:
            raise InputError("The model has no tokenizer to load. Pass one as processing_class.")
        if isinstance(content, Text):
            return self._text(content.text)
        if isinstance(content, Completions) and isinstance(content.prompt, str):
            self._check_plain(content.prompt, _STAYS_PLAIN)
            if content.template_arguments:
                self.remarks.add("'tools' and 'chat_template_kwargs' have no effect on plain text")
            return self._plain_completions(content.prompt, content.completions)
        if content.is_from_text and (plan := self._marked_up(content)):
            return plan
        template = self._template_for(content)
        if isinstance(content, Dialogue):
            return self._dialogue(content, template)
        return self._chat_completions(content, template)

    def _text(self, text: str) -> Plan:
        if self.completion_only:
            raise InputError("completion_only_loss=True needs rows with a prompt and a completion, not plain text.")
        is_marked_up = self._check_plain(text, _TEXT_STAYS_PLAIN)
        if not text.strip():
            return Plan([], True, lambda _: [])
        text = self._closed(text, is_marked_up)
        return Plan([text], True, lambda found: [_trained_from(0, self._plain_ids(found[0], text))])

    def _check_plain(self, text: str, remark: str) -> bool:
        """Check that the settings allow plain text, and return whether it has the model's markup already."""
        if self.assistant_only:
            raise InputError("assistant_only_loss=True needs dialogues, but the rows are plain text.")
        is_marked_up = self._model_template is not None and self._model_template.opens_with_markup(text)
        self.style = "text that has the chat markup already" if is_marked_up else "plain text"
        if self.as_chat and not is_marked_up:
            raise RowError("as_chat=True needs a prompt and an answer, and this text does not show where they part")
        if self._model_template and not is_marked_up and self.as_chat is None:
            self.remarks.add(remark)
        return is_marked_up

    def _plain_completions(self, prompt: str, completions: tuple[str, ...], ending: str = "") -> Plan:
        is_marked_up = self.style != "plain text"
        texts = [prompt, *(self._closed(prompt + completion, is_marked_up, ending) for completion in completions)]
        return Plan(texts, True, lambda found: self._after_prompt(list(map(self._plain_ids, found, texts))))

    def _marked_up(self, content: Dialogue | Completions) -> Plan | None:
        """Plan a row whose question has the chat markup already, so that it is not wrapped twice. Otherwise None."""
        asked = content.messages[:-1] if isinstance(content, Dialogue) else content.prompt
        template = self._model_template
        if not template or not asked or not template.opens_with_markup(prompt := asked[-1]["content"]):
            return None
        answers = [content.messages[-1:]] if isinstance(content, Dialogue) else content.completions
        if len(asked) > 1 or content.template_arguments:
            raise RowError(
                "the prompt has the chat markup already, so a system prompt, history or tools cannot be added"
            )
        self.style, markup = "text that has the chat markup already", template.markup
        texts = tuple(answer[0]["content"] for answer in answers)
        if markup.answer_header.strip() and markup.closing and prompt.rstrip().endswith(markup.closing):
            prompt += markup.answer_header
            texts = tuple(text.removeprefix(markup.answer_header) for text in texts)
        return self._plain_completions(prompt, texts, markup.closing)

    def _dialogue(self, dialogue: Dialogue, template: ChatTemplate) -> Plan:
        messages, arguments = template.without_closing_tokens(dialogue.messages), dialogue.template_arguments
        if not self.trains_whole_dialogues:
            return self._assistant_turns(messages, arguments, 0, template)
        if self.completion_only:
            raise InputError("For `messages`, completion_only_loss=True contradicts assistant_only_loss=False.")
        text = self._whole(messages, arguments, template, trained_from=0)
        return Plan([text], False, lambda found: [_trained_from(0, found[0].ids)])

    def _chat_completions(self, content: Completions, template: ChatTemplate) -> Plan:
        prompt, arguments = content.prompt, content.template_arguments
        wholes = [prompt + template.without_closing_tokens(completion) for completion in content.completions]
        first = 0 if self.completion_only is False else len(prompt)
        if self.assistant_only:
            return self._assistant_turns(wholes[0], arguments, first, template)
        texts = [self._whole(whole, arguments, template, first) for whole in wholes]
        prompt_text = template.render(prompt, arguments, awaiting_answer=True)
        if not all(text.startswith(prompt_text) for text in texts):
            self.remarks.add(_PROMPT_IS_REWRITTEN)
        return Plan([prompt_text, *texts], False, lambda found: self._after_prompt([it.ids for it in found]))

    def _whole(
        self, messages: list[Message], arguments: dict[str, Any], template: ChatTemplate, trained_from: int
    ) -> str:
        text = template.render(messages, arguments)
        self.remarks.update(template.omissions(messages, arguments, text))
        if any(message.get("weight") == 0 for message in messages[trained_from:]):
            self.remarks.add(_WEIGHT_IS_UNUSED)
        return text

    def _after_prompt(self, ids: list[list[int]]) -> list[TokenSequence]:
        # The prompt's own tokens only locate the boundary: a token that spans it belongs to the completion.
        prompt, *wholes = ids
        shared = (len(prompt) if it[: len(prompt)] == prompt else shared_length(prompt, it) for it in wholes)
        start = 0 if self.completion_only is False else min(shared)
        return [_trained_from(start, whole) for whole in wholes]

    def _assistant_turns(
        self, messages: list[Message], arguments: dict[str, Any], first: int, template: ChatTemplate
    ) -> Plan:
        renderings = template.assistant_turns(messages, arguments, first)
        if renderings:
            self.remarks.update(template.omissions(messages, arguments, renderings[0].text))

        def finish(found: list[Tokenised]) -> list[TokenSequence]:
            sequences = [TokenSequence(it.ids, np.zeros(len(it.ids), dtype=bool)) for it in found]
            for sequence, tokenised, rendering in zip(sequences, found, renderings, strict=True):
                for span in rendering.trained_spans:
                    sequence.trained[tokenised.covering(*span)] = True
            return sequences

        return Plan([rendering.text for rendering in renderings], False, finish)

    def _masked(self, tokens: TokenIds) -> TokenSequence:
        trained = np.array(tokens.labelled, dtype=bool)
        for option, name in ((self.completion_only, "completion_mask"), (self.assistant_only, "assistant_masks")):
            if name in tokens.masks and option is not False:
                trained &= np.array(tokens.masks[name], dtype=bool)
            elif option and all(tokens.labelled):
                raise RowError(f"field {name!r} is missing, and the settings ask to train only a part of each row")
        return TokenSequence(tokens.ids, trained)

    def _closed(self, text: str, is_marked_up: bool, ending: str = "") -> str:
        """Append `ending`, or else the EOS, unless the text ends with one already."""
        eos = self._eos
        is_closed = (text.rstrip() if is_marked_up else text).endswith((eos, ending or eos))
        return text if is_closed else text + (ending or eos)

    def _plain_ids(self, found: Tokenised, text: str) -> list[int]:
        """Return the ids without an EOS that the tokenizer added, or a BOS that it doubled."""
        ids, added, (bos_id, eos_id) = found.ids, found.special_tokens_mask, self._bos_and_eos_ids
        if ids[-1:] == [eos_id] and added[-1] and (len(ids) > 1 or eos_id != bos_id):
            ids = ids[:-1]
        if ids[:2] == [bos_id] * 2 and added[0] and text != self._eos:
            ids = ids[1:]
        return ids

    def _template_for(self, content: Dialogue | Completions) -> ChatTemplate:
        if self._model_template and self.as_chat is not False:
            self.style = "dialogues in the chat template"
            return self._model_template
        if self.as_chat is None and content.is_from_text:
            self.remarks.add(_HAS_NO_TEMPLATE)
        elif self.as_chat is not False:
            raise InputError(
                f"The rows are dialogues, but the tokenizer has no chat template. {_GIVE_A_TEMPLATE}, "
                "and --as_chat false trains them as plain text."
            )
        self.style = "plain text"
        return self._plain_template

    @cached_property
    def _model_template(self) -> ChatTemplate | None:
        return ChatTemplate(self.tokenizer, self.day) if self.tokenizer.chat_template else None

    @cached_property
    def _plain_template(self) -> ChatTemplate:
        adds_bos = self.tokenizer("a" + self._eos)["input_ids"][0] == self._bos_and_eos_ids[0]
        return ChatTemplate(self.tokenizer, source="{{ bos_token }}" * adds_bos + PLAIN_TEXT)

    @cached_property
    def _eos(self) -> str:
        if self.tokenizer.eos_token is None:
            raise InputError("The tokenizer has no EOS token to end a text with. Set its eos_token.")
        return self.tokenizer.eos_token

    @cached_property
    def _bos_and_eos_ids(self) -> tuple[int | None, int | None]:
        return self.tokenizer.bos_token_id, self.tokenizer.eos_token_id


def _trained_from(start: int, ids: list[int]) -> TokenSequence:
    return TokenSequence(ids, np.arange(len(ids)) >= start)
