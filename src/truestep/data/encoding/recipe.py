"""How settings turn one table into examples: the same for training, evaluation and `inspect`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, fields
from datetime import date
from typing import Any

import numpy as np

from truestep.data.encoding import packing, store
from truestep.data.encoding.cache_key import key_of, tokenizer_facts
from truestep.data.encoding.encoder import Encoder
from truestep.data.encoding.preparation import Preparation, Truncation
from truestep.data.encoding.summary import Summariser
from truestep.data.examples import Example
from truestep.data.formats.catalog import pair_formats, sft_formats
from truestep.data.formats.columns import Recogniser
from truestep.data.reading.tables import Table
from truestep.data.sampling import permutation


@dataclass(frozen=True)
class TokenRecipe:
    """Every field but the tokenizer is part of the cache's key."""

    tokenizer: Any
    truncation: Truncation
    pairs: bool = False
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
        """None where something that decides the tokens cannot be seen into."""
        contents, tokenizer = table.contents(), tokenizer_facts(self.tokenizer)
        if self.format_row or tokenizer is None or not contents.is_complete:
            return None
        settings = {it.name: getattr(self, it.name) for it in fields(self) if it.name != "tokenizer"}
        return key_of(contents.digest, table.side, tokenizer, settings)

    def preparation(self, table: Table, advance: Callable[[int], None] = lambda _: None) -> Preparation:
        formats = pair_formats(self.as_chat) if self.pairs else sft_formats(self.text_field, self.as_chat)
        return Preparation(
            table,
            Recogniser(formats, self.columns),
            Encoder(self.tokenizer, self.completion_only, self.assistant_only, self.as_chat, self.day),
            self.truncation,
            self.pairs,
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
        """The examples, and what to ask for once they have all been taken."""
        preparation, summariser = self.preparation(table, advance), Summariser()

        def manifest() -> store.Manifest:
            facts = {"summary": summariser.summary, "extremes": summariser.extremes}
            return facts | {"account": asdict(preparation.statistics)}, np.array(
                preparation.prompt_keys, dtype=np.int64
            )

        examples = preparation.examples()
        if self.shuffle_seed is not None:
            examples = self._shuffled(examples, self.shuffle_seed, table)
        return summariser.watching(self.packed(examples)), manifest

    def _shuffled(self, examples: Iterator[Example], seed: int, table: Table) -> Iterator[Example]:
        held = list(examples) if self.keeps_columns else store.scratch(table.part_names, examples)
        yield from (held[index] for index in permutation(len(held), seed))
