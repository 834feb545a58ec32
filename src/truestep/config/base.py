"""What all settings classes share: they refuse a name or a value that they cannot honour."""

import copy
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, ClassVar

from truestep.config.limits import check_size
from truestep.config.upstream import UpstreamSetting
from truestep.config.values import Choice, Field, checked, declarations, kinds_of
from truestep.errors import InputError, suggestion
from truestep.urls import without_passwords


class _ChecksKeywords(type):
    def __call__(cls, *positional: object, **named: object) -> Any:
        """Refuse unknown keywords and validate. It is not done in `__init__`, which `@dataclass` writes anew."""
        known = init_names(cls)
        problems = [_not_a_setting(name, cls, known) for name in named if name not in known]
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
class Settings(metaclass=_ChecksKeywords):
    _upstream_settings: ClassVar[Mapping[str, UpstreamSetting]] = {}

    def __init_subclass__(cls, **options: object) -> None:
        """Record each setting's type, and add the upstream settings as fields, since parsers take only fields."""
        super().__init_subclass__(**options)
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]  # or else `@dataclass` writes one that hides nothing
        for name, field in dict(vars(cls)).items():
            if isinstance(field, dataclasses.Field) and field in declarations:
                # `HfArgumentParser` overwrites the field's own record of its type, and refuses most wider unions.
                kinds = kinds_of(kind := cls.__annotations__[name])
                declarations[field].kind = kind
                cls.__annotations__[name] = Any if len({*kinds} - {type(None)}) > 1 and str not in kinds else kind
        for name, upstream in vars(cls).get("_upstream_settings", {}).items():
            cls.__annotations__[name] = Any
            setattr(cls, name, upstream.as_field())

    def __repr__(self) -> str:
        names = [field.name for field in dataclasses.fields(self) if field.repr]
        return f"{type(self).__qualname__}({', '.join(f'{it}={without_token(getattr(self, it))!r}' for it in names)})"

    def __post_init__(self) -> None:
        """Convert the values, which a subclass's `__post_init__` expects. Problems are raised after that has run."""
        with suppress(InputError):
            self.validate()

    def validate(self) -> None:
        """Convert each value to its field's type, or raise an `InputError` that lists every problem.

        Trainers call this again, since scripts assign to fields after construction.
        """
        for name in self._upstream_settings:
            check_size(name, getattr(self, name))
        problems, faults, fields = list(self._take_upstream_settings()), {}, declared_fields(self)
        for name, field in fields.items():
            try:
                setattr(self, name, checked(field, getattr(self, name)))
            except InputError as problem:
                faults[name] = str(problem)
        # Conflicts go into the same message, so they are looked for with the faulty values back at their defaults.
        repaired = copy.copy(self)
        vars(repaired).update({name: checked(fields[name], fields[name].default) for name in faults})
        conflicts = [it for it in repaired._conflicts() if faults.keys().isdisjoint(re.findall(r"\w+", it))]
        raise_all([*faults.values(), *problems, *self._misspellings(), *conflicts])

    def _conflicts(self) -> Iterator[str]:
        """Yield the problems between settings that are each valid."""
        return iter(())

    def _unused(self) -> Iterator[str]:
        """Yield a note on each setting that others leave without effect, where transformers lets that pass too."""
        return iter(())

    def _unused_with(self, switch: str, *names: str) -> Iterator[str]:
        if given := [name for name in changed_names(self) if name in names]:
            yield f"{', '.join(given)} has no effect with {switch}={getattr(self, switch)!r}."

    def _take_upstream_settings(self) -> Iterator[str]:
        for name, upstream in self._upstream_settings.items():
            if upstream.newer_name in self._upstream_settings:
                if getattr(self, name) is not None:
                    setattr(self, upstream.newer_name, getattr(self, name))
            elif upstream.newer_name:
                yield from self._take_older_spelling(name, upstream)
            elif upstream.refuses(getattr(self, name)):
                yield f"{name} is not supported: {upstream.reason}."  # without the value, which may be a secret

    def _take_older_spelling(self, name: str, upstream: UpstreamSetting) -> Iterator[str]:
        """Copy an older name's value to the newer name, once for each value, so that the later assignment holds."""
        taken, given = vars(self).get("_older_spellings", {}), getattr(self, name)
        if given is None:
            return
        field = declared_fields(self)[upstream.newer_name]
        try:
            value, present = checked(field, upstream.translate(given)), checked(field, getattr(self, field.name))
        except ValueError as problem:
            yield f"{name}: {problem}"
            return
        defaults = (field.default, getattr(type(self), field.name, field.default))
        gives_way = upstream.gives_way_to(present)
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
            if name not in fields and not name.startswith("_") and suggestion(name, declared_fields(self)):
                yield _not_a_setting(name, type(self), declared_fields(self))


def _not_a_setting(name: str, kind: type, known: Iterable[str]) -> str:
    return f"{name!r} is not a setting of {kind.__name__}.{suggestion(name, known)}"


def init_names(kind: type) -> list[str]:
    """Return the keywords that a dataclass's constructor takes."""
    fields = getattr(kind, "__dataclass_fields__", {})  # unlike `dataclasses.fields`, with each `InitVar`
    return [name for name, field in fields.items() if field.init and name != "_upstream_settings"]


def declared_fields(settings: Any) -> dict[str, Field]:
    """Return the fields that `setting` made for a class or an instance, also those that a user's subclass redefines."""
    kinds = reversed((settings if isinstance(settings, type) else type(settings)).__mro__)
    every = (field for kind in kinds for field in vars(kind).get("__dataclass_fields__", {}).values())
    found = {field.name: field for field in every if field in declarations}
    return {field.name: found[field.name] for field in dataclasses.fields(settings) if field.name in found}


def notes_on_unused(settings: Settings) -> list[str]:
    """Return a sentence for each given setting that has no effect."""
    notes = list(settings._unused())
    for name, upstream in settings._upstream_settings.items():
        is_derived = name in getattr(settings, "_given_before", ())
        if (given := getattr(settings, name)) in (None, upstream.default) or is_derived:
            continue
        if upstream.is_without_effect:
            notes.append(f"{name} has no effect: {upstream.reason}.")
        elif upstream.newer_name and given and upstream.gives_way_to(getattr(settings, upstream.newer_name)):
            notes.append(f"{name} has no effect: {upstream.newer_name} is set too.")
    return notes


def own_values(settings: Settings) -> dict[str, Any]:
    """Return the values that are safe to record: no field of a user's subclass, and no hub token."""
    return {name: without_token(getattr(settings, name)) for name, it in declared_fields(settings).items() if it.repr}


def without_token(value: object) -> object:
    """Return a setting's value without a hub token, and with the passwords in its URLs hidden."""
    kept = {key: part for key, part in value.items() if key != "token"} if isinstance(value, dict) else value
    return without_passwords(kept.value if isinstance(kept, Choice) else kept)


def changed_names(settings: Settings) -> list[str]:
    """Return the names of the settings that differ from their defaults."""
    defaults = {name: (field.default, [field.default]) for name, field in declared_fields(settings).items()}
    values = {name: () if it == [] and () in defaults[name] else it for name, it in own_values(settings).items()}
    return [name for name, value in values.items() if value not in defaults[name]]


def raise_all(problems: Iterable[str]) -> None:
    """Raise one `InputError` with a line for each problem, if there is any."""
    if message := "\n".join(problems):
        raise InputError(message)
