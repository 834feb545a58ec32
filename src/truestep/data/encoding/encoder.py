"""Turns content into tokens. A text is tokenised whole, never in pieces, and masked by position."""

from dataclasses import dataclass, field
from datetime import date
from functools import cached_property

import numpy as np
from transformers import PreTrainedTokenizerBase

from truestep.data.encoding import marked_up
from truestep.data.encoding.chat import PLAIN_TEXT, ChatTemplate
from truestep.data.encoding.dialogues import Dialogues
from truestep.data.encoding.images import plan_with_images
from truestep.data.encoding.markup import Markup, MarkupFinder
from truestep.data.encoding.masks import after_prompt, between_prefixes, trained_from
from truestep.data.encoding.processing import ImageProcessing
from truestep.data.encoding.tokenizer_calls import Ids, Plan, Tokenised
from truestep.data.examples import TokenSequence
from truestep.data.formats.catalog import Completions, Content, Dialogue, Text, TokenIds
from truestep.data.rows import RowError
from truestep.errors import InputError

PLAIN = "plain text"
"""The style of a row that is trained without a chat template."""
_MAX_BYTES = 32_000_000
_TOO_MUCH_TEXT = f"the row comes to more text than the limit of {_MAX_BYTES:,} bytes. Split it"
_KNOWN_MARKUP = MarkupFinder(Markup())
_STAYS_PLAIN = (
    "the prompt and its answer stay plain text, as in TRL, though the model has a chat template. "
    "--as_chat true applies it, and --as_chat false silences this"
)
_TEXT_STAYS_PLAIN = "the text is trained as it is, without the model's chat template (--as_chat false silences this)"
GIVE_A_TEMPLATE = "--chat_template_path NAME takes the template of another model, or of a .jinja file"
_HAS_NO_TEMPLATE = (
    f"the model has no chat template, so question and answer are joined as plain text. {GIVE_A_TEMPLATE}, "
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
    images: ImageProcessing | None = None
    remarks: set[str] = field(default_factory=set)
    """Warnings about the row planned last."""
    style: str = ""
    """How that row is trained, in words for the user."""

    @property
    def trains_whole_dialogues(self) -> bool:
        return self.assistant_only is False or (self.assistant_only is None and self.completion_only is False)

    def plan(self, content: Content) -> Plan:
        self.remarks.clear()
        if not isinstance(content, tuple) and content.images:
            assert self.images
            plan = plan_with_images(content, self.images, self._for_images._plan)
            self.style = self._for_images.style
        elif self.images and self.images.is_loaded and self.images.has_a_prefix:
            raise RowError("the row has no image, without which this model would see the answer that it is to write")
        else:
            plan = self._plan(content)
        if sum(map(len, plan.texts)) > _MAX_BYTES // 4 and sum(len(it.encode()) for it in plan.texts) > _MAX_BYTES:
            raise RowError(_TOO_MUCH_TEXT)
        return plan

    def _plan(self, content: Content) -> Plan:
        if isinstance(content, tuple):
            self.style, sequences = "tokens", [self._masked(tokens) for tokens in content]
            return Plan([], False, lambda _: sequences)
        if self.tokenizer is None:
            raise InputError("The model has no tokenizer to load. Pass one as processing_class, or save one beside it.")
        if isinstance(content, Text):
            return (
                self._text(content.text) if content.trained is None else self._segments(content.text, content.trained)
            )
        if isinstance(content, Completions) and isinstance(content.prompt, str):
            self._check_plain(content.prompt, _STAYS_PLAIN)
            if content.template_arguments:
                self.remarks.add("'tools' and 'chat_template_kwargs' have no effect on plain text")
            return self._plain_completions(content.prompt, content.completions)
        if content.is_from_text and (plan := self._marked_up(content)):
            return plan
        return self._dialogue(content, self._dialogues_for(content))

    def _text(self, text: str) -> Plan:
        if self.completion_only:
            raise InputError("completion_only_loss=True needs rows with a prompt and a completion, not plain text.")
        is_marked_up = self._check_plain(text, _TEXT_STAYS_PLAIN)
        if not text.strip():
            return Plan([], True, lambda _: [])
        text = self._closed(text, is_marked_up)
        return Plan([text], True, lambda found: [trained_from(0, self._plain_ids(found[0], text))])

    def _segments(self, text: str, spans: tuple[tuple[int, int], ...]) -> Plan:
        """Train spans of a plain text. The EOS is trained if the last span reaches the end."""
        if sum(end for _, end in spans) > _MAX_BYTES:  # each bound is found by tokenising the text up to it
            raise RowError(_TOO_MUCH_TEXT)
        is_marked_up = self._check_plain(text, _TEXT_STAYS_PLAIN)
        texts = [self._closed(text, is_marked_up), *(text[:bound] for span in spans for bound in span)]
        if spans[-1][1] == len(text):
            texts[-1] = texts[0]

        def finish(found: list[Tokenised]) -> list[TokenSequence]:
            whole, *prefixes = map(self._plain_ids, found, texts)
            return [trained_from(0, whole) if self.completion_only is False else between_prefixes(prefixes, whole)]

        return Plan(texts, True, finish)

    def _check_plain(self, text: str, remark: str) -> bool:
        """Check that the settings allow plain text, and return whether it has the model's markup already."""
        if self.assistant_only:
            raise InputError("assistant_only_loss=True needs dialogues, but the rows are plain text.")
        is_marked_up = self._model_template is not None and self._model_template.has_the_markup(text)
        self.style = "text that has the chat markup already" if is_marked_up else PLAIN
        if self.as_chat and not is_marked_up:
            raise RowError("as_chat=True needs a prompt and an answer, and this text does not show where they part")
        if self._model_template and not is_marked_up and self.as_chat is None:
            self.remarks.add(remark)
        return is_marked_up

    def _plain_completions(self, prompt: str, completions: tuple[str, ...], ending: str = "") -> Plan:
        is_marked_up = self.style != PLAIN
        texts = [prompt, *(self._closed(prompt + completion, is_marked_up, ending) for completion in completions)]

        def finish(found: list[Tokenised]) -> list[TokenSequence]:
            prompt_ids, *wholes = map(self._plain_ids, found, texts)
            return after_prompt(prompt_ids[:0] if self.completion_only is False else prompt_ids, wholes)

        return Plan(texts, True, finish)

    def _marked_up(self, content: Dialogue | Completions) -> Plan | None:
        """Plan a row whose question has the chat markup already, so that it is not wrapped twice. Otherwise None."""
        asked = content.messages[:-1] if isinstance(content, Dialogue) else content.prompt
        template = self._model_template
        if not template or not asked or not template.has_the_markup(prompt := asked[-1]["content"]):
            return None
        answers = [content.messages[-1:]] if isinstance(content, Dialogue) else content.completions
        if len(asked) > 1 or content.template_arguments:
            raise RowError(
                "the prompt has the chat markup already, so a system prompt, history or tools cannot be added"
            )
        self.style, prompt = "text that has the chat markup already", marked_up.completed(prompt, template)
        texts = marked_up.answers_after(prompt, [answer[0] for answer in answers], template)
        return self._plain_completions(prompt, texts, template.markup.closing)

    def _dialogue(self, content: Dialogue | Completions, dialogues: Dialogues) -> Plan:
        arguments, trains_prompt = content.template_arguments, self.completion_only is False
        if isinstance(content, Dialogue):
            if not self.trains_whole_dialogues:
                return dialogues.assistant_turns(content.messages, arguments)
            if self.completion_only:
                raise InputError("For `messages`, completion_only_loss=True contradicts assistant_only_loss=False.")
            return dialogues.whole(content.messages, arguments)
        prompt, completions = content.prompt, content.completions
        if self.assistant_only:
            return dialogues.assistant_turns(prompt + completions[0], arguments, 0 if trains_prompt else len(prompt))
        if trains_prompt or self.assistant_only is False:
            return dialogues.whole(prompt + completions[0], arguments, 0 if trains_prompt else len(prompt))
        return dialogues.completions(prompt, completions, arguments)

    def _masked(self, tokens: TokenIds) -> TokenSequence:
        trained = np.array(tokens.labelled, dtype=bool)
        for option, name in ((self.completion_only, "completion_mask"), (self.assistant_only, "assistant_masks")):
            if name in tokens.masks and option is not False:
                trained &= np.array(tokens.masks[name], dtype=bool)
            elif option and all(tokens.labelled):
                raise RowError(f"field {name!r} is missing, and the settings ask to train only a part of each row")
        return TokenSequence(tokens.ids, trained)

    def _closed(self, text: str, is_marked_up: bool, ending: str = "") -> str:
        """Append `ending`, or else the EOS, unless the text is closed already."""
        own = self._model_template.endings if self._model_template and is_marked_up else ()
        if text.rstrip().endswith((self._eos, ending or self._eos, *own)):
            return text
        if marker := _KNOWN_MARKUP.at_the_end(text):
            self.remarks.add(
                f"the text ends with the chat markup {marker!r}, and gets {ending or self._eos!r} after it"
            )
        return text + (ending or self._eos)

    def _plain_ids(self, found: Tokenised, text: str) -> Ids:
        """Return the ids without an EOS that the tokenizer added, or a BOS that it doubled."""
        ids, added, (bos_id, eos_id) = found.ids, found.special_tokens_mask, self._bos_and_eos_ids
        if len(ids) and ids[-1] == eos_id and added[-1] and (len(ids) > 1 or eos_id != bos_id):
            ids = ids[:-1]
        if len(ids) > 1 and ids[0] == ids[1] == bos_id and added[0] and text != self._eos:
            ids = ids[1:]
        return ids

    def _dialogues_for(self, content: Dialogue | Completions, remark: str = _HAS_NO_TEMPLATE) -> Dialogues:
        if self._chat and self.as_chat is not False:
            self.style = "dialogues in the chat template"
            return self._chat
        if self.as_chat is None and content.is_from_text:
            self.remarks.add(remark)
        elif self.as_chat is not False:
            raise InputError(
                f"The rows are dialogues, but the tokenizer has no chat template. {GIVE_A_TEMPLATE}, "
                "and --as_chat false trains them as plain text."
            )
        self.style = PLAIN
        return self._plain

    @cached_property
    def _for_images(self) -> "Encoder":
        """An encoder with the processor's chat template, which adds to the same `remarks`."""
        assert self.images
        options = self.completion_only, self.assistant_only, self.as_chat, self.day
        is_own = self.images.tokenizer is self.tokenizer
        return self if is_own else Encoder(self.images.tokenizer, *options, remarks=self.remarks)

    @cached_property
    def _model_template(self) -> ChatTemplate | None:
        return ChatTemplate(self.tokenizer, self.day) if self.tokenizer.chat_template else None

    @cached_property
    def _chat(self) -> Dialogues | None:
        return Dialogues(self._model_template, self.tokenizer, self.remarks) if self._model_template else None

    @cached_property
    def _plain(self) -> Dialogues:
        adds_bos = self.tokenizer("a" + self._eos)["input_ids"][0] == self._bos_and_eos_ids[0]
        template = ChatTemplate(self.tokenizer, source="{{ bos_token }}" * adds_bos + PLAIN_TEXT)
        return Dialogues(template, self.tokenizer, self.remarks, is_plain=True)

    @cached_property
    def _eos(self) -> str:
        if self.tokenizer.eos_token is None:
            raise InputError("The tokenizer has no EOS token to end a text with. Set its eos_token.")
        return self.tokenizer.eos_token

    @cached_property
    def _bos_and_eos_ids(self) -> tuple[int | None, int | None]:
        return self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
