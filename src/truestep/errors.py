"""The errors that truestep raises on purpose."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class TruestepError(Exception):
    """A failure whose message says all that the user needs."""


class InputError(TruestepError, ValueError):
    """A setting, a model or the data cannot be used as given."""


class NonFiniteError(TruestepError, FloatingPointError):
    """A loss or a gradient is NaN or infinite. The weights are those of the last good step."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing."""
    nearest = get_close_matches(name, list(known), n=1, cutoff=0.7)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def first_few(items: Sequence[str], separator: str = "; ", shown: int = 5) -> str:
    rest = [f"and {len(items) - shown:,} more"] if len(items) > shown else []
    return separator.join([*items[:shown], *rest])


def one_line(error: BaseException) -> str:
    """Another library's error, fit to be quoted in one of ours."""
    return " ".join(str(error).split()) or type(error).__name__
