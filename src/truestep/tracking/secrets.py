"""Keeping tokens, keys and passwords out of everything that is printed, written or sent."""

import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import unquote

from truestep.urls import HIDDEN as HIDDEN
from truestep.urls import PORT, passwords_in, without_passwords

# Not `eos_token` and its like, which are the tokenizer's.
_NAME = re.compile(r"(^|_)((hub|hf|auth|access|api|tracking)_token|api_?key|secret(_key)?|password)$|^token$", re.I)
_IN_A_MAPPING = re.compile(r"""["']([\w-]+)["']\s*:\s*["']([^"']+)["']""")
# Where a whole value is one URL, its password may hold spaces, and a proxy's may lack the scheme.
_WHOLE_URL = re.compile(rf"(?:[\w+.-]++://|(?!mailto:))[^\s:/?\[]*+:(?!/|{PORT})(.+)@[\w.:\[\]-]++(?:/[^\s@]*+)?")
# What a setting or a sentence may hold by chance: a few plain words, or a number.
_ORDINARY = re.compile(r"(?=.{,20}$)(?:[A-Z]?[a-z]{1,15}(?:[ _-][a-z]{1,15})*|[\d.]{1,8})")
_LIBRARIES = ("truestep", "transformers", "huggingface_hub", "datasets", "peft", "httpx", "urllib3", "mlflow", "fsspec")
_SHORTEST = 6  # a shorter value, such as `true`, would hide ordinary words
_known: dict[str, str] = {}
"""Each secret, with what takes its place."""


def learn(settings: Mapping[str, object]) -> None:
    """Note the secrets in settings, on the command line and in the environment."""
    found = [*_in_mapping(settings), *_in_mapping(os.environ), *_in_arguments(sys.argv)]
    for text in _texts([settings, os.environ, [it.partition("=")[2] for it in sys.argv], sys.argv]):
        passwords = [text[start:end] for start, end in passwords_in(text)]
        if (whole := _WHOLE_URL.fullmatch(text)) and (
            "://" in text[: whole.start(1)] or not re.search(r"\s|://", text)
        ):
            passwords.append(whole[1])
            _known[f":{whole[1]}@"] = f":{HIDDEN}@"
        _known.update({f"{it}@": f"{HIDDEN}@" for it in passwords if len(it) >= _SHORTEST and f":{it}@" in text})
        passwords = [it for it in passwords if not _ORDINARY.fullmatch(it)]
        # A library may quote a password alone, decoded, or as far as the sign at which it took the URL to end.
        found += [form for it in passwords for form in (it, unquote(it), re.split("[@/?#]", it)[0])]
    _known.update({value: HIDDEN for value in found if len(value) >= _SHORTEST and value not in HIDDEN})


def hidden(value: Any) -> Any:
    """Return text or JSON-like data without known secrets, passwords in URLs, and values of names that mean one."""
    if isinstance(value, str):
        for secret in sorted(_known, key=len, reverse=True):
            value = value.replace(secret, _known[secret])
        return without_passwords(value)
    if isinstance(value, Mapping):
        return {
            hidden(name) if "@" in str(name) else without_passwords(name): (
                HIDDEN if part and _is_secret(name) else hidden(part)
            )
            for name, part in value.items()
        }
    return [hidden(part) for part in value] if isinstance(value, list | tuple) else value


@cache
def hide_in_logs() -> None:
    """Hide secrets in what truestep and the libraries that it calls log, whichever handler then writes it."""
    make_record = logging.getLogRecordFactory()

    def without_secrets(*positional: Any, **named: Any) -> logging.LogRecord:
        record = make_record(*positional, **named)
        if (record.name or "").startswith(_LIBRARIES):
            with suppress(TypeError, ValueError):  # a message that does not fit its arguments is logging's to report
                if (safe := hidden(message := record.getMessage())) != message:
                    record.msg, record.args = safe, ()
        return record

    logging.setLogRecordFactory(without_secrets)


def command_line() -> list[str]:
    """Return the program and its arguments, with secrets hidden."""
    typed = set(_in_arguments(sys.argv))
    return [
        HIDDEN if it in typed else re.sub(r"=(.+)", lambda m: f"={HIDDEN}" if m[1] in typed else m[0], hidden(it))
        for it in sys.argv
    ]


def _is_secret(name: object) -> bool:
    return bool(_NAME.search(str(name).lstrip("-").replace("-", "_")))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in [*value, *value.values()] if isinstance(value, Mapping) else value:
            yield from _texts(part)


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
