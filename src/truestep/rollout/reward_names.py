"""From a string such as `file.py:name` or `length(40)` to the reward function that it names."""

import ast
import inspect
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakSet

from truestep import rewards
from truestep.errors import InputError, one_line, suggestion
from truestep.rollout.reward_calls import described

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_NAMED = re.compile(rf"(?:(?P<source>[^(]+?|.+?\.py):)?(?P<name>{_DOTTED})\s*(?P<arguments>\(.*\))?", re.DOTALL)
_FORMS = "Write file.py:name, package.module.name, a built-in such as 'length(40)', or a reward model's name or folder."
_READ_HERE = WeakSet[ModuleType]()


class RewardFinder:
    """Finds the reward functions of one trainer. A file is run once for all the functions that it holds."""

    def __init__(self) -> None:
        self._files: dict[Path, ModuleType] = {}

    def __call__(self, given: object) -> object:
        """Return the function that is named. Anything else, such as a reward model's name, comes back as it is."""
        if any(given is getattr(rewards, name) for name in rewards.__all__):
            given = given.__name__  # type: ignore[attr-defined]
        if not isinstance(given, str) or Path(os.path.expanduser(given), "config.json").exists():
            return given
        found = _NAMED.fullmatch(given.strip())
        is_built_in = bool(found) and given in (*rewards.__all__, *rewards._OF_TRL)
        if os.path.isdir(os.path.expanduser(given)) and not is_built_in:
            return given
        if given.endswith(".py"):
            raise InputError(f"reward_funcs: {given!r} does not say which function to take. Write {given}:name.")
        if not found:
            if re.search(r"[(),:]", given):
                raise InputError(f"reward_funcs: {given!r} cannot be read. {_FORMS}")
            return given
        with _naming(given):
            function = self._look_up(found["source"], found["name"])
            if arguments := found["arguments"] or _usual_arguments(function):
                function = _called(function, arguments)
            if not callable(function):
                raise InputError(f"it gives {function!r:.80}, which is no function.")
        return function

    def _look_up(self, source: str | None, name: str) -> Any:
        if source is None and "." not in name:
            if name not in (known := (*rewards.__all__, *rewards._OF_TRL)):
                hint = suggestion(name, known) or suggestion(f"{name}_reward", [it for it in known if name in it])
                raise InputError(f"it is no built-in reward and no folder.{hint} {_FORMS}")
            return getattr(rewards, name)
        if source is None:
            source, _, name = name.rpartition(".")
        module = self._file(source) if source.endswith(".py") else _imported(source)
        try:
            return reduce(getattr, name.split("."), module)
        except AttributeError:
            raise InputError(f"{source} has no {name!r}.{suggestion(name, vars(module))}") from None

    def _file(self, name: str) -> ModuleType:
        if not (path := Path(name).expanduser().resolve()).is_file():
            raise InputError(f"there is no file {path}.")
        if path not in self._files:
            self._files[path] = _run_file(path)
        return self._files[path]


@contextmanager
def _naming(given: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"reward_funcs {given!r}: {error}") from error.__cause__
    except (Exception, SystemExit) as error:  # the user's own code
        raise InputError(f"reward_funcs {given!r} cannot be loaded: {described(error)}.") from error


def _imported(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:  # as in TRL, though last, so that no file there can replace a library
        sys.path.append(os.getcwd())
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            raise InputError(f"there is no module {error.name!r}. {_FORMS}") from None
        raise


def _run_file(path: Path) -> ModuleType:
    """Run a file as it is now, since it may have been mended, as a module that can import its neighbours."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    name, known = path.stem, sys.modules.get(path.stem)
    if known and known not in _READ_HERE and Path(getattr(known, "__file__", None) or "").resolve() == path:
        return known  # the script has imported it, and may have set it up
    if not name.isidentifier() or (known not in _READ_HERE and (known or _is_elsewhere(name, path))):
        name = "_truestep_rewards_" + re.sub(r"\W", "_", str(path))
    sys.modules[name] = module = ModuleType(name)  # dataclasses and pickle look there
    module.__file__ = str(path)
    _READ_HERE.add(module)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _is_elsewhere(name: str, path: Path) -> bool:
    spec = find_spec(name)
    return spec is not None and Path(spec.origin or "").resolve() != path


def _usual_arguments(function: Any) -> str:
    """Give the arguments of a name that builds a reward function, where it is written without any."""
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None) or ""
    if module.startswith("trl.rewards") and name.startswith("get_"):
        return "(1280, 256)" if name == "get_soft_overlong_punishment" else "()"  # as in TRL's command
    return "()" if module == rewards.__name__ or inspect.isclass(function) else ""


def _called(build: Callable[..., Any], arguments: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # of an escape such as \d, which stays as it is
            call: Any = ast.parse(f"f{arguments}", mode="eval").body
        positional = [ast.literal_eval(it) for it in call.args]
        named = {it.arg: ast.literal_eval(it.value) for it in call.keywords}
    except (SyntaxError, ValueError, AttributeError, TypeError, RecursionError, MemoryError):
        raise InputError("its arguments must be plain values as in Python, with text in quotes.") from None
    try:
        inspect.signature(build).bind(*positional, **named)
    except TypeError as error:
        takes = ", ".join(inspect.signature(build).parameters)
        raise InputError(f"it builds a reward function from ({takes}): {one_line(error)}.") from None
    return build(*positional, **named)
