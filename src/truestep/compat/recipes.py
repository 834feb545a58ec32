"""Reading a YAML recipe."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from truestep.errors import InputError, one_line, suggestion


@dataclass
class Recipe:
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    """They are raised later, together with those of the values."""

    def take_unknown(self, known: Collection[str]) -> list[str]:
        """Removes the settings that are not known, and gives a sentence for each."""
        unknown = [name for name in self.values if name not in known]
        self.values = {name: value for name, value in self.values.items() if name in known}
        return [f"{self.places[name]}: {name!r} is not a setting.{suggestion(name, known)}" for name in unknown]


def read_recipe(path: Path, aliases: Mapping[str, str] | None = None) -> Recipe:
    """It also sets the environment variables that the file lists under `env`."""
    try:
        text = path.expanduser().read_bytes()
        content, document = yaml.safe_load(text), yaml.compose(text, yaml.SafeLoader)
    except OSError as error:
        raise InputError(f"--config: {path} cannot be read: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError) as error:  # the latter for an impossible date
        raise InputError(f"--config: {path} is not valid YAML: {one_line(error)}") from None
    if not isinstance(content, dict) or document is None:
        raise InputError(f"--config: {path} must hold settings as `name: value` lines.")

    def name_of(key: Any) -> str:
        name = str(key).replace("-", "_")
        return (aliases or {}).get(name, name)

    recipe = Recipe({name_of(key): value for key, value in content.items()})
    for key, _ in document.value:  # the loader lets a repeated key replace the first without a word
        name, place = name_of(key.value), f"{path}, line {key.start_mark.line + 1}"
        if name in recipe.places:
            recipe.problems.append(f"{place}: {name} is set a second time.")
        recipe.places[name] = place
    recipe.places = dict.fromkeys(recipe.values, str(path)) | recipe.places

    variables = recipe.values.pop("env", None) or {}
    try:
        os.environ.update({str(name): str(value) for name, value in variables.items()})
    except (AttributeError, ValueError, OSError):
        recipe.problems.append(f"{recipe.places['env']}: env must hold variables as `NAME: value` lines.")
    return recipe
