"""What all settings classes share: they refuse a name or a value that they cannot honour."""

import copy
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, ClassVar

from truestep.config.upstream import UpstreamSetting
from truestep.config.values import checked, declaration_of
from truestep.errors import InputError, suggestion


class _TakesPeerSettings(type):
    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **options: Any) -> Any:
        """Each peer setting becomes a field, since parsers take only fields and scripts read them."""
        annotations = namespace.setdefault("__annotations__", {})
        for setting, kind in annotations.items():
            if declaration := declaration_of(namespace.get(setting)):
                declaration.kind = kind  # `HfArgumentParser` overwrites the field's own record of it
        for setting, peer in namespace.get("_upstream_settings", {}).items():
            annotations[setting], namespace[setting] = Any, peer.as_field()
        return super().__new__(cls, name, bases, namespace, **options)

    def __call__(cls: Any, *positional: Any, **named: Any) -> Any:
        """Sorts the keywords out before `__init__`, which `@dataclass` writes anew for every subclass."""
        known = [
            name for name, field in cls.__dataclass_fields__.items() if field.init and name != "_upstream_settings"
        ]
        problems = [
            f"{name!r} is not a setting of {cls.__name__}.{suggestion(name, known)}"
            for name in named
            if name not in known
        ]
        try:
            settings = super().__call__(*positional, **{name: named[name] for name in named.keys() & known})
            settings.validate()
        except InputError as error:
            problems.append(str(error))
        except TypeError:
            if not problems:  # or else a required field was misspelt
                raise
        raise_all(problems)
        return settings


@dataclasses.dataclass
class Settings(metaclass=_TakesPeerSettings):
    _upstream_settings: ClassVar[Mapping[str, UpstreamSetting]] = {}

    def __post_init__(self) -> None:
        """For a subclass's own, which expects converted values after calling it. Problems are raised after that."""
        with suppress(InputError):
            self.validate()

    def validate(self) -> None:
        """Convert each value to its field's type, or raise an `InputError` that lists every problem.

        Trainers call this again, since scripts assign to fields after construction.
        """
        of_peers = list(self._take_peer_settings())
        faults = self._convert_fields()
        raise_all([*faults.values(), *of_peers, *self._misspellings(), *self._conflicts_apart_from(faults)])

    def _conflicts(self) -> Iterator[str]:
        """Problems between settings that are each valid."""
        return iter(())

    def _idle(self) -> Iterator[str]:
        """A sentence for each setting that others leave without effect, where transformers lets that pass too."""
        return iter(())

    def _idle_with(self, switch: str, *names: str) -> Iterator[str]:
        if given := [name for name in changed_names(self) if name in names]:
            yield f"{', '.join(given)} has no effect with {switch}={getattr(self, switch)!r}."

    def _conflicts_apart_from(self, faulty: Iterable[str]) -> Iterator[str]:
        """So that one message has them too. Faulty values are put back to their defaults, and blamed for nothing."""
        stand_in, fields = copy.copy(self), declared_fields(self)
        for name in faulty:
            try:
                setattr(stand_in, name, checked(fields[name], fields[name].default))
            except ValueError:  # one value that stands for a list
                setattr(stand_in, name, [fields[name].default])
        return (it for it in stand_in._conflicts() if set(re.findall(r"\w+", it)).isdisjoint(faulty))

    def _convert_fields(self) -> dict[str, str]:
        faults = {}
        for name, field in declared_fields(self).items():
            try:
                setattr(self, name, checked(field, getattr(self, name)))
            except ValueError as problem:
                faults[name] = str(problem)
        return faults

    def _take_peer_settings(self) -> Iterator[str]:
        for name, peer in self._upstream_settings.items():
            if peer.newer_name:
                yield from self._take_older_spelling(name, peer)
            elif refusal := peer.refusal(name, getattr(self, name)):
                yield refusal

    def _take_older_spelling(self, name: str, peer: UpstreamSetting) -> Iterator[str]:
        """Once for each value that it is given, so that the later of two assignments holds."""
        taken, given = vars(self).get("_older_spellings", {}), getattr(self, name)
        if given is None:
            return
        field = declared_fields(self)[peer.newer_name]
        try:
            value, present = checked(field, peer.translate(given)), checked(field, getattr(self, field.name))
        except ValueError as problem:
            yield f"{name}: {problem}"
            return
        defaults = (field.default, getattr(type(self), field.name, field.default))
        gives_way = peer.gives_way_to(present)
        if taken.get(name) == given:
            if present != value and not gives_way:
                setattr(self, name, None)  # or else a copy made from the fields would bring the old value back
                self._older_spellings = taken | {name: None}
            return
        if name in taken or present in (value, *defaults):
            setattr(self, field.name, value)
        elif value not in defaults and not gives_way:
            yield f"{name} is the older name of {field.name}, but they have different values. Give one."
            return
        self._older_spellings = taken | {name: given}

    def _misspellings(self) -> Iterator[str]:
        fields = {field.name for field in dataclasses.fields(self)}
        for name in vars(self):
            if name not in fields and not name.startswith("_") and (hint := suggestion(name, declared_fields(self))):
                yield f"{name!r} is not a setting of {type(self).__name__}.{hint}"


def declared_fields(settings: Any) -> dict[str, dataclasses.Field[Any]]:
    """truestep's own, of a class or an instance, also where a user's subclass has given one another default."""
    kinds = reversed((settings if isinstance(settings, type) else type(settings)).__mro__)
    every = (field for kind in kinds for field in vars(kind).get("__dataclass_fields__", {}).values())
    found: dict[str, dataclasses.Field[Any]] = {field.name: field for field in every if declaration_of(field)}
    in_force = {field.name: field for field in dataclasses.fields(settings) if field.name in found}
    return {name: field if declaration_of(field) else found[name] for name, field in in_force.items()}


def notes_on_unused(settings: Settings) -> list[str]:
    """A sentence for each given setting that cannot matter here."""
    notes = list(settings._idle())
    for name, peer in settings._upstream_settings.items():
        if (given := getattr(settings, name)) in (None, peer.default):
            continue
        if peer.is_without_effect:
            notes.append(f"{name} has no effect: {peer.reason}.")
        elif peer.newer_name and given and peer.gives_way_to(getattr(settings, peer.newer_name)):
            notes.append(f"{name} has no effect: {peer.newer_name} is set too.")
    return notes


def own_values(settings: Settings) -> dict[str, Any]:
    """What is safe to record: no field of a user's subclass, and no hub token."""
    return {name: without_token(getattr(settings, name)) for name, it in declared_fields(settings).items() if it.repr}


def without_token(value: Any) -> Any:
    return {key: part for key, part in value.items() if key != "token"} if isinstance(value, dict) else value


def changed_names(settings: Settings) -> list[str]:
    """Of the settings that are not as they would be by default."""
    fields = declared_fields(settings)
    return [
        name for name, it in own_values(settings).items() if it not in (fields[name].default, [fields[name].default])
    ]


def raise_all(problems: Iterable[str]) -> None:
    if message := "\n".join(problems):
        raise InputError(message)
