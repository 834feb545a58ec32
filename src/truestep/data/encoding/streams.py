"""A stream of rows, tokenised as the steps reach them."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

from truestep.data.encoding.statistics import DataStatistics
from truestep.data.examples import Example
from truestep.data.sets import Streamed

log = logging.getLogger(__name__)

Pass = Callable[[], tuple[Iterator[Example], DataStatistics]]


class StreamedExamples(Streamed):
    """A stream of tokenised examples. `begin` starts a pass over `source`."""

    def __init__(self, source: object, begin: Pass, name: str, seed: int) -> None:
        def begin_counting() -> tuple[Iterator[Example], DataStatistics]:
            examples, self.statistics = begin()
            return examples, self.statistics

        super().__init__(_Examples(source, begin_counting, name), name, seed)

    def fetch(self, selection: list[Any]) -> list[Example]:
        return [row.fields for row in selection]

    def sample(self, size: int) -> list[Example]:
        return self.fetch(super().sample(size))


class _Examples:
    """Tells of each kind of finding when it first occurs, and gives the totals at the end of the first pass."""

    def __init__(self, source: object, begin: Pass, name: str) -> None:
        self._source, self._begin, self._name = source, begin, name
        self._told: set[str] = set()
        self._has_begun = self._has_ended = False

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._source, "set_epoch"):
            self._source.set_epoch(epoch)

    def __iter__(self) -> Iterator[Example]:
        examples, statistics = self._begin()
        for example in examples:
            if not self._has_begun:
                log.info(f"{self._name}: a stream of {statistics.description}. Counts are of the rows read so far.")
                statistics.tell_findings(self._name)
                self._has_begun, self._told = True, set(statistics.events)
            elif not statistics.events.keys() <= self._told:
                for event, sentence in statistics.warnings():
                    if event not in self._told:
                        log.warning(sentence)
                self._told |= statistics.events.keys()
            yield example
        if not self._has_ended:
            self._has_ended = True
            log.info(f"{self._name}: the stream has ended, after {statistics.rows:,} rows.")
            for _, sentence in statistics.warnings():
                log.warning(sentence)
