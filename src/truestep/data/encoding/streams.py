"""A stream of rows, tokenised as the steps reach them."""

import logging
from collections.abc import Callable, Iterable, Iterator

from truestep.data.encoding.statistics import DataStatistics
from truestep.data.examples import Example
from truestep.data.sets import Streamed

log = logging.getLogger(__name__)

Pass = Callable[[], tuple[Iterator[Example], DataStatistics]]


class StreamedExamples(Streamed):
    """A stream of tokenised examples. `begin` starts a pass over `source`."""

    def __init__(self, source: Iterable[object], begin: Pass, name: str, seed: int) -> None:
        super().__init__(source, name, seed)
        self._begin, self.count = begin, None  # rows may be dropped, split or packed
        self._told: set[str] | None = None
        self._has_ended = False

    def _items(self) -> Iterator[Example]:
        """Make one pass. Each kind of finding is told when it first occurs, and the totals when the first pass ends."""
        examples, statistics = self._begin()
        self.statistics = statistics
        for example in examples:
            if self._told is None:
                log.info(f"{self._name}: a stream of {statistics.description}. Counts are of the rows read so far.")
                statistics.tell_findings(self._name)
                self._told = set(statistics.events)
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
