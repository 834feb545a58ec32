"""Ready-made reward functions. Each name here builds one, for the `reward_funcs` of `GRPOTrainer` or `RLOOTrainer`."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fractions import Fraction
from importlib import import_module
from numbers import Integral, Real
from typing import Any

from truestep.errors import InputError, explaining
from truestep.rewards.numbers import last_number, wanted_number

__all__ = ["final_number", "length", "pattern"]

_OF_TRL = (
    *("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward"),
    *("get_cosine_scaled_reward", "get_repetition_penalty_reward", "get_soft_overlong_punishment"),
)


def final_number(column: str = "answer") -> "_FinalNumber":
    r"""Reward 1 where a completion's final number equals that of a column, and 0 elsewhere.

    The final number is the one in the last `\boxed{}`, or else the first after the last `####`, or else the last in
    the text. Numbers are compared by value, so `1,250`, `1250.0` and `\frac{2500}{2}` are equal.

    Args:
        column: Holds a number, or a text that is read like a completion. Where it is empty, the reward is None.
            A dot leads into a column of dicts, as in verl's `reward_model.ground_truth`.

    Example:
        >>> final_number("answer")(completions=["So it is $1,200.", "12"], answer=["#### 1200", "#### 1200"])
        [1.0, 0.0]
    """
    if not isinstance(column, str):
        raise InputError(f"final_number takes the name of a column, not {column!r:.80}.")
    return _FinalNumber(column)


def pattern(regex: str | re.Pattern[str]) -> "_Pattern":
    r"""Reward 1 where a regular expression is found in a completion, and 0 elsewhere.

    Args:
        regex: Is searched for anywhere; `^` and `$` tie it to the ends. In text, `.` matches a line break too.
            A compiled expression keeps its own flags.

    Example:
        >>> pattern(r"<answer>.+</answer>$")(completions=["Well: <answer>4</answer>", "4"])
        [1.0, 0.0]
    """
    if isinstance(regex, re.Pattern):
        return _Pattern(regex)
    if isinstance(regex, str) and {"\b", "\f"} & set(regex):
        raise InputError(f"pattern: Python has read \\b or \\f in {regex!r:.80} as a control character. Write r'...'.")
    with explaining(f"pattern: {regex!r:.80} is no regular expression"):
        return _Pattern(re.compile(regex, re.DOTALL))


def length(tokens: int) -> "_Length":
    """Reward 0 for a completion of this many tokens, and -|length - tokens| / tokens for any other.

    Args:
        tokens: The length to aim for. A stop token counts.

    Example:
        >>> length(4)(completion_ids=[[5, 6, 7, 2], [5, 2]])
        [0.0, -0.5]
    """
    if isinstance(tokens, bool) or not isinstance(tokens, Integral) or tokens < 1:
        raise InputError(f"length takes a whole number of tokens above 0, not {tokens!r:.80}.")
    return _Length(int(tokens))


def __getattr__(name: str) -> Any:
    """Hand out TRL's reward functions, so that a script whose imports were all changed still runs."""
    if name not in _OF_TRL:
        raise AttributeError(f"module 'truestep.rewards' has no attribute {name!r}")
    with explaining(f"{name} is a reward function of TRL, and needs `pip install trl`"):
        return getattr(import_module("trl.rewards"), name)


@dataclass
class _FinalNumber:
    __name__ = "final_number"

    column: str

    def __call__(self, /, completions: list[Any], **columns: Any) -> list[float | None]:
        name = self._column_among(columns)
        numbers = [self._wanted({name: it}) for it in columns[name]]
        pairs = zip(completions, numbers, strict=True)
        return [None if number is None else float(last_number(_text_of(it)) == number) for it, number in pairs]

    def _column_among(self, columns: Collection[str]) -> str:
        """Give the column that is read, or the one that it is nested in."""
        outer = self.column.partition(".")[0]
        return outer if outer in columns and self.column not in columns else self.column

    def _wanted(self, row: Mapping[str, Any]) -> Fraction | None:
        answer = row.get(name := self._column_among(row))
        for key in self.column.removeprefix(name).split(".")[1:]:
            if not (answer is None or (isinstance(answer, Mapping) and key in answer)):
                raise InputError(f"the column {name!r} has no {key!r}, but {answer!r:.80}")
            answer = answer and answer[key]
        if isinstance(answer, Mapping) and answer:
            keys = " or ".join(repr(f"{self.column}.{key}") for key in list(answer)[:5])
            raise InputError(f"the column {self.column!r} holds a dict. Name its part with the number: {keys}")
        if answer is None or not str(answer).strip() or (isinstance(answer, Real) and answer != answer):
            return None  # pandas has NaN for an empty cell
        if (wanted := wanted_number(_text_of(answer))) is None:
            raise InputError(f"the column {self.column!r} holds no number, but {answer!r:.80}")
        return wanted


@dataclass
class _Pattern:
    __name__ = "pattern"

    regex: re.Pattern[str]

    def __call__(self, /, completions: list[Any], **_: Any) -> list[float]:
        return [float(self.regex.search(_text_of(it)) is not None) for it in completions]


@dataclass
class _Length:
    __name__ = "length"

    tokens: int

    def __call__(self, /, completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [-abs(len(it) - self.tokens) / self.tokens for it in completion_ids]


def _text_of(value: Any) -> str:
    """Take the last message's text from a list of messages, and the only value from a list of one."""
    if isinstance(value, list) and value and isinstance(value[-1], dict):
        return str(value[-1].get("content") or "")
    if isinstance(value, list | tuple | dict) and len(value) != 1:
        raise InputError(f"{value!r:.80} is neither a text nor one number")
    return str(value)
