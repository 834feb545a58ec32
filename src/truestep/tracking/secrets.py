"""Keeping tokens and keys out of everything that is printed, written or sent."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

HIDDEN = "<hidden>"
# Not `eos_token` and its like, which are the tokenizer's.
_NAME = re.compile(r"(^|_)((hub|hf|auth|access|api|tracking)_token|api_?key|secret(_key)?|password)$|^token$", re.I)
_IN_A_MAPPING = re.compile(r"""["']([\w-]+)["']\s*:\s*["']([^"']+)["']""")
_SHORTEST = 6  # a shorter value, such as `true`, would hide ordinary words
_known: set[str] = set()


def learn(settings: Mapping[str, object]) -> None:
    """Note the secrets in settings, on the command line and in the environment."""
    found = (*_in_mapping(settings), *_in_mapping(os.environ), *_in_arguments(sys.argv))
    _known.update(value for value in found if len(value) >= _SHORTEST)


def hidden(value: Any) -> Any:
    """Return text or JSON-like data without the known secrets, and without the values of names that mean one."""
    if isinstance(value, str):
        for secret in sorted(_known, key=len, reverse=True):
            value = value.replace(secret, HIDDEN)
        return value
    if isinstance(value, Mapping):
        return {name: HIDDEN if part and _is_secret(name) else hidden(part) for name, part in value.items()}
    return [hidden(part) for part in value] if isinstance(value, list) else value


def command_line() -> list[str]:
    """Return the program and its arguments, with secrets hidden."""
    typed = set(_in_arguments(sys.argv))
    return [
        HIDDEN if it in typed else re.sub(r"=(.+)", lambda m: f"={HIDDEN}" if m[1] in typed else m[0], hidden(it))
        for it in sys.argv
    ]


def _is_secret(name: object) -> bool:
    return bool(_NAME.search(str(name).lstrip("-").replace("-", "_")))


def _in_mapping(mapping: Mapping[str, object]) -> Iterator[str]:
    for name, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _in_mapping(value)
        elif isinstance(value, str | int) and _is_secret(name):
            yield str(value)


def _in_arguments(arguments: Sequence[str]) -> Iterator[str]:
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name, equals, value = argument.partition("=")
        if name.startswith("--") and _is_secret(name) and (equals or not following.startswith("--")):
            yield value if equals else following
        yield from (value for name, value in _IN_A_MAPPING.findall(argument) if _is_secret(name))
