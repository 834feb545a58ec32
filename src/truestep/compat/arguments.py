"""Older ways to call a trainer's constructor, which tutorials still show."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from typing import Any, TypeVar, cast

from truestep.config.base import changed_names, declared_fields
from truestep.config.training import RunArguments, TrainingArguments
from truestep.errors import InputError

Constructor = TypeVar("Constructor", bound=Callable[..., None])

# Those that TRL's trainers once took themselves.
ONCE_ARGUMENTS = (
    *("max_seq_length", "max_length", "max_prompt_length", "dataset_text_field", "dataset_kwargs", "packing"),
    *("dataset_num_proc", "neftune_noise_alpha", "model_init_kwargs", "beta", "loss_type", "label_smoothing"),
)


def takes_older_arguments(constructor: Constructor) -> Constructor:
    """Let a trainer's constructor take `tokenizer`, settings as keywords, and plain `TrainingArguments` for its own."""
    signature = inspect.signature(constructor)

    @wraps(constructor)
    def called(trainer: Any, /, *positional: object, **named: object) -> None:
        config_class = trainer._config_class
        settings = [it for it in ONCE_ARGUMENTS if hasattr(config_class, it) and config_class is not TrainingArguments]
        tokenizer = named.pop("tokenizer", None)
        older = {name: it for name in settings if (it := named.pop(name, None)) is not None}
        call = signature.bind(trainer, *positional, **named)
        given = call.arguments
        if tokenizer is not None:
            if given.get("processing_class") is not None:
                raise InputError("tokenizer is the older name of processing_class. Pass one.")
            given["processing_class"] = tokenizer
        args: Any = given.get("args")
        is_other = isinstance(args, TrainingArguments) and not isinstance(args, config_class)
        if is_other and declared_fields(args).keys() == declared_fields(TrainingArguments).keys():
            args = given["args"] = _as(config_class, args)
        if older and args is None:
            args = given["args"] = config_class()
        if older and isinstance(args, config_class):
            given["args"] = copy.copy(args)  # or else they would reach the caller's next trainer
            vars(given["args"]).update(older)
        constructor(*call.args, **call.kwargs)

    return cast(Constructor, called)


def _as(config_class: type[RunArguments], args: TrainingArguments) -> RunArguments:
    """Convert plain arguments to `config_class`, which refuses any changed setting that it does not have."""
    args.validate()
    names = {*declared_fields(RunArguments), *changed_names(args)}
    names |= {name for name, it in RunArguments._upstream_settings.items() if not it.newer_name}
    settings = config_class(**{name: getattr(args, name) for name in names})
    known = {field.name for field in fields(args)}  # any other attribute may be a misspelling, to be refused
    vars(settings).update({name: it for name, it in vars(args).items() if name not in known and name[0] != "_"})
    return settings
