"""Reading a YAML recipe."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import yaml

from truestep.errors import InputError, one_line, suggestion


class Recipe(NamedTuple):
    values: dict[str, object]
    unknown: list[str]
    """A sentence for each of the values that is no setting."""
    problems: list[str]
    """The file's other mistakes. They are raised later, together with those of the values."""


def read_recipe(file: str | None, known: Collection[str], aliases: Mapping[str, str] | None = None) -> Recipe:
    """Read the file of `--config`, if there is one, and set the environment variables that it lists under `env`."""
    if file is None:
        return Recipe({}, [], [])
    path = Path(file)
    try:
        text = path.expanduser().read_bytes()
        content, document = yaml.safe_load(text), yaml.compose(text, yaml.SafeLoader)
    except OSError as error:
        raise InputError(f"--config: {path} cannot be read: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError) as error:  # the latter for an impossible date
        raise InputError(f"--config: {path} is not valid YAML: {one_line(error)}") from None
    if not isinstance(content, dict) or document is None:
        raise InputError(f"--config: {path} must hold settings as `name: value` lines.")

    def name_of(key: object) -> str:
        name = str(key).replace("-", "_")
        return (aliases or {}).get(name, name)

    values, places, problems = {name_of(key): value for key, value in content.items()}, {}, []
    for key, _ in document.value:  # the loader lets a repeated key replace the first without a word
        name, place = name_of(key.value), f"{path}, line {key.start_mark.line + 1}"
        if name in places:
            problems.append(f"{place}: {name} is set a second time.")
        places[name] = place
    try:
        os.environ.update({str(name): str(value) for name, value in (values.pop("env", None) or {}).items()})
    except (AttributeError, ValueError, OSError):
        problems.append(f"{places.get('env', path)}: env must hold variables as `NAME: value` lines.")
    unknown = [
        f"{places.get(it, path)}: {it!r} is not a setting.{suggestion(it, known)}" for it in values if it not in known
    ]
    return Recipe(values, unknown, problems)
