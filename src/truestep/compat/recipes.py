"""Reading a YAML recipe."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import yaml

from truestep.config.limits import MAX_FILE_BYTES, check_yaml
from truestep.errors import InputError, LimitError, one_line, suggestion
from truestep.tracking import secrets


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
        with open(os.path.expanduser(path), "rb") as opened:
            text = opened.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"--config: {path} cannot be read: {error.strerror}.") from None
    if len(text) > MAX_FILE_BYTES:
        raise LimitError(f"--config: {path} is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
    try:
        check_yaml(f"--config: {path}", text)
        content, document = yaml.safe_load(text), yaml.compose(text, yaml.SafeLoader)
    except LimitError:
        raise
    except Exception as error:  # besides its own errors, PyYAML raises many for a value that does not fit its tag
        raise InputError(f"--config: {path} is not valid YAML: {_problem(error)}") from None
    if not isinstance(content, dict) or document is None:
        raise InputError(f"--config: {path} must hold settings as `name: value` lines.")

    secrets.learn(content)  # before a message can quote one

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


def _problem(error: Exception) -> str:
    """Describe a mistake by its place. PyYAML's own message quotes a piece of the line, which may hold a password."""
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        context = f"{error.context} from line {error.context_mark.line + 1}, " if error.context_mark else ""
        return f"{context}{error.problem} at line {mark.line + 1}, column {mark.column + 1}."
    return one_line(error)
