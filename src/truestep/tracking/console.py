"""The terminal. Messages go to standard error, but for a notebook's routine ones, and users' text stays text."""

import logging
import re
import sys

from rich.console import Console
from rich.text import Text

from truestep.distributed.launch import current_launch
from truestep.tracking.secrets import hidden, hide_in_logs

_CONTROL_CHARACTER = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]"
)  # and half of a character, which no file can hold

console = Console(stderr=True, force_jupyter=False, highlight=False, markup=False, emoji=False)
_standard_output = Console(force_jupyter=False, highlight=False, markup=False, emoji=False)


def is_in_a_notebook() -> bool:
    """Tell whether this is a Jupyter kernel. IPython in a terminal has none."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def printable(text: str) -> str:
    """Hide secrets, and spell out control characters so that a terminal does not obey a file name or a row."""
    return _CONTROL_CHARACTER.sub(lambda found: repr(found.group())[1:-1], hidden(text))


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "is_on_show", False):  # in a notebook's table, so only `train.log` needs it
            return
        is_routine = record.levelno < logging.WARNING
        label = Text() if is_routine else Text("warning: ", style="yellow")
        screen = _standard_output if is_routine and is_in_a_notebook() else console  # Jupyter shows the other in red
        screen.print(Text.assemble(label, printable(record.getMessage())), soft_wrap=True)


def show_messages() -> None:
    """Send the `truestep` logger to the console, unless the user has given it a handler. Rank 0 speaks for all."""
    hide_in_logs()
    logger = logging.getLogger("truestep")
    if not logger.handlers:
        logger.addHandler(_ConsoleHandler())
        logger.propagate = False
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.ERROR if current_launch().rank else logging.INFO)
