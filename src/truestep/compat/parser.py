"""`TrlParser`: flags and a YAML recipe to dataclasses."""

import argparse
import dataclasses
import logging
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers import HfArgumentParser

from truestep.compat.accelerator import enable_accelerates_logger
from truestep.compat.recipes import Recipe, read_recipe
from truestep.config.base import raise_all
from truestep.config.training import RunArguments
from truestep.config.values import declaration_of
from truestep.errors import InputError, unknown_flags
from truestep.tracking.console import show_messages

log = logging.getLogger(__name__)


class TrlParser(HfArgumentParser):
    """An `HfArgumentParser` that also reads `--config FILE`, and raises all mistakes in one `InputError`.

    Where a dataclass of yours and one of truestep's have a field of the same name, the value is yours.
    """

    def __init__(self, dataclass_types: Any = None, **kwargs: Any) -> None:
        kinds = list(dataclass_types) if isinstance(dataclass_types, Iterable) else [dataclass_types]
        kinds = [kind for kind in kinds if kind is not None]
        uses = Counter(name for kind in kinds for name in _names(kind))
        if "config" in uses:
            raise InputError("A dataclass cannot have a field named `config`: --config names the recipe.")
        # Of two flags with one name the later stays, with its type and its default.
        in_order = sorted(kinds, key=lambda kind: any(uses[name] > 1 for name in _users_names(kind)))
        super().__init__(in_order, **{"conflict_handler": "resolve", **kwargs})
        self.dataclass_types = kinds

    def parse_args_and_config(
        self,
        args: Iterable[str] | None = None,
        return_remaining_strings: bool = False,
        fail_with_unknown_args: bool = True,
        separate_remaining_strings: bool = False,
    ) -> tuple[Any, ...]:
        """An instance of each dataclass. Flags override the recipe, whose `env` sets environment variables.

        With `return_remaining_strings`, what no dataclass takes comes last: in one list, or with
        `separate_remaining_strings` the recipe's and then the flags'. Otherwise unknown flags are refused, and so are
        unknown keys of the recipe, unless `fail_with_unknown_args` is off: then they are named in a warning.
        """
        show_messages()
        flags, recipe = _split_off_recipe(sys.argv[1:] if args is None else args)
        left_in_recipe = self.set_defaults_with_config(**recipe.values)
        unknown, problems = recipe.take_unknown({it.dest for it in _actions(self)}), recipe.problems
        if not return_remaining_strings and fail_with_unknown_args:
            problems += unknown
        for remark in () if return_remaining_strings or fail_with_unknown_args else unknown:
            log.warning(f"{remark} It is ignored.")
        *parsed, left_in_flags = self._parsed(flags, problems, keeps_unknown=return_remaining_strings)
        if not return_remaining_strings:
            return tuple(parsed)
        if separate_remaining_strings:
            return (*parsed, left_in_recipe, left_in_flags)
        return (*parsed, left_in_recipe + left_in_flags)

    def parse_args_into_dataclasses(
        self, args: Any = None, return_remaining_strings: bool = False, *positional: Any, **named: Any
    ) -> tuple[Any, ...]:
        parsed = self._parsed(args, [], *positional, keeps_unknown=return_remaining_strings, **named)
        return parsed if return_remaining_strings else parsed[:-1]

    def set_defaults_with_config(self, /, **kwargs: Any) -> list[str]:
        """Makes these the defaults, in subcommands too. Those that no flag takes come back, as flags and values."""
        taken = [action for action in _actions(self) if action.dest in kwargs]
        for action in taken:
            action.default, action.required = kwargs[action.dest], False
        left = [name for name in kwargs if all(action.dest != name for action in taken)]
        return [part for name in left for part in (f"--{name}", str(kwargs[name]))]

    def _parsed(
        self, flags: Any, problems: list[str], *positional: Any, keeps_unknown: bool, **named: Any
    ) -> tuple[Any, ...]:
        """The instances, a namespace of further flags if there are any, and the unknown strings."""
        kinds, self.dataclass_types = self.dataclass_types, []  # or else the first to be refused would hide the rest
        try:
            *namespaces, unknown = super().parse_args_into_dataclasses(flags, True, *positional, **named)
        finally:
            self.dataclass_types = kinds
        values = vars(namespaces[0]) if namespaces else {}
        if not keeps_unknown:
            known = [flag for action in _actions(self) for flag in action.option_strings[:1]]
            problems = [*problems, *unknown_flags(unknown, known, "this script")]
        instances = _built(kinds, values, problems)
        for settings in instances:
            if isinstance(settings, RunArguments):
                enable_accelerates_logger(settings)
        fields = {name for kind in kinds for name in _names(kind)}
        further = {name: value for name, value in values.items() if name not in fields}
        return (*instances, *([argparse.Namespace(**further)] if further else []), unknown)


def _built(kinds: list[Any], values: Mapping[str, Any], problems: list[str]) -> list[Any]:
    users = {name for kind in kinds for name in _users_names(kind)}
    instances = []
    for kind in kinds:
        names = (set(_names(kind)) - users) | set(_users_names(kind))
        try:
            instances.append(kind(**{name: value for name, value in values.items() if name in names}))
        except InputError as error:
            problems = [*problems, str(error)]
    raise_all(problems)
    return instances


def _names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.init]


def _users_names(kind: Any) -> list[str]:
    """Of the fields that are not truestep's."""
    fields = (field for field in dataclasses.fields(kind) if field.init and not declaration_of(field))
    return [it.name for it in fields if it.name not in getattr(kind, "_upstream_settings", ()) or it.repr]


def _actions(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    for action in parser._actions:
        yield action
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from _actions(command)


def _split_off_recipe(arguments: Iterable[str]) -> tuple[list[str], Recipe]:
    flags, paths, rest = [], [], iter(arguments)
    for argument in rest:
        name, equals, path = argument.partition("=")
        if name == "--config":
            paths.append(path if equals else next(rest, ""))
        else:
            flags.append(argument)
    if len(paths) > 1 or "" in paths:
        raise InputError("--config takes one file.")
    return flags, read_recipe(Path(paths[0])) if paths else Recipe()
