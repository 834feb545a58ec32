"""What became of a dataset's rows: counted as they pass, kept with their tokens, and told to the user."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from truestep.data.rows import row_count
from truestep.errors import first_few

log = logging.getLogger(__name__)

_KEPT = 5
_EVENTS = {
    "bad_rows": "Skipped {rows} that cannot be read:\n{places}",
    "identical_rows": "In {rows}, chosen and rejected are the same{within}: {places}.",
    "empty_answer_rows": "In {rows}, an answer is empty: {places}.",
    "split_rows": "Split {rows} of plain text into pieces of max_length={max_length}: {places}.",
    "cut_rows": "Cut {rows} to max_length={max_length}: {places}.",
    "dropped_rows": "Dropped {rows} with no token to train{within}: {places}.",
}


@dataclass
class DataStatistics:
    """Holds only what JSON can."""

    max_length: int | None
    rows: int = 0
    formats: list[str] = field(default_factory=list)
    styles: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    events: dict[str, list[Any]] = field(default_factory=dict)
    """For one of `_EVENTS`, or a remark: how many rows, then the first few of them."""

    def add(self, event: str, place: str) -> None:
        tally = self.events.setdefault(event, [0])
        tally[0] += 1
        if len(tally) <= _KEPT:
            tally.append(place)

    def count(self, event: str) -> int:
        return self.events.get(event, [0])[0]

    def places(self, event: str, separator: str = "; ", shown: int = 3) -> str:
        count, *first = self.events[event]
        return separator.join([*first[:shown], *([f"and {count - shown:,} more"] if count > shown else [])])

    @property
    def counts(self) -> dict[str, int]:
        return {"rows": self.rows} | {event: self.count(event) for event in _EVENTS}

    @property
    def within(self) -> str:
        return f" within max_length={self.max_length}" if self.max_length else ""

    @property
    def description(self) -> str:
        return f"{' and '.join(self.formats)}, as {' and '.join(self.styles)}"

    def warnings(self) -> Iterator[tuple[str, str]]:
        """Each event with its sentence."""
        for event in [*(it for it in self.events if it not in _EVENTS), *filter(self.count, _EVENTS)]:
            rows = row_count(self.count(event))
            places = self.places(event, "\n", _KEPT) if event == "bad_rows" else self.places(event)
            details = {"rows": rows, "places": places, "within": self.within, "max_length": self.max_length}
            yield event, _EVENTS[event].format(**details) if event in _EVENTS else f"In {rows}, {event}: {places}."

    def tell_findings(self, name: str) -> None:
        if self.unused:
            log.info(f"{name}: these fields are not used: {first_few(list(map(repr, self.unused)), ', ', shown=10)}.")
        for note in self.notes:
            log.info(f"{name}: {note}")
        for sentence in (*self.cautions, *(sentence for _, sentence in self.warnings())):
            log.warning(sentence)
