"""A stream of rows, tokenised as the steps reach them. Every rank reads each row, and one tokenises it."""

import logging
import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import islice
from typing import NamedTuple

from truestep.data.cursor import Cursor, Mark
from truestep.data.encoding.answers import NO_ANSWER
from truestep.data.encoding.packing import pack
from truestep.data.encoding.preparation import Preparation
from truestep.data.encoding.recipe import TokenRecipe
from truestep.data.encoding.shared_encoder import SharedEncoder
from truestep.data.encoding.stream_findings import StreamFindings
from truestep.data.examples import Example
from truestep.data.formats.columns import ROWS_EXAMINED, Read
from truestep.data.reading.tables import Part, Record, Table
from truestep.data.rows import MAX_BYTES_HELD, bytes_held, place_in_list
from truestep.data.streams import Bookmark, Pass, Streamed
from truestep.distributed.agreement import digest, require_same
from truestep.distributed.base import Processes
from truestep.randomness import seeded

log = logging.getLogger(__name__)

_BATCH_ROWS, _BATCH_CHARACTERS = 128, 1_000_000
_RANKS_A_BATCH = 4  # more of them tokenise several batches at once, so as to exchange less often


class StreamedExamples(Streamed):
    """A stream of tokenised examples. All ranks must read it together. `check` is called with each example."""

    def __init__(
        self, table: Table, recipe: TokenRecipe, seed: int, processes: Processes, check: Callable[[Example], None]
    ) -> None:
        super().__init__(table.parts[0].as_read if recipe.images else table.parts[0].source, table.name, seed)
        self.table, self.recipe = table, recipe
        self.count = None  # rows may be dropped, split or packed
        # Any other table has no one place, and is resumed by passing over its rows.
        if len(table.parts) == 1 and not table.data_files and table.parts[0].span is None:
            described = {it.name: getattr(table.parts[0], it.name) for it in fields(Part)}
            table = replace(table, parts=[_PartAtCursor(**described, cursor=self._cursor)])
        self._table, self._processes, self._check = table, processes, check
        self._findings = StreamFindings(table.name)
        self.as_seen: object = None

    def _begin(self, epoch: int) -> Pass:
        for part in self._table.parts[1:]:  # the cursor tells the first
            if hasattr(part.source, "set_epoch"):
                part.source.set_epoch(epoch)
        preparation = _BatchPreparation(self.recipe, self._table, self._processes)
        self.statistics = statistics = preparation.statistics

        def watching(examples: Iterator[Example]) -> Iterator[Example]:
            for example in examples:
                self._check(example)
                self._findings.tell_new(statistics)
                yield example
            self._findings.tell_totals(statistics)

        return _TokenisedPass(self._cursor, preparation, watching, self._seed, epoch)


@dataclass(frozen=True)
class _PartAtCursor(Part):
    """A stream whose rows keep their numbers when its cursor jumps."""

    cursor: Cursor = field(kw_only=True)

    def records(self) -> Iterator[Record]:
        for record in Part(self.name, self.cursor, columns=self.columns).records():
            yield record._replace(origin=f"{self.name}, {place_in_list(self.cursor.count - 1)}")


class _BatchPreparation(Preparation):
    """A preparation that is handed its rows a batch at a time, so that a pass can be taken up between two."""

    def __init__(self, recipe: TokenRecipe, table: Table, processes: Processes) -> None:
        super().__init__(recipe, table)
        self.encoder: SharedEncoder = SharedEncoder(self.encoder, self._batcher, processes)
        self.processes, self.all_rows = processes, super()._rows()
        self._batch: list[Read] = []

    def examples_of(self, batch: list[Read]) -> list[Example]:
        self._batch = batch
        examples = list(self._tokenised())
        self.statistics.notes = list(dict.fromkeys(self.statistics.notes))  # a file's are added after each batch
        return examples

    def finish(self, *, is_empty: bool) -> None:
        super()._check_outcome(is_empty=is_empty)

    def _rows(self) -> Iterator[Read]:
        return iter(self._batch)

    def _check_outcome(self, *, is_empty: bool) -> None:
        statistics = self.statistics
        if statistics.count("bad_rows") and not self.recipe.skips_bad_rows:
            super()._check_outcome(is_empty=False)
        if statistics.drops.get(NO_ANSWER) == statistics.rows >= ROWS_EXAMINED:  # prompts alone, and maybe endless
            super()._check_outcome(is_empty=True)


class _Batch(NamedTuple):
    rows_before: int
    mark: Mark | None
    rows: list[Read]
    digest: str


class _TokenisedPass(Pass):
    def __init__(
        self,
        cursor: Cursor,
        preparation: _BatchPreparation,
        watching: Callable[[Iterator[Example]], Iterator[Example]],
        seed: int,
        epoch: int,
    ) -> None:
        super().__init__(cursor, preparation.table.name, seed, epoch)
        self._preparation, self._watching, self._seed = preparation, watching, seed
        self._taken = self._jumped = 0
        self._is_one_for_one = True
        self._bookmark: Bookmark | None = None
        self._examples = watching(self._packed(given=0, dropped=0))

    @property
    def rows(self) -> int:
        return self._taken

    @property
    def bookmark(self) -> Bookmark | None:
        return self._bookmark

    def _pass_over(self, bookmark: Bookmark) -> bool:
        if mark := bookmark["mark"]:
            while not self._is_level and self._taken < mark["row"] and self._next_row():
                pass  # the first rows, which decide the format
            if self._is_level and self._taken < mark["row"]:
                if not self._cursor.jump(mark):
                    return False
                self._jumped, self._taken = mark["row"] - self._taken, mark["row"]
        if not self._jumped:
            log.info(f"{self._name}: passing over {bookmark['rows']:,} rows, without tokenising them.")
        while self._taken < bookmark["rows"] and self._next_row():
            pass
        vars(self._preparation.statistics).update(deepcopy(bookmark["statistics"]))
        self._examples = self._watching(self._packed(bookmark["examples"], bookmark["dropped"]))
        return True

    def _packed(self, given: int, dropped: int) -> Iterator[Example]:
        """Yield the examples, and move the bookmark whenever packing holds no row."""
        holds_rows, packing = False, self._preparation.recipe.packing

        def unpacked() -> Iterator[Example]:
            nonlocal holds_rows
            for start, example in islice(self._unpacked(), dropped, None):
                if not holds_rows:
                    self._bookmark, holds_rows = start | {"examples": given}, True
                yield example
            self._preparation.finish(is_empty=not (given or holds_rows))

        for example in pack(unpacked(), *packing) if packing else unpacked():
            given, holds_rows = given + 1, False
            yield example

    def _unpacked(self) -> Iterator[tuple[Bookmark, Example]]:
        for batch in self._tokenised_batches():
            start = Bookmark(epoch=self._epoch, examples=0, rows=batch.rows_before, mark=batch.mark)
            start["statistics"] = asdict(self._preparation.statistics)
            for place, example in enumerate(self._preparation.examples_of(batch.rows)):
                yield start | {"dropped": place}, example

    def _tokenised_batches(self) -> Iterator[_Batch]:
        """Yield batches whose rows the encoder has ready. They are the same on any number of ranks."""
        processes = self._preparation.processes
        while True:
            batches = [self._next_batch() for _ in range(math.ceil(processes.size / _RANKS_A_BATCH))]
            subject = f"the digest of {self._name} from row {batches[0].rows_before + 1:,}"
            require_same(processes, "data", {subject: digest([it.digest for it in batches])})
            if not (batches := [it for it in batches if it.rows]):
                return
            contents = [row.content for it in batches for row in it.rows if row.content is not None]
            with seeded(self._seed, self._epoch, self._taken, processes.rank):  # or the stream's draws would differ
                self._preparation.encoder.encode(contents)
            yield from batches

    def _next_batch(self) -> _Batch:
        rows_before, mark = self._taken, self._cursor.mark if self._is_level else None
        rows, texts, size, held = list[Read](), [], 0, 0
        while len(rows) < _BATCH_ROWS and size < _BATCH_CHARACTERS and held < MAX_BYTES_HELD:
            if (row := self._next_row()) is None:
                break
            rows.append(row)
            texts.append(repr((row.content, row.weight)))
            size, held = size + len(texts[-1]), held + bytes_held(row.record.fields)
        return _Batch(rows_before, mark, rows, digest(texts))

    def _next_row(self) -> Read | None:
        if (row := next(self._preparation.all_rows, None)) is None:
            return None
        self._taken += 1
        self._is_one_for_one &= row.number + self._jumped == self._taken
        return row._replace(number=row.number + self._jumped)

    @property
    def _is_level(self) -> bool:
        """Whether each of the stream's rows has given one row here, and none has been read ahead."""
        return self._is_one_for_one and 0 < self._taken == self._cursor.count
