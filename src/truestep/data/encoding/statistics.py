"""What became of a dataset's rows: counted as they pass, kept with their tokens, and told to the user."""

import logging
import reprlib
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from truestep.data.formats.fields import number
from truestep.data.rows import RowError, row_count
from truestep.errors import first_few

log = logging.getLogger(__name__)

_KEPT = 5
_DROPPED = "dropped: "
_EVENTS = {
    "bad_rows": "Skipped {rows} that cannot be read:\n{places}",
    "identical_rows": "In {rows}, chosen and rejected are the same{within}: {places}.",
    "empty_answer_rows": "In {rows}, an answer is empty: {places}.",
    "split_rows": "Split {rows} of plain text into pieces of max_length={max_length}: {places}.",
    "cut_rows": "Cut {rows} to max_length={max_length}: {places}.",
}


@dataclass
class DataStatistics:
    """The counts and findings of one pass over a dataset. It is cached as JSON, so it holds only plain values."""

    max_length: int | None
    defers_numbers: bool = False
    """Whether unused `numbers` are to be named only later, once it is known which of them the loss reads."""
    rows: int = 0
    formats: list[str] = field(default_factory=list)
    styles: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    doubts: dict[str, str] = field(default_factory=dict)
    """A warning for each column that is not used, though it looks as if it should be."""
    notes: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    events: dict[str, list[Any]] = field(default_factory=dict)
    """For one of `_EVENTS`, a reason to drop rows, or a remark: how many rows, then the first few of them."""
    numbers: dict[str, int] = field(default_factory=dict)
    """The columns with a number in the first kept row, each with a checksum of its numbers in all rows."""
    not_numbers: dict[str, str] = field(default_factory=dict)
    """For each of that row's columns in which some row has no number, a sentence on the first such row."""
    prompting: dict[str, Any] = field(default_factory=dict)
    """What the prompts of all rows have in common."""

    def numbers_of(self, fields: Mapping[str, object], origin: str) -> dict[str, float]:
        """Read a row's numbers. Only the columns in which the first row had one are tried."""
        found, is_first = {}, not (self.numbers or self.not_numbers)
        for name in [it for it in fields if isinstance(it, str)] if is_first else self.numbers:
            try:
                found[name] = number_in(fields, name)
                self.numbers[name] = zlib.crc32(found[name].hex().encode(), self.numbers.get(name, 0))
            except RowError as problem:
                self.not_numbers.setdefault(name, f"{origin}: {problem}")
        return found

    def add(self, event: str, place: str) -> None:
        entry = self.events.setdefault(event, [0])
        entry[0] += 1
        if len(entry) <= _KEPT:
            entry.append(place)

    def drop(self, reason: str, place: str) -> None:
        """Count a sound row that is not trained. The reason completes "Dropped 3 rows ..."."""
        self.add(_DROPPED + reason, place)

    def rename_places(self, renamed: Callable[[str], str]) -> None:
        """Name the files as they are called now, since cached tokens may come from a copy."""
        self.events = {event: [it[0], *map(renamed, it[1:])] for event, it in self.events.items()}
        self.cautions = list(map(renamed, self.cautions))
        self.not_numbers = {column: renamed(it) for column, it in self.not_numbers.items()}

    def count(self, event: str) -> int:
        return sum(self.drops.values()) if event == "dropped_rows" else self.events.get(event, [0])[0]

    @property
    def drops(self) -> dict[str, int]:
        """The number of dropped rows, by their reason."""
        return {event.removeprefix(_DROPPED): it[0] for event, it in self.events.items() if event.startswith(_DROPPED)}

    def places(self, event: str, separator: str = "; ", shown: int = 3) -> str:
        count, *first = self.events[event]
        return separator.join([*first[:shown], *([f"and {count - shown:,} more"] if count > shown else [])])

    @property
    def counts(self) -> dict[str, int]:
        return {"rows": self.rows} | {event: self.count(event) for event in (*_EVENTS, "dropped_rows")}

    @property
    def within(self) -> str:
        return f" within max_length={self.max_length}" if self.max_length else ""

    @property
    def description(self) -> str:
        return f"{' and '.join(self.formats)}, as {' and '.join(self.styles)}"

    def warnings(self) -> Iterator[tuple[str, str]]:
        """Yield each event with its sentence."""
        for event in [*(it for it in self.events if it not in _EVENTS), *filter(self.count, _EVENTS)]:
            rows = row_count(self.count(event))
            places = self.places(event, "\n", _KEPT) if event == "bad_rows" else self.places(event)
            details = {"rows": rows, "places": places, "within": self.within, "max_length": self.max_length}
            if event.startswith(_DROPPED):
                yield event, f"Dropped {rows} {event.removeprefix(_DROPPED)}: {places}."
            else:
                yield event, _EVENTS[event].format(**details) if event in _EVENTS else f"In {rows}, {event}: {places}."

    def tell_findings(self, name: str) -> None:
        self.tell_unused(name, lambda column: not (self.defers_numbers and column in self.numbers))
        for note in self.notes:
            log.info(f"{name}: {note}")
        for sentence in (*self.cautions, *(sentence for _, sentence in self.warnings())):
            log.warning(sentence)

    def tell_unused(self, name: str, is_unread: Callable[[str], bool]) -> None:
        """Log the columns that nothing reads, with a warning for each that looks as if it should be."""
        if unused := [repr(column) for column in self.unused if is_unread(column)]:
            log.info(f"{name}: these fields are not used: {first_few(unused, ', ', shown=10)}.")
        for column in filter(is_unread, self.doubts):
            log.warning(f"{name}: {self.doubts[column]}")


def number_in(fields: Mapping[str, Any], name: str) -> float:
    if name not in fields:
        raise RowError(f"field {name!r} is missing")
    if (found := number(fields[name])) is not None:
        return found
    raise RowError(f"field {name!r} must be a number, not {reprlib.repr(fields[name])}")
