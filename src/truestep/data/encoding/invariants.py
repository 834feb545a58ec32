"""Checks the tokens of a sample of rows against what a chat template must give, whichever template it is.

1. The tokens before a trained turn are the model's prompt at inference, and the turn ends with a token that stops it.
2. No header, and no text of a user or a tool, is trained.
3. All of an answer is trained, or its loss is reported. That is checked in every row, by `omissions.py`.
"""

from collections import Counter
from collections.abc import Iterator

from transformers import PreTrainedTokenizerBase

from truestep.data.encoding import masks
from truestep.data.encoding.chat import Arguments, ChatTemplate, with_mark
from truestep.data.encoding.markup import MARK
from truestep.data.encoding.reasoning import CLOSING_TAG
from truestep.data.encoding.spans import Rendering, Span
from truestep.data.encoding.tokenizer_calls import Batcher
from truestep.data.examples import TokenSequence, shared_length
from truestep.data.formats.messages import Message

_ROWS_OF_A_KIND, _KINDS, _TURNS_OF_A_ROW, _LONGEST = 4, 64, 8, 200_000
_OF_ONE_PART = {"role", "content", "weight", "name"}
_ADVICE = "(found in a sample of the rows). See what is trained with `truestep inspect`"


class Invariants:
    """Checks the first few dialogues of each kind, where a kind is the roles and fields that occur."""

    def __init__(self, template: ChatTemplate, tokenizer: PreTrainedTokenizerBase) -> None:
        self._template, self._tokenizer, self._batcher = template, tokenizer, Batcher(tokenizer)
        self._checked: Counter[tuple[object, ...]] = Counter()

    def broken_by(self, messages: list[Message], arguments: Arguments, renderings: list[Rendering]) -> Iterator[str]:
        parts = {(it["role"], len(it), CLOSING_TAG in it["content"]) for it in messages}
        kind = frozenset(parts), len(messages) > len(parts), *arguments
        if self._checked[kind] == _ROWS_OF_A_KIND or len(self._checked) == _KINDS or len(renderings[0].text) > _LONGEST:
            return
        self._checked[kind] += 1
        for rendering, span in [(it, span) for it in renderings for span in it.spans][:_TURNS_OF_A_ROW]:
            for problem in self._problems(messages[: span.place + 1], arguments, rendering.text, span):
                yield f"with this chat template and tokenizer, {problem} {_ADVICE}"

    def _problems(self, messages: list[Message], arguments: Arguments, text: str, span: Span) -> Iterator[str]:
        template, (*history, message) = self._template, messages
        alone = Rendering(text, [span._replace(weight=1)])
        sequence = masks.of_spans(alone, self._batcher.one_rendered(text), self._tokenizer)
        if not sequence.trained_count:
            yield "an answer has no token to train"
            return
        if history and not self._follows(template.render(history, arguments, awaiting_answer=True), sequence):
            yield "the tokens before an answer are not those of the prompt at inference"

        written, last = text[span.start : span.end], self._tokenizer.decode(sequence.ids[sequence.targets[-1:]]).strip()
        # A call may have a stop of its own, which only the model's generation config knows.
        stops = template.added_tokens if "tool_calls" in message else template.endings
        if last not in stops:
            ending = template.markup.closing
            yield f"an answer ends with no special token at which generation stops ({ending!r:.40} should be one)"

        # A turn of several parts, such as reasoning and an answer, may have a header for each.
        header = template.markup.answer_header.strip()
        if header and header in written and header not in message["content"] and message.keys() <= _OF_ONE_PART:
            yield f"the header {header!r:.80} is trained as part of an answer"
        if history and MARK in template.turn([*with_mark(history, len(history) - 1), message], arguments).written:
            yield f"the text of a {history[-1]['role']!r:.40} turn is trained as part of an answer"

    def _follows(self, prompt: str, sequence: TokenSequence) -> bool:
        """Tell whether the trained tokens follow the prompt's own. An answer may join its last space or character."""
        tokenizer, before = self._tokenizer, sequence.ids[: sequence.targets[0]]
        at_inference = tokenizer(prompt, add_special_tokens=False, verbose=False)["input_ids"]
        shared = shared_length(at_inference, before)
        return all(len(tokenizer.decode(it[shared:]).strip()) <= 1 for it in (at_inference, before))
