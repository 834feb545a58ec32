"""A table of rows to examples, with an account of what was cut or dropped."""

import logging
from collections.abc import Sequence, Sized
from dataclasses import dataclass

import numpy as np

from truestep.data.encoding import Encoder
from truestep.data.examples import Example, TokenSequence, sequences_of
from truestep.data.formats import Dialogue, Format, recognise
from truestep.data.rows import RowError, Table
from truestep.errors import InputError, first_few

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Truncation:
    max_length: int | None
    keep_end: bool = False

    def __call__(self, sequence: TokenSequence) -> TokenSequence:
        if self.max_length is None or len(sequence) <= self.max_length:
            return sequence
        return sequence[-self.max_length :] if self.keep_end else sequence[: self.max_length]


def prepare(
    table: Table,
    formats: Sequence[Format],
    encoder: Encoder,
    truncate: Truncation,
    *,
    pairs: bool = False,
    keep_columns: bool = False,
) -> tuple[list[Example], dict[str, int]]:
    """The examples, and counts of rows. A row is dropped when nothing in it, or in a side of a pair, is trained."""
    row_format = recognise(table, formats)
    examples, cut, dropped, tied = [], [], [], []
    for whole in _encode(table, row_format, encoder):
        sequences = tuple(kept for kept in map(truncate, whole.sequences) if kept.trained_count)
        if not sequences or (pairs and len(sequences) < 2):
            dropped.append(whole.origin)
            continue
        examples.append(Example(sequences, whole.origin, whole.columns if keep_columns else None))
        if any(len(sequence) > (truncate.max_length or len(sequence)) for sequence in whole.sequences):
            cut.append(whole.origin)
        if pairs and np.array_equal(sequences[0].ids, sequences[1].ids):
            tied.append(whole.origin)

    within = f" within max_length={truncate.max_length}" if truncate.max_length else ""
    if not examples:
        raise InputError(f"{table.name}: none of its {len(table.rows):,} rows has a token to train{within}.")
    kept = sequences_of(examples)
    log.info(
        f"{table.name}: {_rows(examples)} of {row_format.name}; {sum(map(len, kept)):,} tokens, "
        f"{sum(sequence.trained_count for sequence in kept):,} trained."
    )
    if not keep_columns and (
        unused := [c for c in table.columns if c not in (*row_format.fields, *row_format.optional)]
    ):
        log.info(f"{table.name}: these fields are not used: {first_few(list(map(repr, unused)), ', ', shown=10)}.")
    if tied:
        log.warning(f"In {_rows(tied)}, chosen and rejected are the same{within}: {first_few(tied, shown=3)}.")
    if cut:
        log.warning(f"Cut {_rows(cut)} to max_length={truncate.max_length}: {first_few(cut, shown=3)}.")
    if dropped:
        log.warning(f"Dropped {_rows(dropped)} with no token to train{within}: {first_few(dropped, shown=3)}.")
    return examples, {"rows": len(table.rows), "cut_rows": len(cut), "dropped_rows": len(dropped)}


def _encode(table: Table, row_format: Format, encoder: Encoder) -> list[Example]:
    examples, problems, has_dialogues = [], [], False
    remarks: dict[str, list[str]] = {}
    for row in table.rows:
        try:
            content = row_format.read(row.fields)
            examples.append(Example(tuple(encoder.encode(content)), row.origin, row.fields))
            has_dialogues |= isinstance(content, Dialogue)
            for remark in encoder.remarks:
                remarks.setdefault(remark, []).append(row.origin)
        except RowError as problem:
            problems.append(f"{row.origin}: {problem}")
    if problems:
        heading = f"{_rows(problems)} cannot be read as {row_format.name}:\n" if len(problems) > 1 else ""
        raise InputError(heading + first_few(problems, separator="\n"))
    for remark, origins in remarks.items():
        log.warning(f"In {_rows(origins)}, {remark}: {first_few(origins, shown=3)}.")
    if has_dialogues and encoder.assistant_only is None and not encoder.trains_whole_dialogues:
        log.info(
            f"{table.name}: only the assistant's turns are trained, unlike in TRL. "
            "assistant_only_loss=False trains every token."
        )
    return examples


def _rows(places: Sized) -> str:
    return "1 row" if len(places) == 1 else f"{len(places):,} rows"
