"""Progress: a bar on a terminal, a bar and a table in a notebook, plain lines anywhere else."""

import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from transformers import logging as transformers_logging

from truestep.tracking.console import console, is_in_a_notebook
from truestep.tracking.notebook import Board
from truestep.tracking.results import named_apart

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30
_LEFT_TO_THE_FILE = re.compile(
    r"step$|epoch$|per_second|num_tokens|entropy|(logits|logps|rewards)/(chosen|rejected)(?!.*/mean$)"
    r"|clip_ratio/|completions/(min_|max_|mean_terminated)|rewards/.*/std$|sampling/"
)


class Display:
    """Draws progress bars in one live area, in which an evaluation's bar appears under that of training."""

    def __init__(self, is_plain: Callable[[], bool] = bool, is_silent: Callable[[], bool] = bool) -> None:
        self._is_plain, self.is_silent = is_plain, is_silent
        self._board: Board | None = None
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            console=console,
            transient=True,
            redirect_stdout=False,
        )

    @property
    def has_bars(self) -> bool:
        # CI services set FORCE_COLOR, but would keep every frame of a bar.
        is_a_terminal = console.is_terminal and console.file.isatty() and not console.is_dumb_terminal
        return (is_a_terminal or is_in_a_notebook()) and not (self._is_plain() or self.is_silent())

    @contextmanager
    def as_one_output(self) -> Iterator[None]:
        """In a notebook, give the bars and the rows of a block one output, unless an outer block has."""
        if self._board or not (is_in_a_notebook() and self.has_bars):
            yield
            return
        self._board = board = Board()
        try:
            yield
        finally:
            self._board = None
            board.flush()

    @contextmanager
    def bar(self, description: str, total: int | None) -> Iterator[Callable[..., None]]:
        """Show a bar, and yield its `advance(amount, status="")`."""
        is_outermost = self._board is None
        with self.as_one_output():
            board = self._board
            with board.bar(description, total, stays=is_outermost) if board else self._rich(description, total) as it:
                yield it

    @contextmanager
    def _rich(self, description: str, total: int | None) -> Iterator[Callable[..., None]]:
        task = self._bars.add_task(description, total=total, status="")
        if self.has_bars:
            self._bars.start()
        try:
            yield lambda amount, status="": self._bars.update(task, advance=amount, status=status)
        finally:
            self._bars.remove_task(task)
            if self._bars.live.is_started and not self._bars.tasks:
                self._bars.stop()

    @contextmanager
    def counter(self, description: str, total: int | None) -> Iterator[Callable[[int], None]]:
        """Show a bar, or without a terminal log a line now and then."""
        done, last_line = 0, time.perf_counter()

        def advance(amount: int) -> None:
            nonlocal done, last_line
            advance_bar(amount)
            done += amount
            if not self.has_bars and time.perf_counter() - last_line >= _SECONDS_BETWEEN_LINES:
                log.info(f"{description} {done}/{total or '?'}")
                last_line = time.perf_counter()

        with self.bar(description, total) as advance_bar:
            yield advance

    def show_row(self, row: Mapping[str, Any]) -> None:
        """Show the figures that people watch; `metrics.jsonl` has them all."""
        watched = {name: it for name, it in row.items() if name == "step" or not _LEFT_TO_THE_FILE.search(name)}
        shown = {name: it for name, it in named_apart(watched).items() if isinstance(it, int | float)}
        step = row["step"]
        del shown["step"]
        if self._board:
            self._board.add_row(step, shown)
        names = sorted(shown, key=lambda it: not (it.endswith("reward") and f"{it}_std" in row))  # a policy's first
        line = "  ".join([f"step {step}", *(f"{name} {shown[name]:.4g}" for name in names)])
        log.info(line, extra={"is_on_show": self._board is not None})

    @contextmanager
    def tidy(self) -> Iterator[None]:
        """Hide transformers' own bars where they would garble a log file or our bar."""
        is_in_the_way = not self.has_bars or self._bars.tasks or is_in_a_notebook()
        with ExitStack() as restore:
            if transformers_logging.is_progress_bar_enabled() and is_in_the_way:
                transformers_logging.disable_progress_bar()
                restore.callback(transformers_logging.enable_progress_bar)
            yield


class TrainingProgress:
    def __init__(self, display: Display, stack: ExitStack, total_steps: int, done: int) -> None:
        """Report the loss, the speed and the time left. `done` steps were taken before the run was resumed."""
        self._advance_bar = stack.enter_context(display.bar("training", total_steps))
        self._total_steps, self._done, self._in_lines = total_steps, done, not (display.has_bars or display.is_silent())
        self._steps = self._tokens = self._examples = 0
        self._started = self._last_line = time.perf_counter()
        self._at_last_speed = self._started, 0
        self._reward = ""
        self._advance_bar(done)

    def step(self, loss: float | None, tokens: int, examples: int, reward: float | None = None) -> None:
        """Report a step. The latest `reward` comes first, since the loss of a method that has one says little."""
        self._reward = self._reward if reward is None else f"reward {reward:.4g}  "
        self._steps += 1
        self._tokens += tokens
        self._examples += examples
        now, step = time.perf_counter(), self._done + self._steps
        elapsed = now - self._started
        left = timedelta(seconds=round(elapsed / self._steps * (self._total_steps - step)))
        speed = (self._tokens or self._examples) / elapsed
        rate = f"{speed:,.0f} tokens/s" if self._tokens else f"{speed:,.1f} examples/s"
        status = f"{self._reward}{'no loss' if loss is None else f'loss {loss:.4f}'}  {rate}  {left} left"
        self._advance_bar(1, status)
        if self._in_lines and (self._steps == 1 or now - self._last_line >= _SECONDS_BETWEEN_LINES):
            log.info(f"training {step}/{self._total_steps}  {status}")
            self._last_line = now

    def speed(self) -> dict[str, float]:
        """Return the speed since the last call, counting any evaluation and saving in that time."""
        (then, before), now, amount = self._at_last_speed, time.perf_counter(), self._tokens or self._examples
        self._at_last_speed = now, amount
        return {f"{'tokens' if self._tokens else 'examples'}_per_second": (amount - before) / (now - then)}
