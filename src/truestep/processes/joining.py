"""The job that this process belongs to, joined on first use."""

from collections.abc import Callable
from functools import cache, wraps
from typing import ParamSpec, TypeVar

from truestep.processes.alone import ALONE, Processes
from truestep.processes.launch import Launch, current_launch

Arguments = ParamSpec("Arguments")
T = TypeVar("T")


def join() -> Processes:
    launch = current_launch()
    return ALONE if launch.size == 1 else _group(launch)


def on_all_processes(method: Callable[Arguments, T]) -> Callable[Arguments, T]:
    """Marks a method that every process must call, and in which a failure on one is raised on all."""

    @wraps(method)
    def called(*positional: Arguments.args, **named: Arguments.kwargs) -> T:
        with join().calling(f"`{method.__name__}`"):
            return method(*positional, **named)

    return called


@cache
def _group(launch: Launch) -> Processes:
    from truestep.processes.group import Group  # late, since it imports torch

    return Group(launch)
