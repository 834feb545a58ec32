"""Content to tokens. A text is tokenised whole, never in pieces, and masked by position."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from truestep.data.chat import ChatTemplate, Rendering
from truestep.data.examples import TokenSequence, shared_length
from truestep.data.formats import Completions, Content, Dialogue, Text, Tokens
from truestep.data.rows import RowError
from truestep.errors import InputError

_PROMPT_IS_REWRITTEN = (
    "the chat template changes the prompt once an answer follows; as in TRL, all from the first change on is trained"
)


@dataclass
class Encoder:
    """The one encoder of SFT and DPO. The two options are those of `SFTConfig`; unset, each follows the content."""

    tokenizer: Any
    completion_only: bool | None = None
    assistant_only: bool | None = None
    remarks: set[str] = field(default_factory=set)
    """What the user should know about the row encoded last."""

    @property
    def trains_whole_dialogues(self) -> bool:
        return self.assistant_only is False or (self.assistant_only is None and self.completion_only is False)

    def encode(self, content: Content) -> list[TokenSequence]:
        self.remarks.clear()
        if isinstance(content, tuple):
            return [self._masked(tokens) for tokens in content]
        if self.tokenizer is None:
            raise InputError("The model has no tokenizer to load. Pass one as processing_class.")
        if isinstance(content, Text):
            self._refuse_assistant_only()
            if self.completion_only:
                raise InputError("completion_only_loss=True needs rows with a prompt and a completion, not plain text.")
            return [_trained_from(0, self._plain_ids(content.text, closed=True))]
        if isinstance(content, Dialogue):
            return self._dialogue(content)
        return self._completions(content)

    def _dialogue(self, dialogue: Dialogue) -> list[TokenSequence]:
        self.remarks.update(self._template.omissions(dialogue.messages, dialogue.template_arguments))
        if not self.trains_whole_dialogues:
            return self._assistant_turns(dialogue, first=0)
        if self.completion_only:
            raise InputError("For `messages`, completion_only_loss=True contradicts assistant_only_loss=False.")
        return [_trained_from(0, self._chat_ids(self._template.render(dialogue.messages, dialogue.template_arguments)))]

    def _completions(self, content: Completions) -> list[TokenSequence]:
        prompt, arguments = content.prompt, content.template_arguments
        wholes = [prompt + completion for completion in content.completions]
        for whole in () if isinstance(prompt, str) else wholes:
            self.remarks.update(self._template.omissions(whole, arguments))
        if isinstance(prompt, str):
            self._refuse_assistant_only()
            prompt_ids = self._plain_ids(prompt, closed=False)
            whole_ids = [self._plain_ids(whole, closed=True) for whole in wholes]
        elif self.assistant_only:
            first = 0 if self.completion_only is False else len(prompt)
            return self._assistant_turns(Dialogue(wholes[0], arguments), first)
        else:
            prompt_text = self._template.render(prompt, arguments, awaiting_answer=True)
            whole_texts = [self._template.render(whole, arguments) for whole in wholes]
            if not all(text.startswith(prompt_text) for text in whole_texts):
                self.remarks.add(_PROMPT_IS_REWRITTEN)
            prompt_ids, whole_ids = self._chat_ids(prompt_text), [self._chat_ids(text) for text in whole_texts]

        # The prompt's own tokens only locate the boundary: a token that spans it belongs to the completion.
        start = 0 if self.completion_only is False else min(shared_length(prompt_ids, ids) for ids in whole_ids)
        return [_trained_from(start, ids) for ids in whole_ids]

    def _assistant_turns(self, dialogue: Dialogue, first: int) -> list[TokenSequence]:
        renderings = self._template.assistant_turns(dialogue.messages, dialogue.template_arguments, first)
        return [self._spans_trained(rendering) for rendering in renderings]

    def _spans_trained(self, rendering: Rendering) -> TokenSequence:
        text, has_offsets = rendering.text, self.tokenizer.is_fast
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=has_offsets, verbose=False)
        ids = encoded["input_ids"]
        trained = np.zeros(len(ids), dtype=bool)
        if has_offsets:
            starts, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
            for start, end in rendering.trained_spans:
                trained |= (ends > start) & (starts < end)
        else:
            for span in rendering.trained_spans:
                first, last = (shared_length(ids, self._chat_ids(text[:place])) for place in span)
                trained[first:last] = True
        return TokenSequence(ids, trained)

    def _masked(self, tokens: Tokens) -> TokenSequence:
        trained = np.array(tokens.labelled, dtype=bool)
        for option, name in ((self.completion_only, "completion_mask"), (self.assistant_only, "assistant_masks")):
            if name in tokens.masks and option is not False:
                trained &= np.array(tokens.masks[name], dtype=bool)
            elif option and all(tokens.labelled):
                raise RowError(f"field {name!r} is missing, and the settings ask to train only a part of each row")
        return TokenSequence(tokens.ids, trained)

    def _plain_ids(self, text: str, *, closed: bool) -> list[int]:
        """One BOS if the tokenizer adds one, and one EOS if `closed`, whether or not the text spells them out."""
        eos, eos_id = self.tokenizer.eos_token, self.tokenizer.eos_token_id
        if eos is None:
            raise InputError("The tokenizer has no EOS token to end a text with. Set its eos_token.")
        if closed and not text.endswith(eos):
            text += eos
        encoded = self.tokenizer(text, return_special_tokens_mask=True, verbose=False)
        ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
        if ids[-1:] == [eos_id] and added[-1] and (len(ids) > 1 or eos_id != self.tokenizer.bos_token_id):
            ids = ids[:-1]
        if ids[:2] == [self.tokenizer.bos_token_id] * 2 and added[0] and text != eos:
            ids = ids[1:]
        return ids

    def _chat_ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    @cached_property
    def _template(self) -> ChatTemplate:
        if not self.tokenizer.chat_template:
            raise InputError(
                "The rows are dialogues, but the tokenizer has no chat template. Use an instruction-tuned model, set "
                "the tokenizer's chat_template, or give `prompt` and its answers as plain text."
            )
        return ChatTemplate(self.tokenizer)

    def _refuse_assistant_only(self) -> None:
        if self.assistant_only:
            raise InputError("assistant_only_loss=True needs dialogues, but the rows are plain text.")


def _trained_from(start: int, ids: list[int]) -> TokenSequence:
    return TokenSequence(ids, np.arange(len(ids)) >= start)
