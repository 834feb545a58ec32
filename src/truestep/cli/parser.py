"""The flags and the help, made from the fields of the settings classes.

This is plain argparse, because importing `HfArgumentParser` takes longer than `--help` may. Both read with `Flag`.
"""

import argparse
import dataclasses
from collections.abc import Iterable
from functools import partial
from typing import Any, NoReturn, get_args, get_origin

import truestep
from truestep.cli.inspect import Inspect
from truestep.cli.job import Job, ModelFlags
from truestep.cli.methods import METHODS
from truestep.cli.plan import Planning
from truestep.cli.report import Report
from truestep.cli.tools import TOOLS
from truestep.compat.datasets import DatasetMixtureConfig
from truestep.config.base import declared_fields
from truestep.config.lora import LoraSettings
from truestep.config.training import RunArguments, TrainingArguments, by_topic
from truestep.config.values import Field, Flag, choices_of, declarations, kind_of, kinds_of
from truestep.errors import InputError

_SUMMARIES = {
    **{name: method.summary for name, method in METHODS.items()},
    "plan": "Say whether a run fits, how long it takes, and what to change. Trains nothing and writes no run.",
    "verify": "Compute one step whole and split, fast and plain, and print the differences. Trains and writes nothing.",
    "inspect": "Show exactly what a run would train: format, counts, lengths and examples. Loads no weights.",
    **{name: tool.summary for name, tool in TOOLS.items()},
    "report": "Write one page that overlays runs, and shows which of their settings differ.",
}
_CLASSES: dict[str, tuple[type, ...]] = {
    **{name: (Job, ModelFlags, DatasetMixtureConfig, method.config) for name, method in METHODS.items()},
    # DPO's come last and so win, since its loss_type is a list, which can hold any other's one name.
    "inspect": (
        Job,
        Inspect,
        ModelFlags,
        DatasetMixtureConfig,
        *(it.config for it in METHODS.values()),
        truestep.DPOConfig,
    ),
    **{name: (tool.flags,) for name, tool in TOOLS.items()},
    "report": (Report,),
}
ALIASES = {"model_name_or_path": "model", "dataset_name": "data", "teacher_model": "teacher_model_name_or_path"}
_OF_REWARDS = ("reward_funcs", "reward_model_name_or_path")
_SHOWN_FIRST = (
    *(
        "model",
        "teacher_model_name_or_path",
        *_OF_REWARDS,
        "data",
        "output_dir",
        "eval_fraction",
        "learning_rate",
        "num_train_epochs",
    ),
    *("per_device_train_batch_size", "global_batch_size", "num_generations", "max_completion_length", "max_length"),
    *("beta", "use_peft", "nproc_per_node", "resume_from_checkpoint"),
)
_ABOUT_DATA = ("max_length", "truncation_mode", "columns", "encoding", "as_chat", "chat_template_path", "on_bad_row")
_NOT_ABOUT_DATA = ("ref_model", "nproc_per_node", *_OF_REWARDS)
_METAVARS: dict[object, str] = {bool: "true|false", int: "N", float: "X", dict: "JSON"}


def flags_of(command: str) -> dict[str, Field]:
    """Return the fields that a command has flags for. Of two with one name, ours wins over an upstream setting."""
    fields = [field for kind in _CLASSES[command] for field in dataclasses.fields(kind) if field.metadata]
    flags = {field.name: field for field in fields} | {field.name: field for field in fields if field in declarations}
    if command in METHODS and not METHODS[command].has_reference:
        del flags["ref_model"]
    if command in METHODS and not METHODS[command].has_rewards:
        flags = {name: field for name, field in flags.items() if name not in _OF_REWARDS}
    return flags


class _Parser(argparse.ArgumentParser):
    """Records only the flags that are given, so that a recipe can fill in the rest, and raises its mistakes."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="truestep", description=truestep.__doc__)
    parser.add_argument("--version", action="version", version=f"truestep {truestep.__version__}")
    commands = _add_commands(parser, "command", _SUMMARIES)
    plans, verifications = (_add_commands(commands[it], "method", METHODS) for it in ("plan", "verify"))
    for command in plans.values():
        command.description = _SUMMARIES["plan"]
        _add_flags(command.add_argument_group("the plan"), declared_fields(Planning).values())
    for name, command in (*commands.items(), *plans.items(), *verifications.items()):
        if name in METHODS:
            _add_training_flags(command, name)
    for command in plans.values():
        command.usage = str(command.usage).replace("--output_dir DIR", "[--device NAME] [--json]")
    _add_inspect_flags(commands["inspect"])
    commands["report"].add_argument("folders", nargs="+", metavar="DIR", help="The output_dir of a run.")
    for name in (*TOOLS, "report"):
        _add_flags(commands[name], flags_of(name).values())
    return parser


def _add_commands(parser: _Parser, dest: str, names: Iterable[str]) -> dict[str, _Parser]:
    commands = parser.add_subparsers(dest=dest, required=True)
    return {name: commands.add_parser(name, help=_SUMMARIES[name], description=_SUMMARIES[name]) for name in names}


def _add_training_flags(command: _Parser, method: str) -> None:
    command.description = f"{command.description} Flags take _ or -, and override the --config file."
    left, job = flags_of(method), declared_fields(Job)
    models = "--model NAME --teacher_model NAME" if ALIASES["teacher_model"] in left else "--model NAME"
    models += " --reward_funcs FILE.py:NAME" * METHODS[method].has_rewards
    command.usage = f"%(prog)s {models} --data FILE --output_dir DIR [--config run.yaml] [--any_setting VALUE]"

    def taken(names: Iterable[str]) -> list[Field]:
        return [left.pop(name) for name in list(names) if name in left and left[name] in declarations]

    _add_flags(main := command.add_argument_group("main settings"), taken(_SHOWN_FIRST))
    main.add_argument("--config", metavar="FILE", help="YAML file with any of the settings.")
    general = {topic: taken(names) for topic, names in by_topic(declared_fields(RunArguments).values()).items()}
    general["predictions and padded batches"] = taken(declared_fields(TrainingArguments))
    of_data = [name for name in job if not name.endswith("model")]
    topics = {
        "data": taken([*of_data, *_ABOUT_DATA, *declared_fields(DatasetMixtureConfig)]),
        "LoRA and quantised weights": taken(declared_fields(LoraSettings)),
        "model": taken([*job, *declared_fields(ModelFlags), "model_init_kwargs", "trust_remote_code"]),
        f"for {METHODS[method].title}": taken(left),
    }
    for topic, fields in (topics | general).items():
        _add_flags(command.add_argument_group(topic), fields)
    _add_flags(command, left.values(), is_hidden=True)


def _add_inspect_flags(command: _Parser) -> None:
    command.description = f"{command.description} It also takes every flag of the commands that train."
    command.usage = (
        f"%(prog)s [{'|'.join(METHODS)}] --model NAME --data FILE [--columns prompt=Q,completion=A] [--json]"
    )
    command.add_argument(
        "method",
        nargs="?",
        choices=list(METHODS),
        default=None,
        help="Unset: sft, or dpo for pairs, or grpo for prompts.",
    )
    command.add_argument("--config", metavar="FILE", help="YAML file with the settings of a run.")
    shown = {*declared_fields(Job), *declared_fields(Inspect), *_ABOUT_DATA} - set(_NOT_ABOUT_DATA)
    for name, field in flags_of("inspect").items():
        _add_flags(command, [field], is_hidden=name not in shown)


def _add_flags(group: argparse._ActionsContainer, fields: Iterable[Field], *, is_hidden: bool = False) -> None:
    for field in fields:
        spellings = [f"--{name}" for name in (field.name, *(a for a, name in ALIASES.items() if name == field.name))]
        help = argparse.SUPPRESS if is_hidden else _help(field)
        if field.name in ("data", "eval_data", "reward_funcs"):  # given again, these add to the list
            metavar = "FILE" if field.name.endswith("data") else "NAME"
            group.add_argument(*spellings, nargs="+", metavar=metavar, action="extend", help=help)
            continue
        kind = kinds_of(kind_of(field))[0] if field in declarations else str
        item = get_args(kind)[0] if get_origin(kind) is list else get_origin(kind) or kind
        action: Any = partial(Flag, field)
        flag = group.add_argument(*spellings, action=action, metavar=_METAVARS.get(item, "NAME"), help=help)
        flag.default = argparse.SUPPRESS
        if kind is bool:
            group.add_argument(f"--no_{field.name}", dest=field.name, action="store_false", help=argparse.SUPPRESS)


def _help(field: Field) -> str:
    choices = f" One of: {', '.join(names)}." if (names := list(choices_of(kind_of(field)))) else ""
    default = "" if field.default in (None, "") else f" Default: {field.default}."
    return f"{field.metadata['help']}{choices}{default}".replace("%", "%%")
