"""The totals as tables of text, for the terminal and the page alike."""

from collections.abc import Sequence
from typing import NamedTuple

from truestep.comparing.figures import Result, Total, totals_of
from truestep.data.encoding.statistics import DataStatistics
from truestep.data.rows import row_count

_SHARES = ("token_accuracy", "preference_accuracy", "reward_accuracy", "exact_match")
_COUNTS = {"dropped_rows": "dropped", "bad_rows": "unreadable", "cut_rows": "cut", "split_rows": "split"}


class Section(NamedTuple):
    title: str
    totals: list[Total]

    @property
    def cells(self) -> list[list[str]]:
        """The heads, and a line for each figure."""
        if not self.totals:
            return []
        if not any(it.estimate for it in self.totals):
            return [
                ["", "rows", "model"],
                *([it.name, f"{it.rows:,}", shown(it.name, it.means[0])] for it in self.totals),
            ]
        return [["", "rows", "model", "baseline", "difference", "95% interval", ""], *map(_line, self.totals)]


def sections_of(results: Sequence[Result], statistics: DataStatistics) -> list[Section]:
    """Total all rows, and if only some were trained on, the others apart."""
    unseen = [it for it in results if not any(it.trained_on)]
    counts = {"trained on": len(results) - len(unseen)} | {it: statistics.count(key) for key, it in _COUNTS.items()}
    remarks = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    sections = [Section(row_count(len(results)) + f" ({remarks})" * bool(remarks), list(totals_of(results)))]
    if 0 < len(unseen) < len(results):
        sections.append(Section(f"The {row_count(len(unseen))} not marked as trained on", list(totals_of(unseen))))
    return sections


def shown(name: str, value: float, sign: str = "") -> str:
    return f"{value:{sign}.1%}" if name in _SHARES else f"{value:{sign}.4f}"


def _line(total: Total) -> list[str]:
    name, estimate, sign = total.name, total.estimate, "+" * (bool(total.means) or total.name not in _SHARES)
    means = [*(shown(name, it) for it in total.means), "", ""][:2]
    gap = shown(name, estimate.value, sign) if estimate else ""
    interval = " to ".join(shown(name, it, sign) for it in (estimate and estimate.interval) or ())
    return [name, f"{total.rows:,}", *means, gap, interval, total.verdict]
