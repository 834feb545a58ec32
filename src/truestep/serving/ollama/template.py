"""Derives a Go template, which is what Ollama reads, from a chat template in Jinja.

No Jinja is translated. Conversations of markers are rendered, and the text between the markers is kept.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from truestep.data.encoding.markup import ANSWER, ANSWERED, ASKED, MARK, QUESTION
from truestep.data.formats.messages import Message, turn
from truestep.data.rows import RowError
from truestep.errors import InputError
from truestep.serving.prompter import Prompter

_TEXTS = ("Où est {{ l'été }}?", 'Line 1.\n\n"Line" 2', "雨 <b> & 42", "a\tb \\n", "Yes.", "Why?", "No")
_REFUSAL = "The chat template cannot be written for Ollama"


class Gaps(NamedTuple):
    """The text that comes before each kind of turn, and after the last. `MARK` stands for the system prompt."""

    only_question: str
    first_question: str
    later_question: str
    last_question: str
    answer: str
    greeting: str | None
    """Before an answer that opens the conversation, if the template allows one."""
    end: str

    def render(self, turns: list[Message], system: str = "") -> str:
        """Do what the Go template does, for turns that alternate and end with a question."""
        text = ""
        for index, message in enumerate(turns):
            if message["role"] == "assistant":
                gap = self.answer if index else self.greeting or ""
            elif index == len(turns) - 1:
                gap = self.last_question if index else self.only_question
            else:
                gap = self.later_question if index else self.first_question
            text += gap.replace(MARK, system) + message["content"]
        return text + self.end.replace(MARK, system)


class GoTemplate:
    def __init__(self, prompter: Prompter) -> None:
        """Derive the template, and raise an `InputError` unless it renders plain conversations as Jinja's does."""
        self._prompter = prompter
        # Without a system prompt of the request's, the model's own is part of the text. So any can be carried over.
        self._default = self._checked(prompter.system)
        self._given = self._checked(MARK) if prompter.takes_system else self._default
        bos = prompter.tokenizer.bos_token or ""
        openings = [it for gaps in (self._default, self._given) for it in (*gaps[:2], gaps.greeting) if it is not None]
        self.leaves_out_bos = prompter.adds_bos and all(it.startswith(bos) for it in openings)
        """Whether the BOS is left for Ollama's tokenizer to add, as it does in a GGUF file from llama.cpp."""
        self._bos = bos * self.leaves_out_bos

    @property
    def system(self) -> str | None:
        """The system prompt that a request without one gets, if giving it would make the same prompt."""
        before, mark, after = self._given.only_question.partition(MARK)
        system = self._default.only_question.removeprefix(before).removesuffix(after)
        is_same = all(self._given.render(it, system) == self._default.render(it) for it in self._samples(self._default))
        return system if mark and system and is_same else None

    @property
    def text(self) -> str:
        def gap(name: str) -> str:
            is_opening = name in ("only_question", "first_question", "greeting")
            texts = (
                (getattr(it, name) or "").removeprefix(self._bos * is_opening) for it in (self._given, self._default)
            )
            return _either("$.System", *map(_printing, texts))

        question = _either(
            "$begun",
            _either("$last", gap("last_question"), gap("later_question")),
            _either("$last", gap("only_question"), gap("first_question")),
        )
        content = "{{ .Content }}{{ $begun = true }}"
        greeting = "" if None in (self._default.greeting, self._given.greeting) else gap("greeting") + content
        lines = [
            "{{ $begun := false }}",
            "{{ range $index, $_ := .Messages }}",
            "  {{ $last := eq (len (slice $.Messages $index)) 1 }}",
            '  {{ if and (eq .Role "user") $last }}'
            if not self._prompter.has_history
            else '  {{ if eq .Role "user" }}',
            f"    {question}" * bool(question),
            f"    {content}{_either('$last', gap('end'), '')}",
            *(['  {{ else if eq .Role "assistant" }}', f"    {_either('$begun', gap('answer') + content, greeting)}"])
            * self._prompter.has_history,
            "  {{ end }}",
            "{{ end }}",
        ]
        return "\n".join(line.replace("{{ ", "{{- ", 1) for line in lines if line)

    def differences(self) -> Iterator[str]:
        """Yield a sentence on each thing that the Jinja template does and this one does not."""
        prompter = self._prompter
        if prompter.form != "chat":
            return
        source = str(prompter.tokenizer.chat_template)
        if not prompter.takes_system:
            yield "The chat template has no place for a system prompt, so a request's is ignored."
        if not self._agrees([turn("user", " a\n"), turn("assistant", " b\n"), turn("user", " c\n")]):
            yield "The chat template trims the whitespace around a message, and Ollama does not."
        if "tool_calls" in source or re.search(r"\btools\b", source):
            fixed = "Those of the training rows are part of the prompt, and calls come back as text. "
            fixed *= "tools" in prompter.arguments
            yield f"Tools are not carried over. {fixed}Ollama will refuse a request that has tools."
        reasoned = turn("assistant", "<think>\na\n</think>\n\nb")
        if not self._agrees([QUESTION, reasoned, QUESTION]) or re.search("thinking|reasoning", source):
            yield (
                "Reasoning is not carried over: it comes back as part of the answer, stays in the history, and a "
                "request cannot turn it on or off."
            )
        if "strftime_now" in source:
            yield "Any date that the chat template prints stays as it is in the Modelfile."

    def _agrees(self, turns: list[Message]) -> bool:
        with suppress(RowError):
            return self._default.render(turns) == self._jinja(turns, self._prompter.system)
        return False

    def _jinja(self, turns: list[Message], system: str | None) -> str:
        return self._prompter.render([turn("system", system), *turns] if system else turns)

    def _checked(self, system: str | None) -> Gaps:
        try:
            gaps, trial = self._derived(system), _TEXTS[1] if system == MARK else system
            for turns in self._samples(gaps):
                if (found := gaps.render(turns, trial or "")) != (expected := self._jinja(turns, trial)):
                    raise InputError(
                        f"{_REFUSAL}: what it puts between turns depends on their text or their number. It gives "
                        f"{expected[-300:]!r} where Ollama would get {found[-300:]!r}."
                    )
        except RowError as fault:
            raise InputError(f"{_REFUSAL}: {fault}.") from None
        return gaps

    def _derived(self, system: str | None) -> Gaps:
        def between(turns: list[Message]) -> list[str]:
            parts = re.split(f"({ASKED}|{ANSWERED})", self._jinja(turns, system))
            if parts[1::2] != [it["content"] for it in turns]:
                raise RowError("it leaves out, repeats or rewrites a turn")
            return parts[::2]

        only, end = between([QUESTION])
        if not self._prompter.has_history:
            return Gaps(only, only, only, only, "", None, end)
        first, answer, later, _, last, _ = between([QUESTION, ANSWER, QUESTION, ANSWER, QUESTION])
        gaps = Gaps(only, first, later, last, answer, None, end)
        with suppress(RowError):
            greeting, *others = between([ANSWER, QUESTION])
            return gaps._replace(greeting=greeting) if others == [last, end] else gaps
        return gaps

    def _samples(self, gaps: Gaps) -> Iterator[list[Message]]:
        turns = [turn("assistant" if index % 2 else "user", text) for index, text in enumerate(_TEXTS)]
        yield from (turns[:count] for count in ((1, 3, 5, 7) if self._prompter.has_history else (1,)))


def _either(condition: str, then: str, otherwise: str) -> str:
    if then == otherwise:
        return then
    return "{{ if " + condition + " }}" + then + ("{{ else }}" + otherwise) * bool(otherwise) + "{{ end }}"


def _printing(text: str) -> str:
    """Write the actions that print a text. It goes in Go's string literals, where nothing can end the template."""
    return "{{ $.System }}".join('{{ "' + "".join(map(_escaped, it)) + '" }}' if it else "" for it in text.split(MARK))


def _escaped(character: str) -> str:
    if character in '\n\t\\"':
        return {"\n": r"\n", "\t": r"\t"}.get(character, "\\" + character)
    return character if character.isprintable() else f"\\U{ord(character):08x}"
