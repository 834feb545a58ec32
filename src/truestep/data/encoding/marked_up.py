"""Joins a question that has the model's chat markup already to its answers, so that nothing is wrapped twice."""

import re
from collections.abc import Sequence
from contextlib import suppress

from truestep.data.encoding.chat import ChatTemplate
from truestep.data.encoding.markup import QUESTION
from truestep.data.formats.messages import STATED_REASONING, Message
from truestep.data.rows import RowError

_NO_CONTENT = re.compile(r"<think>\s*</think>|\s")


def completed(question: str, template: ChatTemplate) -> str:
    """Add whatever the question lacks of the markup that leads to the answer."""
    markup = template.markup
    _, header, rest = question.rpartition(markup.answer_header.strip() or markup.before_answer.strip() or "\0")
    if header and not any(it in rest for it in (*markup.openings, markup.closing) if it):
        return question
    lead = markup.before_answer
    return question + lead[next(size for size in range(len(lead), -1, -1) if question.endswith(lead[:size])) :]


def answers_after(prompt: str, answers: Sequence[Message], template: ChatTemplate) -> tuple[str, ...]:
    """Write answers as they are, unless the template would put something in front: reasoning, a tag or a channel."""
    header, texts = template.markup.answer_header, []
    for answer in answers:
        text = answer["content"].removeprefix(header) if header.strip() else answer["content"]
        if prompt.endswith(template.markup.before_answer):
            with suppress(RowError):  # some refuse an answer that has such markup already
                [plain] = template.without_closing_tokens([answer | {"content": text}])
                written = template.turn([QUESTION, plain], {}).written
                if not _NO_CONTENT.sub("", written).startswith(_NO_CONTENT.sub("", plain["content"])):
                    text = written
        if answer.get(STATED_REASONING, "").strip() not in text:
            raise RowError("the prompt has the chat markup already, and leaves no place for the reasoning")
        texts.append(text)
    return tuple(texts)
