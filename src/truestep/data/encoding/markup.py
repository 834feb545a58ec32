"""The markup that a chat template puts around turns, found by rendering short dialogues, and such markup in data."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from truestep.data.formats.messages import Message, turn
from truestep.data.rows import RowError

# Words that no text holds, and that no filter of a template changes. They show where it puts a part of a dialogue.
ASKED, ANSWERED, MARK = "0asked7qz0", "1answered7qz1", "2mark7qz2"
QUESTION, ANSWER = turn("user", ASKED), turn("assistant", ANSWERED)
CALL = turn("assistant", "") | {
    "tool_calls": [{"id": "call00001", "type": "function", "function": {"name": ANSWERED, "arguments": {"a": "b"}}}]
}
TAG = r"<[^\s<>]+>|\[[^\s\[\]]+\]"
REASONING_TAG = re.compile(r"</?((?:\w+:)?(?:think|thinking|thought|reasoning))>")

_RESULT = turn("tool", MARK) | {"tool_call_id": "call00001", "name": ANSWERED}
_PIECE = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
_OF_A_KNOWN_FAMILY = (
    r"<[|\uff5c][^\s<>]{1,40}[|\uff5c]>|<(?:start|end)_of_\w+>|<\|turn>|<turn\|>|</?s>|<[be]os>|<</?SYS>>"
    r"|\[/?(?:INST|SYSTEM_PROMPT)\]|\[gMASK\]"
)
_SPEAKS_NEXT = re.compile(r"(?:### ?(?:Response|Assistant):?|\nAssistant:|\bASSISTANT:)\Z")
_EDGE, _LONGEST_QUESTION = 80, 10_000  # characters


@dataclass(frozen=True)
class Markup:
    """The strings that a template puts around turns. Each is empty if the template has none, or it was not found."""

    openings: tuple[str, ...] = ()
    """What a dialogue may start with, after any BOS."""
    before_question: str = ""
    before_answer: str = ""
    """All that follows a question in the prompt."""
    answer_header: str = ""
    """The generation prompt, without any opening of the answer that only the prompt has."""
    closing: str = ""
    """What stops an answer."""
    closing_in_history: str = ""
    """The special token that follows an answer once the dialogue goes on."""
    after_answer: str = ""
    """All that follows a dialogue's last answer."""
    stray_header: str = ""
    """The generation prompt, if the template appends it even when it is not asked to."""
    missing_stops: tuple[str, str] | None = None
    """The tokens that stop an answer and a call, if the template leaves them to the next turn or has none."""


def find_markup(render: Callable[..., str], added_tokens: tuple[str, ...], bos: str, eos: str) -> Markup:
    try:
        question, prompt = render([QUESTION], {}), render([QUESTION], {}, awaiting_answer=True)
        whole = render([QUESTION, ANSWER], {})
    except RowError:
        return Markup()
    if not (parts := re.fullmatch(f"(.*?){ASKED}(.*){ANSWERED}(.*)", whole, re.DOTALL)):
        return Markup()
    before, between, after = parts.groups()

    before_answer = prompt.rpartition(ASKED)[2]
    in_history = _leading_token(_from_answer(render, ANSWER, QUESTION), added_tokens)
    stray_header = _stray_header(before_answer, after, in_history) if prompt == question else ""
    after = after.removesuffix(stray_header)

    # Some templates end a dialogue with an EOS, which the prompt does not have.
    header = stray_header or prompt[shared_markup(question, prompt) :]
    header = header[: max(end for end in (0, *(it.end() for it in _PIECE.finditer(header))) if header[:end] in between)]

    closing, missing_stops = _leading_token(after, added_tokens) or after.strip(), None
    if not closing:
        closing = in_history or eos
        ending, continued = (_from_answer(render, *it) for it in ([CALL], [CALL, _RESULT]))
        after_call = continued.removeprefix(ending.removesuffix(stray_header))
        missing_stops = closing, _leading_token(after_call, added_tokens) or closing

    before = (before if bos in between else before.removeprefix(bos)).lstrip()  # a BOS may also open each turn
    named = [it for it in added_tokens if it in before and not REASONING_TAG.fullmatch(it)]
    openings = [it for it in named if it not in after and not it[0].isalnum()]
    if not openings and (spelt_out := re.match(TAG, before)):
        openings = [spelt_out[0]]
    return Markup(
        tuple(openings), before, before_answer, header, closing, in_history, after, stray_header, missing_stops
    )


def _stray_header(after_question: str, after_answer: str, closing_in_history: str) -> str:
    """Return the header that follows both a question and an answer, after any token that closes the answer."""
    header = after_answer.lstrip()
    closing = _PIECE.match(header)
    is_left_to_the_next_turn = closing_in_history and not after_question.lstrip().startswith(closing_in_history)
    if closing and not (is_left_to_the_next_turn and header == after_question.lstrip()):
        header = header[closing.end() :].lstrip()
    return header if after_question.endswith(header) else ""


def _leading_token(text: str, added_tokens: tuple[str, ...]) -> str:
    return max(filter(text.lstrip().startswith, added_tokens), key=len, default="")


def _from_answer(render: Callable[..., str], *turns: Message) -> str:
    """Render these turns after a question, and return what follows the assistant's words."""
    try:
        return render([QUESTION, *turns], {}).partition(ANSWERED)[2]
    except RowError:
        return ""


def shared_markup(first: str, second: str) -> int:
    """Measure the common prefix of two texts, without ending inside a tag or a word of the first."""
    for piece in _PIECE.finditer(first):
        if not second.startswith(piece[0], piece.start()):
            return piece.start()
    return len(first)


class MarkupFinder:
    """Finds chat markup, this model's or a known family's, at the ends of a text. One in the middle is a mention."""

    def __init__(self, own: Markup) -> None:
        tokens = [*own.openings, *filter(re.compile(TAG).fullmatch, [own.closing])]
        marker = "|".join([*map(re.escape, tokens), _OF_A_KNOWN_FAMILY])
        self._any = re.compile(marker)
        # One that starts a sentence is only mentioned, unless another follows that is not simply listed with it.
        self._opens = re.compile(rf"\s*(?:{marker})(?:(?![ ,.:;?!])| (?!(?:and|or|vs) )(?s:.*?)(?:{marker}))")
        self._ends = re.compile(rf"(?!\[INST\]|<s>)({marker})(?:assistant|model)?\Z")

    def at_either_end(self, text: str) -> str | None:
        """Name the first markers near a text's ends, if it opens or ends with one."""
        if not ((last := self.at_the_end(text)) or self._opens.match(text, 0, _LONGEST_QUESTION)):
            return None
        markers = dict.fromkeys([*self._any.findall(text, 0, _EDGE), *filter(None, [last])])
        return ", ".join(map(repr, list(markers)[:3]))

    def at_the_end(self, text: str) -> str | None:
        end = text[-_EDGE:].rstrip()
        if end.endswith((">", "]", "assistant", "model")) and (marker := self._ends.search(end)):
            return marker[1]
        speaker = end.endswith((":", "Response", "Assistant")) and _SPEAKS_NEXT.search(end)
        return speaker[0].strip() if speaker else None
