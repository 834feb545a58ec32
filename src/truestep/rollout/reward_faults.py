"""Finds the row on which a reward function fails, and words the error."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from truestep.errors import first_few
from truestep.rollout.records import Attempt
from truestep.rollout.reward_calls import Fault

Retry = Callable[[range], Fault | None]
"""Calls the function again on those completions."""


def told(
    fault: Fault, span: range, retry: Retry, attempts: Sequence[Attempt], completions: Sequence[Any], group_size: int
) -> str:
    """Say what went wrong on the completions of `span`, and on which of them. It goes on from the function's name."""
    if fault.place is not None:
        found, more = span[fault.place : fault.place + 1], ""
    else:
        # First by whole groups, which a function may count on.
        group = _narrowed(fault, span, retry, group_size)
        found = _narrowed(fault, group, retry, 1) if len(group) == group_size else group
        rest = range(group.stop, span.stop)
        more = " Later rows fail in the same way." if rest and _is_like(fault, retry(rest)) else ""
    more += _advice(fault, completions[found.start])
    origins = list(dict.fromkeys(attempts[place].origin for place in found))
    if len(found) > 1:
        return f"{fault.text}. It was given the completions of {first_few(origins)}; no part of them fails alone.{more}"
    completion, number = completions[found.start], found.start % group_size + 1
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    shown = repr(text) if len(text) <= 300 else f"{text[:150]!r} ... {text[-150:]!r}"
    return f"{fault.text}, for {origins[0]}, completion {number} of {group_size}: {shown}.{more}"


def _advice(fault: Fault, completion: Any) -> str:
    """Explain the commonest mistake, which the text that is quoted would hide: taking messages for that text."""
    is_of_a_list = isinstance(fault.error, TypeError | AttributeError) and re.search(r"\blist\b", str(fault.error))
    if is_of_a_list and not isinstance(completion, str):
        return " The prompts are messages, so each completion is a list of one, with its text in [0]['content']."
    return ""


def _narrowed(fault: Fault, span: range, retry: Retry, unit: int) -> range:
    """Halve the span as long as a half has the same fault."""
    while len(span) > unit:
        middle = len(span) // unit // 2 * unit
        if not (half := next((it for it in (span[:middle], span[middle:]) if _is_like(fault, retry(it))), None)):
            break
        span = half
    return span


def _is_like(fault: Fault, other: Fault | None) -> bool:
    return other is not None and other.kind == fault.kind
