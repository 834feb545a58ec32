"""A table of rows to examples, a batch at a time, counting what was cut or dropped."""

import hashlib
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from truestep.data.encoding.encoder import Encoder
from truestep.data.encoding.statistics import DataStatistics, number_in
from truestep.data.encoding.tokenizer_calls import Batcher, Plan
from truestep.data.examples import Example, TokenSequence
from truestep.data.formats.catalog import Completions, Content, Dialogue, Text, prompt_of
from truestep.data.formats.columns import Read, Recogniser
from truestep.data.formats.fields import as_text
from truestep.data.formats.messages import has_null_argument
from truestep.data.reading.tables import Record, Table
from truestep.data.rows import RowError, row_count
from truestep.errors import InputError

_MAYBE_FILLED_IN = "a tool call has a null argument, which Arrow may have filled in (store arguments as JSON text)"
_BATCH_ROWS, _BATCH_CHARACTERS = 128, 1_000_000
_ONLY_THE_ASSISTANT = (
    "only the assistant's turns are trained, unlike in TRL. assistant_only_loss=False trains every token."
)


@dataclass(frozen=True)
class Truncation:
    max_length: int | None
    keep_end: bool = False
    splits_text: bool = False
    max_prompt_length: int | None = None

    def surplus_of_prompt(self, sequences: list[TokenSequence]) -> int:
        """Count the first tokens to cut. The prompt is what comes before any sequence's first trained token."""
        if self.max_prompt_length is None:
            return 0
        length = min((int(it.targets[0]) for it in sequences if it.trained_count), default=0)
        return max(0, length - self.max_prompt_length)

    def __call__(self, sequence: TokenSequence) -> TokenSequence:
        if self.max_length is None or len(sequence) <= self.max_length:
            return sequence
        return sequence[-self.max_length :] if self.keep_end else sequence[: self.max_length]


def prompt_key(content: Content) -> int:
    text = repr(prompt_of(content)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little", signed=True)


@dataclass
class Preparation:
    """One pass over a table. A row is dropped when nothing in it is trained."""

    table: Table
    recogniser: Recogniser
    encoder: Encoder
    truncate: Truncation
    statistics: DataStatistics
    needs_every_sequence: bool = False
    """Whether a row is dropped too if just one of its sequences has nothing to train, as a pair is."""
    weight_column: str | None = None
    skips_bad_rows: bool = False
    keeps_columns: bool = False
    format_row: Callable[[dict[str, Any]], str] | None = None
    advance: Callable[[int], None] = lambda _: None
    prompt_keys: "array[int]" = field(default_factory=lambda: array("q"))
    """A hash of each kept row's prompt, to find those that another dataset has too."""

    def __post_init__(self) -> None:
        self._batcher = Batcher(self.encoder.tokenizer)

    def examples(self, *, stops_at_a_bad_row: bool = False) -> Iterator[Example]:
        """Yield the examples. Bad rows raise once all are counted, or at the first; none is tokenised after that."""
        statistics, batch, size, is_empty = self.statistics, [], 0, True
        is_from_arrow = not self.format_row and any(part.is_arrow for part in self.table.parts)
        for read in self._rows():
            statistics.rows += 1
            if is_from_arrow and has_null_argument(read.record.fields):
                statistics.add(_MAYBE_FILLED_IN, read.record.origin)
            if (plan := self._plan(read)) is not None:
                batch.append((read, plan))
                size += sum(map(len, plan.texts))
            elif stops_at_a_bad_row and not self.skips_bad_rows:
                break
            if len(batch) >= _BATCH_ROWS or size >= _BATCH_CHARACTERS:
                for example in self._finish(batch):
                    is_empty = False
                    yield example
                batch, size = [], 0
        last = list(self._finish(batch))
        files = self.table.data_files
        statistics.cautions = [file.caution for file in files if file.caution]
        for file in files:
            statistics.notes += [
                f"in {file.path.name}, {note}" if len(files) > 1 else note for note in sorted(file.notes)
            ]
        self._check_outcome(is_empty=is_empty and not last)
        yield from last

    def _rows(self) -> Iterator[Read]:
        statistics = self.statistics
        if self.format_row:
            statistics.formats = ["formatting_func"]
            records = (record for part in self.table.parts for record in part.records())
            yield from (self._formatted(number, record) for number, record in enumerate(records, 1))
            return
        rows = self.recogniser.rows(self.table, self._note_shape)
        yield from self.table.side.select(rows, self.table, self.recogniser) if self.table.side else rows

    def _note_shape(self, name: str, unused: list[str]) -> None:
        statistics = self.statistics
        statistics.formats = list(dict.fromkeys([*statistics.formats, name]))
        unused = [] if self.keeps_columns else [str(it) for it in unused if it != self.weight_column]
        statistics.unused = list(dict.fromkeys([*statistics.unused, *unused]))

    def _formatted(self, number: int, record: Record) -> Read:
        if record.problem or not self.format_row:
            return Read(number, record, None, record.problem)
        try:
            text = self.format_row(dict(record.fields))
        except Exception as error:
            if not self.skips_bad_rows:
                raise InputError(f"{record.origin}: formatting_func raised {error!r:.200}.") from error
            return Read(number, record, None, f"formatting_func raised {error!r:.200}")
        if not isinstance(text, str):
            raise InputError(f"{record.origin}: formatting_func must return text, not {text!r:.80}.")
        try:
            return Read(number, record, Text(as_text(text, "text")), None)
        except RowError as problem:
            return Read(number, record, None, str(problem))

    def _plan(self, read: Read) -> Plan | None:
        statistics, encoder, origin = self.statistics, self.encoder, read.record.origin
        try:
            if read.content is None:
                raise RowError(read.problem)
            if self.weight_column and (weight := number_in(read.record.fields, self.weight_column)) < 0:
                raise RowError(f"field {self.weight_column!r} is a weight, so it must be at least 0, not {weight:g}")
            plan = encoder.plan(read.content)
        except RowError as problem:
            statistics.add("bad_rows", f"{origin}: {problem}")
            self.advance(1)
            return None
        for remark in sorted(encoder.remarks):
            statistics.add(remark, origin)
        if encoder.style not in statistics.styles:
            statistics.styles.append(encoder.style)
        if _has_an_empty_answer(read.content):
            statistics.add("empty_answer_rows", origin)
        is_by_default = encoder.assistant_only is None and not encoder.trains_whole_dialogues
        if not statistics.notes and is_by_default and isinstance(read.content, Dialogue) and not plan.are_plain:
            statistics.notes.append(_ONLY_THE_ASSISTANT)
        return plan

    def _finish(self, batch: list[tuple[Read, Plan]]) -> Iterator[Example]:
        if self.skips_bad_rows or not self.statistics.count("bad_rows"):
            encoded = self._batcher.carry_out([plan for _, plan in batch])
            for (read, _), sequences in zip(batch, encoded, strict=True):
                yield from self._fitted(read, sequences)
        self.advance(len(batch))

    def _fitted(self, read: Read, whole: list[TokenSequence]) -> list[Example]:
        statistics, limit, origin = self.statistics, self.truncate.max_length, read.record.origin
        if surplus := self.truncate.surplus_of_prompt(whole):
            statistics.add(
                f"the prompt is cut to its last max_prompt_length={self.truncate.max_prompt_length} tokens", origin
            )
            whole = [sequence[surplus:] for sequence in whole]
        is_long = limit is not None and max(map(len, whole), default=0) > limit
        sequences = tuple(kept for kept in map(self.truncate, whole) if kept.trained_count)
        groups = [sequences]
        if not sequences or (self.needs_every_sequence and len(sequences) < len(whole)):
            statistics.add("dropped_rows", origin)
            return []
        if is_long and limit and self.truncate.splits_text and isinstance(read.content, Text):
            statistics.add("split_rows", origin)
            # A piece's first token is not trained, so it is the last of the piece before.
            groups = [(whole[0][start : start + limit],) for start in range(0, len(whole[0]) - 1, limit - 1)]
        elif is_long:
            statistics.add("cut_rows", origin)
        if self.needs_every_sequence and len(sequences) == 2 and np.array_equal(sequences[0].ids, sequences[1].ids):
            statistics.add("identical_rows", origin)
        if read.content is not None and not self.table.is_stream:
            self.prompt_keys.append(prompt_key(read.content))
        fields = statistics.numbers_of(read.record.fields, origin)
        source = read.record.fields if self.keeps_columns and not self.format_row else None
        return [Example(group, origin, fields, read.number, source=source) for group in groups]

    def _check_outcome(self, *, is_empty: bool) -> None:
        statistics, name = self.statistics, self.table.name
        if not statistics.rows:
            raise InputError(f"{name} is empty: it has no rows.")
        bad = statistics.count("bad_rows")
        if bad and (not self.skips_bad_rows or bad == statistics.rows):
            read_as = f" as {' or '.join(statistics.formats)}" if statistics.formats else ""
            heading = f"{row_count(bad)} cannot be read{read_as}:\n" if bad > 1 else ""
            places = statistics.places("bad_rows", "\n", shown=5)
            if bad == statistics.rows:
                raise InputError(heading + places + (f"\nThat is every row of {name}." if bad > 1 else ""))
            raise InputError(f"{heading}{places}\n--on_bad_row skip drops and counts such rows.")
        if is_empty:
            raise InputError(f"{name}: none of its {statistics.rows:,} rows has a token to train{statistics.within}.")


def _has_an_empty_answer(content: Content) -> bool:
    if isinstance(content, Dialogue):
        turns = content.messages
    elif not isinstance(content, Completions):
        return False
    elif isinstance(content.prompt, str):
        return not all(map(str.strip, content.completions))
    else:
        turns = [turn for completion in content.completions for turn in completion]
    return any(
        it["role"] == "assistant" and not it["content"].strip() and "tool_calls" not in it and it.get("weight") != 0
        for it in turns
    )
