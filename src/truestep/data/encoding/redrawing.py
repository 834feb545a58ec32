"""Notices data that is meant to be drawn anew each epoch, since a dataset with an index is tokenised only once."""

from contextlib import suppress
from itertools import islice

from truestep.data.encoding.recipe import TokenRecipe
from truestep.data.reading.tables import Part, Table
from truestep.distributed.agreement import digest
from truestep.randomness import random_state, seeded

_ROWS_READ = 64


def source_of_randomness(table: Table, recipe: TokenRecipe) -> str | None:
    """Name what gives other rows or tokens at each reading, if anything does on the first rows."""
    if getattr(getattr(getattr(recipe.tokenizer, "backend_tokenizer", None), "model", None), "dropout", None):
        return "the tokenizer's dropout"
    part = table.parts[0]
    if _is_plain(part) and not recipe.format_row:
        return None
    rows, texts = set(), set()
    for seed in range(max(2, min(8, _ROWS_READ // (table.count or _ROWS_READ)))):
        with seeded(seed), suppress(Exception):  # a bad row has been reported already
            first = [dict(record.fields) for record in islice(part.records(), _ROWS_READ)]
            rows.add(digest(first))
            texts.add(digest(list(map(recipe.format_row, first)) if recipe.format_row else []))
    return "its transform" if len(rows) > 1 else "formatting_func" if len(texts) > 1 else None


def is_augmented(table: Table) -> bool:
    """Tell whether a dataset's first rows differ between two readings, or draw random numbers, and so might."""
    if table.is_stream or _is_plain(part := table.parts[0]):
        return False
    readings = []
    for seed in range(2):
        with seeded(seed), suppress(Exception):  # a bad row is reported when the rows are tokenised
            before = digest(random_state())
            readings.append([digest(record.fields) for record in islice(part.records(), _ROWS_READ)])
            if digest(random_state()) != before:
                return True
    return readings[:1] != readings[-1:]


def _is_plain(part: Part) -> bool:
    is_a_list = isinstance(part.source, list | tuple)
    return bool(part.files) or is_a_list or getattr(part.source, "_format_type", "") is None
