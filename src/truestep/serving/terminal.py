"""Holds a conversation over standard input and output: with a person at a terminal, or with a pipe."""

import logging
import os
import sys
from contextlib import suppress
from importlib import import_module

from truestep.errors import InputError
from truestep.serving.conversation import Conversation
from truestep.tracking.console import printable

log = logging.getLogger(__name__)

_PROMPT, _CLEAR = ">>> ", "/clear"


def converse(conversation: Conversation) -> None:
    for stream, errors in ((sys.stdin, "surrogateescape"), (sys.stdout, "backslashreplace")):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors=errors)
    try:
        (_with_a_person if sys.stdin.isatty() else _with_a_pipe)(conversation)
    except BrokenPipeError:  # the reader has enough, and Python would fail again in flushing at its exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _with_a_pipe(conversation: Conversation) -> None:
    for number, line in enumerate(sys.stdin, 1):
        try:
            _take_turn(conversation, line.rstrip("\r\n").removeprefix("\ufeff"))
        except InputError as error:
            raise InputError(f"Line {number:,} of the input: {error}") from None


def _with_a_person(conversation: Conversation) -> None:
    with suppress(ImportError):
        import_module("readline")  # which gives `input` its editing keys and history
    log.info(f"Ctrl-C stops an answer, {_CLEAR} starts a new conversation, and Ctrl-D ends.")
    while True:
        try:
            if not sys.stdout.isatty():
                print(_PROMPT, end="", file=sys.stderr, flush=True)
            _take_turn(conversation, input(_PROMPT * sys.stdout.isatty()))
        except InputError as error:
            log.warning(str(error))
        except KeyboardInterrupt:
            print(file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return


def _take_turn(conversation: Conversation, line: str) -> None:
    if any("\udc80" <= it <= "\udcff" for it in line):
        raise InputError(f"It is not text in {sys.stdin.encoding}.")
    if line.strip() == _CLEAR:
        conversation.turns.clear()
    elif line.strip():
        conversation.answer(line, lambda piece: print(printable(piece), end="", flush=True))
