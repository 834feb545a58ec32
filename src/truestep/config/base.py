"""What all settings classes share: they refuse a name or a value that they cannot honour."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from truestep.config.peers import PeerSetting
from truestep.config.values import checked, is_declared
from truestep.errors import InputError, suggestion


class _TakesPeerSettings(type):
    """Sorts the keywords out before `__init__`, which `@dataclass` writes anew for every subclass."""

    def __call__(cls: Any, *positional: Any, **named: Any) -> Any:
        fields = {field.name for field in dataclasses.fields(cls)}
        known = fields | cls.peer_settings.keys()
        _raise_all(
            f"{name!r} is not a setting of {cls.__name__}.{suggestion(name, known)}"
            for name in named
            if name not in known
        )
        settings = super().__call__(*positional, **{name: named[name] for name in named.keys() & fields})
        vars(settings).update({name: value for name, value in named.items() if name not in fields})
        settings.validate()
        return settings


@dataclasses.dataclass
class Settings(metaclass=_TakesPeerSettings):
    peer_settings: ClassVar[Mapping[str, PeerSetting]] = {}

    def validate(self) -> None:
        """Convert each value to its field's type, or raise an `InputError` that lists every problem.

        Trainers call this again, since scripts assign to fields after construction.
        """
        _raise_all([*self._convert_fields(), *self._check_other_attributes()])
        _raise_all(self._conflicts())

    def _conflicts(self) -> Iterator[str]:
        """Problems between settings that are each valid."""
        return iter(())

    def _convert_fields(self) -> Iterator[str]:
        for field in dataclasses.fields(self):
            if is_declared(field):  # fields that a user's subclass adds are the user's business
                if field.type == list[Any] | None:  # it may hold the user's objects
                    continue
                try:
                    setattr(self, field.name, checked(field, getattr(self, field.name)))
                except ValueError as problem:
                    yield str(problem)

    def _check_other_attributes(self) -> Iterator[str]:
        fields = {field.name for field in dataclasses.fields(self)}
        for name, value in vars(self).items():
            if name in fields or name.startswith("_"):
                continue
            if name in self.peer_settings:
                if refusal := self.peer_settings[name].refusal(name, value):
                    yield refusal
            elif hint := suggestion(name, fields):
                yield f"{name!r} is not a setting of {type(self).__name__}.{hint}"


def notes_on_unused(settings: Settings) -> list[str]:
    """A sentence for each given setting that cannot matter here."""
    return [
        f"{name} has no effect: {peer.reason}."
        for name, peer in settings.peer_settings.items()
        if peer.accepted is None and vars(settings).get(name) is not None
    ]


def own_values(settings: Settings) -> dict[str, Any]:
    """What is safe to record: no field of a user's subclass, and no hub token."""
    values = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings) if is_declared(field)}
    return {
        name: {key: part for key, part in value.items() if key != "token"} if isinstance(value, dict) else value
        for name, value in values.items()
    }


def changed_names(settings: Settings) -> list[str]:
    """Of the settings that are not as they would be by default."""
    values = own_values(settings)
    return [
        it.name
        for it in dataclasses.fields(settings)
        if it.name in values and values[it.name] not in (it.default, [it.default])
    ]


def _raise_all(problems: Iterable[str]) -> None:
    if message := "\n".join(problems):
        raise InputError(message)
