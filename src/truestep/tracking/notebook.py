"""Bars and a table of metrics in one output of a notebook's cell, which is updated in place."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from html import escape
from importlib import import_module

from truestep.tracking.console import printable

_SECONDS_BETWEEN_UPDATES = 0.5
_MOST_ROWS = 8  # with an evaluation, and as many without
_MOST_COLUMNS = 24
_MAIN = ("reward", "loss", "accuracy", "rewards/accuracies", "rewards/margins")
_LEADING = [prefix + name for name in _MAIN for prefix in ("", "eval_")]
_CELL = 'style="text-align: right; white-space: nowrap; padding: 2px 10px"'


@dataclass(eq=False)
class _Bar:
    description: str
    total: int | None
    done: int = 0
    status: str = ""

    @property
    def count(self) -> str:
        return f"{self.done:,}/{self.total:,}" if self.total else f"{self.done:,}"

    @property
    def html(self) -> str:
        amounts = f' value="{self.done}" max="{self.total}"' if self.total else ""
        return (
            f'<div>{_html(self.description)} <progress{amounts} style="width: 16em; vertical-align: middle"></progress>'
            f' <span style="white-space: pre-wrap">{self.count}  {_html(self.status)}</span></div>'
        )


class Board:
    """The output. It is sent at most twice a second, and a timer sends what changed in between."""

    def __init__(self) -> None:
        self._bars: list[_Bar] = []
        self._rows: dict[int, dict[str, float]] = {}
        self._has_dropped_rows = False
        self._lock, self._sent_at = threading.RLock(), float("-inf")
        self._timer: threading.Timer | None = None
        self._output = import_module("IPython.display").DisplayHandle()
        self._show = self._output.display

    @contextmanager
    def bar(self, description: str, total: int | None, *, stays: bool) -> Iterator[Callable[..., None]]:
        bar = _Bar(description, total)

        def advance(amount: int, status: str = "") -> None:
            with self._changing():
                bar.done, bar.status = bar.done + amount, status

        with self._changing():
            self._bars.append(bar)
        try:
            yield advance
        finally:
            with self._changing():
                if stays:
                    bar.total = bar.total or bar.done  # or it would go on moving
                else:
                    self._bars.remove(bar)

    def add_row(self, step: int, figures: Mapping[str, float]) -> None:
        with self._changing():
            self._rows.setdefault(step, {}).update(figures)
            # Evaluations are rare, and would soon be pushed out by the loss.
            evaluated = [step for step, row in self._rows.items() if any(it.startswith("eval_") for it in row)]
            for old in (*evaluated[:-_MOST_ROWS], *[it for it in self._rows if it not in evaluated][:-_MOST_ROWS]):
                del self._rows[old]
                self._has_dropped_rows = True

    def flush(self) -> None:
        """Send what has changed."""
        with self._lock:
            if self._timer:
                self._timer.cancel()
                self._send()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            yield
            if self._timer:
                return
            if (wait := self._sent_at + _SECONDS_BETWEEN_UPDATES - time.monotonic()) <= 0:
                self._send()
            else:
                self._timer = threading.Timer(wait, self.flush)
                self._timer.start()

    def _send(self) -> None:
        names = list(dict.fromkeys(name for row in self._rows.values() for name in row))
        names.sort(key=_place)
        head = ["step", *names[:_MOST_COLUMNS]]
        body = [
            [str(step), *(f"{row[name]:.4g}" if name in row else "" for name in head[1:])]
            for step, row in self._rows.items()
        ]
        is_cut = self._has_dropped_rows or len(names) > _MOST_COLUMNS
        note = "The rest is in trainer.state.log_history." if is_cut else ""
        table = f"<thead>{_line('th', head)}</thead><tbody>{''.join(_line('td', it) for it in body)}</tbody>"
        html = (
            # The classes keep Jupyter from reading text between dollar signs as mathematics.
            f'<div class="tex2jax_ignore mathjax_ignore">{"".join(bar.html for bar in self._bars)}'
            + (f'<div style="overflow-x: auto"><table>{table}</table></div><small>{note}</small>' if body else "")
            + "</div>"
        )
        lines = [f"{bar.description} {bar.count}  {bar.status}" for bar in self._bars]
        lines += ["\t".join(cells) for cells in [head] * bool(body) + body]
        self._timer, self._sent_at = None, time.monotonic()
        self._show({"text/html": html, "text/plain": printable("\n".join(lines))}, raw=True)
        self._show = self._output.update


def _place(name: str) -> int:
    """Order the columns, so that what scrolls out of sight matters least."""
    if name in _LEADING:
        return _LEADING.index(name)
    return len(_LEADING) + (2 if "runtime" in name else 0 if name.startswith("eval_") else 1)


def _line(tag: str, cells: list[str]) -> str:
    return f"<tr>{''.join(f'<{tag} {_CELL}>{_html(it)}</{tag}>' for it in cells)}</tr>"


def _html(text: str) -> str:
    return escape(printable(text))
