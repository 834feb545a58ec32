"""Holds a logger's messages back for a while."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def quiet(*names: str, below: int = logging.ERROR) -> Iterator[None]:
    """Drop what the loggers of these names, and those under them, say below a level."""
    with ExitStack() as restore:
        for logger in map(logging.getLogger, names):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(max(below, logger.getEffectiveLevel()))
        yield
