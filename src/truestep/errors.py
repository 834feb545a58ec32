"""The errors that truestep raises on purpose."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from typing import Any, TypeVar

from truestep.urls import without_passwords

T = TypeVar("T")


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
        raise InputError(f"{failure}: {one_line(error)}") from (error if is_safe else None)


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


def library(module: str, purpose: str, extra: str | None = None) -> Any:
    """Import an optional dependency, or name the extra that installs it."""
    try:
        return import_module(module)
    except ImportError:
        raise InputError(f"{purpose} needs {extra or module}: pip install 'truestep[{extra or module}]'.") from None
