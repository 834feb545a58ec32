"""A user's hooks on a model: finding them, and seeing which of them change what they are given."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as global_hooks

KINDS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_LIBRARIES = {
    *("torch", "transformers", "transformers_modules", "huggingface_hub", "peft", "bitsandbytes", "accelerate"),
    *("kernels", "liger_kernel", "wandb", "truestep", "builtins", "abc", "typing", "collections", "contextlib"),
}


def is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


def is_users(function: Any) -> bool:
    """Tell whether a callable runs code from outside the usual libraries, under whatever wrappers."""
    if inner := function.func if isinstance(function, partial) else getattr(function, "__func__", None):
        return is_users(inner)
    # Not by its `__module__`, which `functools.wraps` takes from the function that it replaces.
    home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    return not is_library(home) or (hasattr(function, "__wrapped__") and is_users(function.__wrapped__))


def table_of(module: nn.Module | None, kind: str) -> dict[int, Any]:
    """Return a module's hooks of one kind, or for None those on all modules."""
    return getattr(global_hooks, f"_global{kind}", {}) if module is None else getattr(module, kind, {})


@dataclass(frozen=True)
class Hook:
    module: nn.Module | None
    kind: str
    key: int
    function: Callable[..., Any] = field(compare=False)
    place: str = field(compare=False)
    takes_keywords: bool = field(compare=False)

    def __str__(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"the {'backward ' * self.is_backward}hook {name} on {self.place}"

    @property
    def is_backward(self) -> bool:
        return "backward" in self.kind

    def call(self, *given: Any) -> tuple[Any, bool]:
        """Return the hook's result, and whether it replaced or wrote to anything. It reads no values."""
        before = _leaves(given)  # which keeps their ids in use
        marks, result = _marks(before), self.function(*given)
        return result, _marks(given) != marks or _marks(self.outcome(given, result)) != _marks(self.outcome(given))

    def outcome(self, given: tuple[Any, ...], result: Any = None) -> Any:
        """Return what the model goes on with after a call."""
        return (
            result
            if result is not None
            else given[1]
            if self.is_backward
            else given[1:]
            if "pre" in self.kind
            else given[-1]
        )


def users_hooks(model: nn.Module) -> list[Hook]:
    places = [(None, "every module"), *((it, name or "the model") for name, it in model.named_modules())]
    return [
        Hook(module, kind, key, function, place, key in table_of(module, f"{kind}_with_kwargs"))
        for module, place in places
        for kind in KINDS
        for key, function in table_of(module, kind).items()
        if is_users(function)
    ]


def digest_of(hooks: Collection[Hook]) -> str:
    """Make a suffix for a name from where the hooks are and from their code. It is empty if there are none."""
    described = [(str(it), it.kind, *_code_of(it.function)) for it in hooks]
    return f"-hooks-{hashlib.sha256(repr(described).encode()).hexdigest()[:16]}" if hooks else ""


def _code_of(function: Any) -> tuple[object, ...]:
    if isinstance(function, partial):
        return _code_of(function.func)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return (code.co_qualname, code.co_code, code.co_names) if code else ()


@contextmanager
def calling_through(hooks: Iterable[Hook], call: Callable[..., Any]) -> Iterator[None]:
    """Have `call(hook, *arguments)` run in the place of each hook. One that is removed meanwhile stays so."""

    def put(hook: Hook, function: Callable[..., Any]) -> None:
        if hook.key in (table := table_of(hook.module, hook.kind)):
            table[hook.key] = function

    with ExitStack() as stack:
        for hook in hooks:
            stack.callback(put, hook, table_of(hook.module, hook.kind).get(hook.key, hook.function))
            put(hook, partial(call, hook))
        yield


@contextmanager
def put_back(hooks: Iterable[Hook]) -> Iterator[None]:
    """Register for a while those of the hooks that have been removed."""
    with ExitStack() as stack:
        for hook in hooks:
            if hook.key not in (table := table_of(hook.module, hook.kind)):
                table[hook.key] = hook.function
                stack.callback(table.pop, hook.key, None)
                if hook.takes_keywords:
                    (flags := table_of(hook.module, f"{hook.kind}_with_kwargs"))[hook.key] = True
                    stack.callback(flags.pop, hook.key, None)
        yield


def skipping(hooks: Iterable[Hook]) -> AbstractContextManager[None]:
    return calling_through(hooks, lambda *_: None)


def tensors_in(value: object) -> list[Tensor]:
    return [it for it in _leaves(value) if isinstance(it, Tensor)]


def _leaves(value: object) -> list[object]:
    if isinstance(value, Mapping | tuple | list):
        return [it for part in (value.values() if isinstance(value, Mapping) else value) for it in _leaves(part)]
    return [value]


def _marks(value: object) -> list[tuple[int, int]]:
    return [(id(it), it._version if isinstance(it, Tensor) and not it.is_inference() else 0) for it in _leaves(value)]
