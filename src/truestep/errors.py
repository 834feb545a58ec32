"""The errors that truestep raises on purpose."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar

from truestep.urls import without_passwords

T = TypeVar("T")

_PACKAGES = {"PIL": "pillow", "Pillow": "pillow", "torchvision": "torchvision", "FlashAttention2": "flash-attn"}
"""By the name that an import or an error of transformers has for them."""
_IS_MISSING = re.compile(r"Missing optional dependencies|n(ot|'t seem to be) installed|not found in your environment")


class TruestepError(Exception):
    """The base of truestep's errors. Its one argument is a message that says all that the user needs."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(without_passwords(it) if isinstance(it, str) else it for it in arguments))


class InputError(TruestepError, ValueError):
    """A setting, a model or the data cannot be used as given. The message names the cause.

    Example:
        try:
            SFTConfig(learning_rat=1e-4)
        except InputError as error:
            print(error)
    """


class LimitError(InputError):
    """A file or a setting is past one of the stated limits on size and nesting."""


class CollectError(InputError):
    """A user's function failed while a step was being sampled or rewarded. All ranks raise it, so they can save."""


class NonFiniteError(TruestepError, FloatingPointError):
    """A loss or a gradient is NaN or infinite. The weights are those of the last good step."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or an empty string if none is near."""
    nearest = get_close_matches(name, list(known), n=1, cutoff=0.7)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def first_few(items: Sequence[str], separator: str = "; ", shown: int = 5) -> str:
    rest = [f"and {len(items) - shown:,} more"] if len(items) > shown else []
    return separator.join([*items[:shown], *rest])


def one_line(error: BaseException) -> str:
    """Return an error's message on one line, to be quoted in one of ours."""
    return " ".join(str(error).split()) or type(error).__name__


@contextmanager
def explaining(failure: str) -> Iterator[None]:
    """Turn any error into an `InputError` that opens with `failure`, for libraries that raise many kinds."""
    try:
        yield
    except Exception as error:
        is_safe = without_passwords(str(error)) == str(error)  # a traceback would print the cause too
        raise InputError(f"{failure}: {one_line(error)}{_what_to_install(error)}") from (error if is_safe else None)


def attempt(problems: list[str], call: Callable[..., T], /, *positional: object, **named: object) -> T | None:
    """Return a call's result, or add its `InputError` to `problems`, so that all mistakes are reported at once."""
    try:
        return call(*positional, **named)
    except InputError as error:
        problems.append(str(error))
        return None


def unknown_flags(unknown: Sequence[str], known: Iterable[str], owner: str) -> Iterator[str]:
    """Yield a sentence for each flag among the strings that a parser has left."""
    for flag in [it.partition("=")[0] for it in unknown if it.startswith("--")] or unknown[:1]:
        yield f"{flag} is not a flag of {owner}.{suggestion(flag, known)}"


def refuse_unsupported(reason: str, **arguments: object) -> None:
    """Raise an `InputError` that names each of the arguments that is not None."""
    if given := [name for name, value in arguments.items() if value is not None]:
        raise InputError("\n".join(f"{name} is not supported: {reason}." for name in given))


def library(module: str, purpose: str, package: str | None = None) -> Any:
    """Import an optional dependency, or name the `package` that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        package, missing = package or module, _missing_package(error)
        if missing not in (None, package):
            raise InputError(f"{purpose} needs {package}, which needs {missing}: pip install {missing}.") from None
        cause = "" if missing else f" ({one_line(error)})"
        raise InputError(f"{purpose} needs {package}: pip install {package}.{cause}") from None


@contextmanager
def naming_missing_libraries() -> Iterator[None]:
    """Say what to install, where a library fails to import another. transformers' own error hides the name."""
    try:
        yield
    except ImportError as error:
        if (package := _missing_package(error)) in (None, "truestep"):
            raise
        raise InputError(f"{package} is needed, but is not installed: pip install {package}.") from error


def _missing_package(error: BaseException | None) -> str | None:
    """Return the package whose absence is at the root of an error, if it is."""
    while error and not (isinstance(error, ModuleNotFoundError) and error.name):
        error = error.__cause__
    module = str(error.name).partition(".")[0] if isinstance(error, ModuleNotFoundError) else None
    return module and _PACKAGES.get(module, module)


def _what_to_install(error: BaseException) -> str:
    """Give the command for the packages that an error of transformers names without one, or names wrongly."""
    text, missing = one_line(error), _missing_package(error)
    if "`tiktoken` is required" in text and not find_spec("sentencepiece"):  # it tries that second, on any such file
        return " A tokenizer.model is more often SentencePiece's: pip install sentencepiece protobuf."
    named = {package for name, package in _PACKAGES.items() if name in text and _IS_MISSING.search(text)}
    packages = missing or " ".join(sorted(named))
    return f" Try: pip install {packages}." if packages and "pip install" not in text else ""
