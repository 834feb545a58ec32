"""How settings turn one table into examples: the same for training, evaluation and `inspect`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields
from datetime import date
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from truestep.data.encoding import packing, store
from truestep.data.encoding.cache_key import key_of, tokenizer_facts
from truestep.data.encoding.encoder import Encoder
from truestep.data.encoding.preparation import Preparation, Truncation
from truestep.data.encoding.statistics import DataStatistics
from truestep.data.encoding.summary import Summariser
from truestep.data.examples import Example
from truestep.data.formats.catalog import Format
from truestep.data.formats.columns import Recogniser
from truestep.data.reading.tables import Table
from truestep.data.sampling import permutation


@dataclass(frozen=True)
class TokenRecipe:
    """All that decides a table's examples, and so the key under which they are cached."""

    tokenizer: PreTrainedTokenizerBase | None
    formats: Sequence[Format]
    truncation: Truncation
    needs_every_sequence: bool = False
    weight_column: str | None = None
    is_for_own_loss: bool = False
    encoding: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    as_chat: bool | None = None
    skips_bad_rows: bool = False
    day: date | None = None
    text_field: str = "text"
    completion_only: bool | None = None
    assistant_only: bool | None = None
    keeps_columns: bool = False
    format_row: Callable[[dict[str, Any]], str] | None = None
    shuffle_seed: int | None = None
    packing: tuple[int, str] | None = None
    """The length of a block, and the strategy."""

    def key(self, table: Table) -> str | None:
        """Compute the cache's key, or None where the tokens depend on code that a key cannot describe."""
        contents, tokenizer = table.contents(), tokenizer_facts(self.tokenizer)
        readers = [getattr(it.read, "func", it.read) for it in self.formats]
        is_ours = not self.format_row and all(it.__module__.startswith("truestep.data.") for it in readers)
        if not is_ours or tokenizer is None or not contents.is_complete:
            return None
        formats = [(it.name, it.optional, read.__name__) for it, read in zip(self.formats, readers, strict=True)]
        settings = {it.name: getattr(self, it.name) for it in fields(self)}
        return key_of(contents.digest, table.side, settings | {"tokenizer": tokenizer, "formats": formats})

    def preparation(self, table: Table, advance: Callable[[int], None] = lambda _: None) -> Preparation:
        return Preparation(
            table,
            Recogniser(self.formats, self.columns),
            Encoder(self.tokenizer, self.completion_only, self.assistant_only, self.as_chat, self.day),
            self.truncation,
            DataStatistics(self.truncation.max_length, self.is_for_own_loss),
            self.needs_every_sequence,
            self.weight_column,
            self.skips_bad_rows,
            self.keeps_columns,
            self.format_row,
            advance,
        )

    def packed(self, examples: Iterable[Example]) -> Iterator[Example]:
        return packing.pack(examples, *self.packing) if self.packing else iter(examples)

    def make(
        self, table: Table, advance: Callable[[int], None]
    ) -> tuple[Iterator[Example], Callable[[], store.Manifest]]:
        """Return the examples, and a function that describes them once they have all been taken."""
        preparation, summariser = self.preparation(table, advance), Summariser()

        def manifest() -> store.Manifest:
            facts = {
                "summary": summariser.summary,
                "extremes": summariser.extremes,
                "statistics": asdict(preparation.statistics),
            }
            return facts, np.array(preparation.prompt_keys, dtype=np.int64)

        examples = preparation.examples()
        if self.shuffle_seed is not None:
            examples = self._shuffled(examples, self.shuffle_seed, table)
        return summariser.watching(self.packed(examples)), manifest

    def _shuffled(self, examples: Iterator[Example], seed: int, table: Table) -> Iterator[Example]:
        held = list(examples) if self.keeps_columns else store.scratch(table.part_names, examples)
        yield from (held[index] for index in permutation(len(held), seed))
