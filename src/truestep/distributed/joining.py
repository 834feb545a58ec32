"""Joins the job that this process belongs to, on first use."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from truestep.distributed.base import ALONE, Processes
from truestep.distributed.launch import Launch, current_launch

Arguments = ParamSpec("Arguments")
T = TypeVar("T")


_joined: dict[Launch, Processes] = {}


def join(timeout: float = 1800) -> Processes:
    if (launch := current_launch()).size > 1 and launch not in _joined:
        from truestep.distributed.group import Group  # late, since it imports torch

        _joined[launch] = Group(launch, timeout)
    return _joined.get(launch, ALONE)


def on_all_processes(method: Callable[Arguments, T]) -> Callable[Arguments, T]:
    """Mark a method that every rank must call, and in which a failure on one is raised on all."""

    @wraps(method)
    def called(*positional: Arguments.args, **named: Arguments.kwargs) -> T:
        settings = [it for it in (*positional, *named.values()) if hasattr(type(it), "ddp_timeout")]
        with join(*(cast(Any, it).ddp_timeout for it in settings[:1])).calling(f"`{method.__name__}`"):
            return method(*positional, **named)

    return called
