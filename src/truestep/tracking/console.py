"""The terminal. Everything goes to standard error, and users' text stays text."""

import logging
import re

from rich.console import Console
from rich.text import Text

from truestep.distributed.launch import current_launch
from truestep.tracking.secrets import hidden, hide_in_logs

_CONTROL_CHARACTER = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]"
)  # and half of a character, which no file can hold

console = Console(stderr=True, force_jupyter=False, highlight=False, markup=False, emoji=False)


def printable(text: str) -> str:
    """Hide secrets, and spell out control characters so that a terminal does not obey a file name or a row."""
    return _CONTROL_CHARACTER.sub(lambda found: repr(found.group())[1:-1], hidden(text))


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "is_on_show", False):  # in a notebook's table, so only `train.log` needs it
            return
        label = Text("warning: ", style="yellow") if record.levelno >= logging.WARNING else Text()
        console.print(Text.assemble(label, printable(record.getMessage())), soft_wrap=True)


def show_messages() -> None:
    """Send the `truestep` logger to the console, unless the user has given it a handler. Rank 0 speaks for all."""
    hide_in_logs()
    logger = logging.getLogger("truestep")
    if not logger.handlers:
        logger.addHandler(_ConsoleHandler())
        logger.propagate = False
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.ERROR if current_launch().rank else logging.INFO)
