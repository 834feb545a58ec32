"""Places trained turns in texts, so that turns which a template leaves unchanged share one."""

from dataclasses import dataclass, field
from typing import NamedTuple

from truestep.data.encoding.chat import Arguments, ChatTemplate, Turn, with_mark
from truestep.data.encoding.markup import MARK, shared_markup
from truestep.data.formats.messages import Message
from truestep.data.rows import RowError


class Span(NamedTuple):
    """The characters of a text that hold the message at `place`."""

    place: int
    start: int
    end: int
    weight: float = 1
    splits_whitespace: bool = False


@dataclass
class Rendering:
    """A text, and its spans to train."""

    text: str
    spans: list[Span] = field(default_factory=list)

    @classmethod
    def of(cls, turn: Turn, place: int) -> "Rendering":
        span = Span(place, len(turn.prompt), len(turn.prompt) + len(turn.written), turn.weight, turn.splits_whitespace)
        return cls(turn.prompt + turn.written + turn.trailing, [span])

    def add_if_unchanged(self, turn: Turn, place: int, template: ChatTemplate) -> bool:
        """Add a span for an earlier turn, unless the template has rewritten it here (by dropping reasoning, say)."""
        start, written = len(turn.prompt), turn.written
        if turn.splits_whitespace or not self.text.startswith(turn.prompt):
            return False
        if not self.text.startswith(written, start):
            # Some templates put an EOS after the dialogue's last closing token.
            written = written.removesuffix(template.eos).rstrip()
            if not (written.endswith(template.endings) and self.text.startswith(written, start)):
                return False
        self.spans.append(Span(place, start, start + len(written), turn.weight))
        return True

    def start_with(self, earlier: "Rendering", end: int) -> None:
        """Put another rendering in place of this one's first `end` characters, which have no span."""
        shift = len(earlier.text) - end
        self.text = earlier.text + self.text[end:]
        self.spans = [it._replace(start=it.start + shift, end=it.end + shift) for it in self.spans] + earlier.spans


def find_rewritten(
    turn: Turn, place: int, history: list[Message], arguments: Arguments, template: ChatTemplate
) -> Span:
    """Find a turn in the prompt that `history` makes, in whatever form the template gives it there."""

    def parted_after(messages: list[Message], marked: int) -> tuple[str, str, str]:
        return template.render(with_mark(messages, marked), arguments, awaiting_answer=True).rpartition(MARK)

    text = template.render(history, arguments, awaiting_answer=True)
    start = limit = len(text)
    if text.startswith(turn.prompt):
        start = len(turn.prompt)
    elif (before := parted_after(history, place - 1))[1]:
        header = parted_after(history[:place], place - 1)[2]
        start = len(before[0]) + shared_markup(header, before[2])
    if place + 1 < len(history) and (through_reply := parted_after(history, place + 1)[0]):
        limit = len(through_reply)

    own_stop = turn.written.removeprefix(template.without_last_token(turn.written))
    for stop in (own_stop, template.markup.closing_in_history):
        if stop and (end := text.find(stop, start, limit)) >= 0:
            return Span(place, start, end + len(stop), turn.weight)
    if start < len(text) and (through_answer := parted_after(history, place)[0]):  # nothing stops it here
        return Span(place, start, len(through_answer), turn.weight)
    raise RowError(f"the chat template rewrites message {place + 1} so that it cannot be found in the dialogue")
