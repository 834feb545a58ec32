"""Telling what becomes of a stream's rows: each kind of finding when it first occurs, and the totals at the end."""

import logging

from truestep.data.encoding.statistics import DataStatistics

log = logging.getLogger(__name__)


class StreamFindings:
    def __init__(self, name: str) -> None:
        self._name = name
        self._has_begun = self._has_ended = False
        self._events: set[str] = set()
        self._columns: set[str] = set()
        self._cautions: set[str] = set()

    def tell_new(self, statistics: DataStatistics) -> None:
        columns = {*statistics.unused, *statistics.doubts} - self._columns  # a later part of a mixture has its own
        if not self._has_begun:
            self._has_begun = True
            log.info(f"{self._name}: a stream of {statistics.description}. Counts are of the rows read so far.")
            statistics.tell_findings(self._name)
        elif columns or statistics.events.keys() - self._events or set(statistics.cautions) - self._cautions:
            unread = columns - statistics.numbers.keys() if statistics.defers_numbers else columns
            statistics.tell_unused(self._name, unread.__contains__)
            sentences = [it for it in statistics.cautions if it not in self._cautions]
            for sentence in sentences + [it for event, it in statistics.warnings() if event not in self._events]:
                log.warning(sentence)
        self._events.update(statistics.events)
        self._columns.update(columns)
        self._cautions.update(statistics.cautions)

    def tell_totals(self, statistics: DataStatistics) -> None:
        """Tell the totals, unless an earlier pass has."""
        if not self._has_ended:
            self._has_ended = True
            log.info(f"{self._name}: the stream has ended, after {statistics.rows:,} rows.")
            for _, sentence in statistics.warnings():
                log.warning(sentence)
