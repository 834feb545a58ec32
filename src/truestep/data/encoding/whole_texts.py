"""Tokenises each answer with its prompt as one text, exactly as the user of a reward model will."""

from collections.abc import Sequence
from functools import cached_property

from truestep.data.encoding import omissions
from truestep.data.encoding.chat import PLAIN_TEXT, Arguments, ChatTemplate
from truestep.data.encoding.dialogues import Dialogues
from truestep.data.encoding.encoder import Encoder
from truestep.data.encoding.masks import trained_from
from truestep.data.encoding.rendering import Renderer
from truestep.data.encoding.tokenizer_calls import Plan
from truestep.data.examples import TokenSequence
from truestep.data.formats.content import Completions, Dialogue, Message, TokenIds


class WholeTexts(Encoder):
    """Gives a dialogue the tokens of `apply_chat_template`, and plain text its EOS.

    A reward depends on every token, so all count as trained.
    """

    def _masked(self, tokens: TokenIds) -> TokenSequence:
        return TokenSequence(tokens.ids, [True] * len(tokens.ids))

    def _plain_completions(self, prompt: str, completions: tuple[str, ...], ending: str = "") -> Plan:
        is_marked_up = self.style != "plain text"
        texts = [self._closed(prompt + completion, is_marked_up, ending) for completion in completions]
        return Plan(texts, True, lambda found: [trained_from(0, it) for it in map(self._plain_ids, found, texts)])

    def _dialogue(self, content: Dialogue | Completions, dialogues: Dialogues) -> Plan:
        arguments = content.template_arguments
        if isinstance(content, Dialogue):
            wholes = [content.messages]
        else:
            wholes = [content.prompt + completion for completion in content.completions]
        if dialogues is not self._chat:
            return self._plain_completions("", tuple(self._as_plain_text(it, arguments) for it in wholes))
        texts = [self._in_the_template(it, arguments) for it in wholes]
        self._report_losses(wholes, arguments, texts)
        return Plan(texts, False, lambda found: [trained_from(0, it.ids) for it in found])

    def _report_losses(self, wholes: Sequence[list[Message]], arguments: Arguments, texts: Sequence[str]) -> None:
        template: ChatTemplate | None = self._model_template
        assert template
        for messages, text in zip(wholes, texts, strict=True):
            self.remarks.update(omissions.lost_from_context(template, messages, arguments, text))
            if not omissions.is_all_in(messages[-1], text):
                self.remarks.add("the chat template leaves out a part of an answer, so that part is not scored")

    @cached_property
    def _in_the_template(self) -> Renderer:
        return Renderer(self.tokenizer, self.day)

    @cached_property
    def _as_plain_text(self) -> Renderer:
        return Renderer(self.tokenizer, None, PLAIN_TEXT)

    @cached_property
    def _eos(self) -> str:
        return self.tokenizer.eos_token or ""  # BERT's has none, and closes a text itself
