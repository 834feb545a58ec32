"""How a setting is read from a flag by a parser that is not truestep's, such as `HfArgumentParser`.

That parser hands a field's metadata to argparse, and guesses the rest from the annotation. The action here takes
none of its guesses, so that a setting is converted and refused in one way wherever it comes from.
"""

import argparse
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import yaml


class Flag(argparse.Action):
    def __init__(
        self,
        convert: Callable[[Any], Any],
        shape: str | None,
        unset: Any,
        /,
        option_strings: Any,
        dest: str,
        **guessed: Any,
    ) -> None:
        """`shape` is argparse's `nargs`, and `unset` the value without the flag."""
        const = True if shape == "?" else None
        super().__init__(option_strings, dest, nargs=shape, const=const, default=unset, help=guessed.get("help"))
        self._convert = convert

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        with suppress(ValueError):  # the settings class refuses it, together with every other mistake
            values = self._convert(values)
        setattr(namespace, self.dest, values)


def untyped_value(text: Any) -> Any:
    """For a flag whose type is not declared."""
    try:
        return yaml.safe_load("null" if text == "None" else text) if isinstance(text, str) else text
    except (yaml.YAMLError, ValueError):
        return text
