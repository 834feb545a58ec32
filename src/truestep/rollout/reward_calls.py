"""Calls a user's reward functions with the keywords that TRL gives them, and checks what they return."""

import asyncio
import inspect
import math
import sysconfig
import threading
import traceback
import weakref
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from truestep.data.rows import row_count
from truestep.data.sets import ExampleSet
from truestep.errors import InputError, first_few, one_line, suggestion
from truestep.rewards import _FinalNumber
from truestep.rollout.records import Attempt

KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
WITHHELD = "completion"
"""As in TRL, no function gets this column: one that meant `completions` would score the dataset's text instead."""
# A function that runs what the model wrote may well meet an `exit()`.
_FAILURES = (Exception, SystemExit, asyncio.CancelledError)
_LIBRARIES = (*(sysconfig.get_path(it) for it in ("stdlib", "purelib", "platlib")), str(Path(__file__).parents[1]), "<")


class Fault(NamedTuple):
    """What a function did wrong."""

    text: str
    """Goes on from the function's name."""
    kind: object = None
    """Is equal for the same fault on other completions."""
    place: int | None = None
    """The completion, among those of the call, if that is known."""
    error: BaseException | None = None


@dataclass
class Call:
    """What came of one call."""

    rewards: list[float] = field(default_factory=list)
    """With NaN for None."""
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extra: dict[str, list[Any]] = field(default_factory=dict)
    fault: Fault | None = None
    awaited: Awaitable[object] | None = None

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(str(name), []).append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.extra.setdefault(str(column), []).extend(values)

    def take(self, returned: Any, count: int) -> None:
        returned = returned.tolist() if hasattr(returned, "tolist") else returned
        if callable(returned):
            self.fault = Fault("returned a function, not rewards (if it builds one, pass what it builds)", "no list")
        elif isinstance(returned, str | bytes | Mapping | set) or not isinstance(returned, Iterable):
            self.fault = Fault(f"returned {returned!r:.80}, not a list with a reward for each completion", "no list")
        elif len(values := list(returned)) != count:
            self.fault = Fault(f"returned {len(values):,} rewards for {count:,} completions", "count")
        else:
            for place, value in enumerate(values):
                if (reward := _reward(value)) is None:
                    self.fault = Fault(f"returned {value!r:.80}, which is neither a finite number nor None", 0, place)
                    return
                self.rewards.append(reward)

    def fail(self, error: BaseException) -> None:
        self.fault = Fault(f"raised {described(error)}", (type(error), _where(error)), error=error)


class RewardFunction:
    """A user's function, which is given all keywords, or without `**kwargs` those that it names."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name = function, name
        self._taken: set[str] | None = None
        self._needed: list[str] = []
        try:  # a decorator may add or take arguments, so only the outermost signature tells
            parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        except ValueError:  # a function in C may have none
            return
        named = [it for it in parameters if it.kind in (it.POSITIONAL_OR_KEYWORD, it.KEYWORD_ONLY)]
        self._needed += [it.name for it in named if it.default is it.empty and it.name not in KEYWORDS]
        if not any(it.kind is it.VAR_KEYWORD for it in parameters):
            self._taken = {it.name for it in named}
        by_place = [it for it in parameters if it.kind is it.POSITIONAL_ONLY and it.default is it.empty]
        if by_place or (parameters and self._taken == set()):
            raise InputError(
                f"The reward function {self.name!r} takes arguments by position, but is called with keywords only. "
                "Write it as `def reward(completions, **kwargs)`."
            )

    def lack_among(self, columns: Collection[str]) -> str | None:
        """Describe an argument that the function needs, and that is no keyword and none of the columns."""
        given = [it for it in columns if self._is_offered(it)]
        built_in = self.function if isinstance(self.function, _FinalNumber) else None
        for name in (it for it in ([built_in._column_among(given)] if built_in else self._needed) if it not in given):
            others = f"the columns {first_few(given, ', ', 12)}" if given else "no further column"
            if built_in:
                return f"needs {name!r}, but the rows have {others}. Name the one to read, as in final_number('NAME')."
            withheld = f" The column {name!r} is given to no function, so rename it if you mean that." * (
                name in columns
            )
            return (
                f"needs {name!r}, but is given only {', '.join(KEYWORDS)} and {others}."
                f"{suggestion(name, [*KEYWORDS, *given])}{withheld}"
            )
        return None

    def check(self, examples: ExampleSet) -> None:
        """Refuse answers that `final_number` cannot read, since each would end the run when its turn came."""
        if not isinstance(self.function, _FinalNumber):
            return
        problems = []
        for example in examples.sample(examples.count or 1):
            try:
                self.function._wanted(example.source)
            except InputError as error:
                problems.append(f"{example.origin}: {error}")
        if problems:
            opening = f"The reward function {self.name!r} cannot read {row_count(len(problems))}:"
            advice = "Where the cell is empty, it gives no reward. For algebra, use accuracy_reward."
            raise InputError("\n".join([opening, first_few(problems, "\n", 3), advice]))

    def start(self, lists: Mapping[str, list[Any]], state: object) -> Call:
        """Call it on copies of the lists, which it may change. An async function leaves something to be `awaited`."""
        call = Call()
        given = {name: _copied(it) for name, it in lists.items() if self._takes(name) and self._is_offered(name)}
        others = {"trainer_state": state, "log_metric": call.log_metric, "log_extra": call.log_extra}
        try:
            returned = self.function(**given | {name: it for name, it in others.items() if self._takes(name)})
            if inspect.isawaitable(returned):
                call.awaited = returned
            else:
                call.take(returned, len(lists["completions"]))
        except _FAILURES as error:
            call.fail(error)
        return call

    def _takes(self, name: str) -> bool:
        return self._taken is None or name in self._taken

    def _is_offered(self, name: str) -> bool:
        return name != WITHHELD or isinstance(self.function, _FinalNumber)


class EventLoop:
    """One loop for the whole run, so that a client can keep its connections.

    It has a thread of its own, since a notebook's loop is running already.
    """

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None

    def finish(self, calls: Iterable[tuple[Call, int]]) -> None:
        """Await the calls, each given with its number of completions, at the same time."""
        if not (waiting := [(call, count) for call, count in calls if call.awaited]):
            return
        if self._loop is None:
            self._loop = loop = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=(loop,), name="truestep rewards", daemon=True).start()
            weakref.finalize(self, loop.call_soon_threadsafe, loop.stop).atexit = False
        future = asyncio.run_coroutine_threadsafe(_all_of(waiting), self._loop)
        try:
            future.result()
        finally:
            future.cancel()  # after Ctrl-C


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with suppress(SystemExit, KeyboardInterrupt):  # a task's, which asyncio also hands to what awaits the task
            loop.run_forever()
            break
    loop.close()


async def _all_of(calls: Sequence[tuple[Call, int]]) -> None:
    async def finish(call: Call, count: int) -> None:
        awaited, call.awaited = call.awaited, None
        assert awaited
        try:
            call.take(await awaited, count)
        except (*_FAILURES, KeyboardInterrupt) as error:
            call.fail(error)

    await asyncio.gather(*(finish(*it) for it in calls))


def decoded(attempt: Attempt, tokenizer: Any, *, parses: bool) -> Any:
    """Give a completion its prompt's form: text, or a list of one message, which a response template may parse."""
    ids = attempt.completion_ids.tolist()
    text = tokenizer.decode(ids, skip_special_tokens=True)
    if isinstance(attempt.row["prompt"], str):
        return text
    if parses and getattr(tokenizer, "response_template", None):
        with suppress(ValueError, TypeError):  # the model need not keep to its format
            message = tokenizer.parse_response(ids, prefix=attempt.prompt_ids.tolist())
            content = dict(message).get("content") or ""
            return [message | {"content": content.removesuffix(tokenizer.eos_token or "")}]
    return [{"role": "assistant", "content": text}]


def name_of(function: Any) -> str:
    """Name a function as TRL does: a partial after what it wraps, and an object without a name after its class."""
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def described(error: BaseException) -> str:
    """Give an exception's class and message, and the line of the user's code that it came from."""
    kind, message, where = type(error).__name__, one_line(error), _where(error)
    return f"{kind}{f': {message:.500}' if message != kind else ''}{f' (at {where})' if where else ''}"


def _where(error: BaseException) -> str:
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    own = [it for it in frames if not it[0].startswith(_LIBRARIES) or it[0].startswith("<ipython")]
    others = [it for it in frames if not it[0].startswith(_LIBRARIES[-2])]
    return "{}, line {}".format(*(own or others)[-1]) if own or others else ""


def _reward(value: Any) -> float | None:
    """Convert a reward to a float, which is NaN for None. Returns None for anything that is no reward."""
    if value is None:
        return math.nan
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list) and len(value) == 1:  # a classifier's logits
        value = value[0]
    with suppress(OverflowError, ValueError):
        if isinstance(value, Real | Decimal) and math.isfinite(value):
            return float(value)
    return None


def _copied(value: Any) -> Any:
    """Copy containers and arrays. Unlike `deepcopy` it gives each completion its own, and leaves other objects be."""
    if type(value) in (list, tuple):
        return type(value)(it if type(it) in (int, str, float) else _copied(it) for it in value)
    if type(value) is dict:
        return {name: _copied(it) for name, it in value.items()}
    return value.copy() if isinstance(value, set | np.ndarray) else value
