"""A row of the data as a reader sees it: where it is, what it asks, and the answer that it expects."""

import json
import re
import unicodedata
from dataclasses import dataclass
from typing import Any

from truestep.config.roles import ALIASES, normal
from truestep.data.encoding.preparation import Preparation, prompt_key
from truestep.data.formats.columns import Read
from truestep.data.formats.content import IMAGE, Completions, Dialogue, Prompt
from truestep.data.formats.labels import LABEL
from truestep.errors import InputError, suggestion
from truestep.tasks.sequences.tokenising import Tokenised

_ANSWER_COLUMNS = (*ALIASES["completion"], "ground_truth", "solution")
_LINE = re.compile(r".* \(line (\d+)\)", re.DOTALL)


@dataclass(frozen=True)
class Row:
    number: int
    """From 1, over all the rows that were read."""
    origin: str
    key: int | None
    """The hash of its prompt, unless it has none by which to know it."""
    prompt: Prompt | None
    expected: str | None
    answers: tuple[str, ...] = ()
    """The text of each of its completions."""
    label: bool | None = None

    @property
    def line(self) -> int | None:
        """Its line in a text file, or its row in a sheet."""
        return int(found[1]) if (found := _LINE.match(self.origin)) else None

    @property
    def turns(self) -> list[tuple[str, str]]:
        """The prompt, as each speaker and their text."""
        asked = self.prompt.prompt if self.prompt else []
        return [("", asked)] if isinstance(asked, str) else [(it["role"], _text_of([it])) for it in asked]


def rows_of(examples: Tokenised, method: str, answer_column: str | None) -> dict[int, Row]:
    """Read the rows again that were kept. A dialogue with several labelled answers stands for its last."""
    kept, reads = {it.row for it in examples.items}, Preparation(examples.recipe, examples.table).recogniser
    found = (it for it in reads.rows(examples.table) if it.number in kept and it.content is not None)
    return {it.number: _row(it, method, answer_column) for it in found}


def answer_column_among(columns: list[str], named: str | None) -> str | None:
    """Find the column that a prompt's answer is compared with."""
    by_name = {normal(it): it for it in columns}
    if named and normal(named) not in by_name:
        raise InputError(f"The rows have no column {named!r} for --columns.{suggestion(named, map(str, columns))}")
    return next((by_name[it] for it in map(normal, [named] if named else _ANSWER_COLUMNS) if it in by_name), None)


def is_match(answer: str, expected: str) -> bool:
    """Compare what follows any reasoning, in Unicode's composed form and with each run of whitespace as one space."""
    ours, theirs = (unicodedata.normalize("NFC", it.rpartition("</think>")[2]).split() for it in (answer, expected))
    return ours == theirs


def _row(read: Read, method: str, answer_column: str | None) -> Row:
    content, fields = read.content, read.record.fields
    assert content is not None
    key = prompt_key(content) if getattr(content, "prompt", True) else None
    if isinstance(content, Prompt):
        given = fields.get(answer_column) if answer_column else None
        return Row(read.number, read.record.origin, key, content, None if given in (None, "") else _text_of(given))
    if isinstance(content, Dialogue):
        turns = content.messages
        last = max((at for at, it in enumerate(turns) if it["role"] == "assistant"), default=0)
        asked, answers = turns[:last], [turns[last : last + 1]]
    elif isinstance(content, Completions):
        asked, answers = content.prompt, list(content.completions)
    else:  # plain text or tokens, with no prompt to answer
        return Row(read.number, read.record.origin, key, None, None)
    prompt = Prompt(asked, (), content.template_arguments, content.is_from_text, images=content.images)
    label, texts = bool(fields[LABEL]) if method == "kto" else None, tuple(map(_text_of, answers))
    calls_a_tool = not isinstance(answers[0], str) and any(it.get("tool_calls") for it in answers[0])
    expected = None if label is False or calls_a_tool or not asked else texts[0]
    return Row(read.number, read.record.origin, key, prompt if asked else None, expected, texts, label)


def _text_of(value: Any) -> str:
    """Write out a text, a number or a list of messages."""
    if not (isinstance(value, list) and all(isinstance(it, dict) for it in value)):
        return str(value)
    calls = [json.dumps(it["tool_calls"], ensure_ascii=False, default=str) for it in value if it.get("tool_calls")]
    return "\n".join([*(str(it["content"]) for it in value if it.get("content")), *calls]).replace(IMAGE, "[image]")
