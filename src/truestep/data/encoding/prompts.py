"""Turns a prompt into the tokens that the model is given at inference, and into an example that keeps its row."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from truestep.data.encoding import marked_up
from truestep.data.encoding.encoder import GIVE_A_TEMPLATE, Encoder
from truestep.data.encoding.statistics import DataStatistics
from truestep.data.encoding.tokenizer_calls import Ids, Plan
from truestep.data.examples import Example, TokenSequence
from truestep.data.formats.columns import Read
from truestep.data.formats.content import Content, Prompt
from truestep.data.formats.prompts import CONTINUES
from truestep.data.rows import RowError
from truestep.errors import InputError

IS_ONE_PROMPT = "is read as one prompt. For a prompt a row, use JSON lines, or a CSV file with the header `prompt`."
_STAYS_PLAIN = (
    "the prompt stays plain text, as in TRL, though the model has a chat template. "
    "--as_chat true applies it, and --as_chat false silences this"
)
_HAS_NO_TEMPLATE = (
    f"the model has no chat template, so the prompt is plain text. {GIVE_A_TEMPLATE}, and --as_chat false silences this"
)
_HAD_ANSWER = "the messages end with the assistant's answer, which is left out of the prompt"
_OPENS_ANOTHER_TURN = (
    "the prompt ends with a turn of the assistant's. As in TRL, that is closed, and the model writes another. "
    f"With {CONTINUES}=True in chat_template_kwargs the model carries it on, and False silences this"
)


class PromptEncoder(Encoder):
    """Plans one sequence, of which no token is trained."""

    def as_shown(self, content: Prompt) -> Any:
        """Return the prompt for the reward functions: text where the model is given it as such, and else messages."""
        if isinstance(content.prompt, str) or not content.is_from_text:
            return content.given or content.prompt
        if text := self._with_own_markup(content):
            return text
        if self._chat and self.as_chat is not False:
            return content.prompt
        return self._plain.prompt(content.prompt, {}).removeprefix(self.tokenizer.bos_token or "")

    def _plan(self, content: Content) -> Plan:
        assert isinstance(content, Prompt)
        if self.tokenizer is None:
            raise InputError("The model has no tokenizer to load. Pass one as processing_class, or save one beside it.")
        prompt, arguments = content.prompt, dict(content.template_arguments)
        if not (prompt if isinstance(prompt, str) else "".join(it["content"] for it in prompt)).strip():
            self.remarks.add("the prompt is empty")
        if (text := prompt if isinstance(prompt, str) else self._with_own_markup(content)) is not None:
            return self._plain_prompt(text, arguments)
        if content.had_answer:
            self.remarks.add(_HAD_ANSWER)
        continues, is_begun = arguments.pop(CONTINUES, None), prompt[-1]["role"] == "assistant"
        if is_begun and continues is None:
            self.remarks.add(_OPENS_ANOTHER_TURN)
        dialogues = self._dialogues_for(content, _HAS_NO_TEMPLATE)
        text = dialogues.prompt(prompt, arguments, {CONTINUES: continues} if is_begun and continues else None)
        return Plan([text], False, lambda found: [_untrained(found[0].ids)])

    def _plain_prompt(self, text: str, arguments: dict[str, Any]) -> Plan:
        self._check_plain(text, _STAYS_PLAIN)
        if arguments:
            self.remarks.add("'tools' and 'chat_template_kwargs' have no effect on plain text")
        return Plan([text], True, lambda found: [_untrained(self._plain_ids(found[0], text))])

    def _with_own_markup(self, content: Prompt) -> str | None:
        """Return a question that has the chat markup already, so that it is not wrapped twice. Otherwise None."""
        template, question = self._model_template, content.prompt[-1]["content"]
        if not (content.is_from_text and template and template.has_the_markup(question)):
            return None
        if len(content.prompt) > 1:
            raise RowError("the prompt has the chat markup already, so a system prompt or history cannot be added")
        return marked_up.completed(question, template)


class PromptExamples:
    """Makes the example of each tokenised prompt, or counts why it has none. No prompt is cut."""

    def __init__(self, encoder: PromptEncoder, statistics: DataStatistics, positions: int | None) -> None:
        self._encoder, self._statistics, self._positions = encoder, statistics, positions
        self.columns: dict[str, None] = {}
        """Those of the first rows. A row that lacks one has None in it."""

    def __call__(self, read: Read, sequence: TokenSequence) -> list[Example]:
        assert isinstance(read.content, Prompt)
        statistics, (fields, origin, _), length = self._statistics, read.record, len(sequence)
        if statistics.max_length and length > statistics.max_length:
            statistics.drop(
                f"with a prompt of over {statistics.max_length:,} tokens (max_length, or max_prompt_length)", origin
            )
        elif not length:
            statistics.add("bad_rows", f"{origin}: the prompt is empty, so the model has no token to start from")
        elif self._positions and length >= self._positions:
            problem = (
                f"the prompt's {length:,} tokens leave none of the model's {self._positions:,} positions to write in"
            )
            statistics.add("bad_rows", f"{origin}: {problem}")
        else:
            source = {**self.columns, **fields, "prompt": self._encoder.as_shown(read.content)}
            numbers = statistics.numbers_of(fields, origin)
            return [Example((sequence.weighted(read.weight),), origin, numbers, read.number, source=source)]
        return []


def fill_columns(examples: Sequence[Example]) -> list[str]:
    """Give each row every column, as None where it has none, so that all batches have the same. Returns their names."""
    sources: list[Any] = [it.source for it in examples]
    names = dict.fromkeys(name for source in sources for name in source)
    for source in sources:
        if len(source) < len(names):
            source.update(names | source)
    return list(map(str, names))


def _untrained(ids: Ids) -> TokenSequence:
    return TokenSequence(ids, np.zeros(len(ids), dtype=bool))
