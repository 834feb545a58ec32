"""The flags and the help, made from the fields of the settings classes."""

import argparse
import dataclasses
import typing
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import truestep
from truestep.cli.inspect import Inspect
from truestep.cli.job import Job
from truestep.cli.merge import Merge
from truestep.cli.model_flags import ModelFlags
from truestep.cli.report import Report
from truestep.compat.datasets import DatasetMixtureConfig
from truestep.config.base import declared_fields
from truestep.config.flags import untyped_value
from truestep.config.language_model import LanguageModelArguments
from truestep.config.lora import LoraSettings
from truestep.config.training import RunArguments, TrainingArguments, by_topic
from truestep.config.values import choices_of, declaration_of, kind_of, kinds_of
from truestep.errors import InputError

COMMANDS: dict[str, tuple[type[LanguageModelArguments], str]] = {
    "sft": (truestep.SFTConfig, "Fine-tune on texts, dialogues, or prompts with completions."),
    "dpo": (truestep.DPOConfig, "Train on pairs of a chosen and a rejected answer."),
}
_VERIFY = "Compute one step whole and split, fast and plain, and print the differences. Trains and writes nothing."
_INSPECT = "Show exactly what a run would train: format, counts, lengths and examples. Loads no weights."
_MERGE = "Write an adapter and its base model as one plain model."
_REPORT = "Write one page that overlays runs, and shows which of their settings differ."
ALIASES = {"model_name_or_path": "model", "dataset_name": "data"}
_SHOWN_FIRST = (
    *("model", "data", "output_dir", "eval_fraction", "learning_rate", "num_train_epochs"),
    *("per_device_train_batch_size", "global_batch_size", "max_length", "beta", "use_peft", "resume_from_checkpoint"),
)
_ABOUT_DATA = ("max_length", "truncation_mode", "columns", "encoding", "as_chat", "chat_template_path", "on_bad_row")


def names_of(command: str) -> list[str]:
    kinds = (ModelFlags, DatasetMixtureConfig, COMMANDS[command][0])
    return [*job_fields(command), *(field.name for kind in kinds for field in dataclasses.fields(kind))]


def job_fields(command: str) -> dict[str, dataclasses.Field[Any]]:
    fields = {field.name: field for field in dataclasses.fields(Job) if field.metadata}
    return {name: field for name, field in fields.items() if name != "ref_model" or command == "dpo"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


class _Sources(argparse.Action):
    """A flag that is given again adds files. One name stays text."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        earlier = getattr(namespace, self.dest, [])
        names = [*([earlier] if isinstance(earlier, str) else earlier), *values]
        setattr(namespace, self.dest, names[0] if len(names) == 1 else names)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="truestep", description=truestep.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"truestep {truestep.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_training_commands(commands, "truestep")
    verify = commands.add_parser("verify", help=_VERIFY, description=_VERIFY, allow_abbrev=False)
    _add_training_commands(verify.add_subparsers(dest="method", required=True), "truestep verify")
    _add_inspect(commands)
    merge = commands.add_parser(
        "merge", help=_MERGE, description=_MERGE, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    for field in dataclasses.fields(Merge):
        _add_flag(merge, field)
    report = commands.add_parser(
        "report", help=_REPORT, description=_REPORT, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    report.add_argument("folders", nargs="+", metavar="DIR", help="The output_dir of a run.")
    _add_flag(report, dataclasses.fields(Report)[-1])
    return parser


def _add_training_commands(commands: Any, parent: str) -> None:
    for name, (config_class, summary) in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary} Flags take _ or -, and override the --config file.",
            usage="%(prog)s --model NAME --data FILE --output_dir DIR [--config run.yaml] [--any_setting VALUE]",
            prog=f"{parent} {name}",
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        shown = _with_main_settings(command, name)
        for topic, fields in _topics(name).items():
            group = command.add_argument_group(topic)
            for field in (field for field in fields if field.name not in shown):
                _add_flag(group, field)
        for peer in (*ModelFlags._upstream_settings, *config_class._upstream_settings):
            command.add_argument(f"--{peer}", nargs="?", const=True, type=untyped_value, help=argparse.SUPPRESS)


def _with_main_settings(command: argparse.ArgumentParser, name: str) -> Sequence[str]:
    fields = {field.name: field for fields in _topics(name).values() for field in fields}
    group = command.add_argument_group("main settings")
    for setting in (shown := [it for it in _SHOWN_FIRST if it in fields]):
        _add_flag(group, fields[setting])
    group.add_argument("--config", metavar="FILE", help="YAML file with any of the settings.")
    return shown


def _topics(command: str) -> dict[str, list[dataclasses.Field[Any]]]:
    own, model = declared_fields(COMMANDS[command][0]), declared_fields(ModelFlags)
    job, mixture = job_fields(command), declared_fields(DatasetMixtureConfig)
    left = own | model | job | mixture

    def taken(names: Iterable[str]) -> list[dataclasses.Field[Any]]:
        return [left.pop(name) for name in list(names) if name in left]

    of_any_run = {topic: taken(names) for topic, names in by_topic(declared_fields(RunArguments).values()).items()}
    of_collated = {"predictions and padded batches": taken(declared_fields(TrainingArguments))}
    return {
        "data": taken([*(name for name in job if not name.endswith("model")), *_ABOUT_DATA, *mixture]),
        "LoRA and quantised weights": taken(declared_fields(LoraSettings)),
        "model": taken([*job, *model, "model_init_kwargs", "trust_remote_code"]),
        command.upper(): taken(left),
        **of_any_run,
        **of_collated,
    }


def _add_inspect(commands: Any) -> None:
    command = commands.add_parser(
        "inspect",
        help=_INSPECT,
        description=f"{_INSPECT} It also takes every flag of `truestep sft` and `truestep dpo`.",
        usage="%(prog)s [sft|dpo] --model NAME --data FILE [--columns prompt=Q,completion=A] [--json]",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    command.add_argument("method", nargs="?", choices=list(COMMANDS), default=None, help="Unset: dpo, for pairs.")
    command.add_argument("--config", metavar="FILE", help="YAML file with the settings of a run.")
    kinds = (Job, Inspect, ModelFlags, DatasetMixtureConfig, *(config_class for config_class, _ in COMMANDS.values()))
    fields = {field.name: field for kind in kinds for field in dataclasses.fields(kind) if declaration_of(field)}
    shown = {*job_fields("sft"), "json", "examples", *_ABOUT_DATA}
    for field in fields.values():
        _add_flag(command, field, is_hidden=field.name not in shown)
    for peer in {*names_of("sft"), *names_of("dpo")} - fields.keys():
        command.add_argument(f"--{peer}", nargs="?", const=True, type=untyped_value, help=argparse.SUPPRESS)


def _add_flag(group: Any, field: dataclasses.Field[Any], *, is_hidden: bool = False) -> None:
    """Values stay text here; the settings class converts them, as it does those of a YAML file."""
    spellings = [f"--{name}" for name in (field.name, *(a for a, name in ALIASES.items() if name == field.name))]
    kind = kinds_of(kind_of(field))[0]
    default = "" if field.default in (None, "") else f" Default: {field.default}."
    item = kinds_of(typing.get_args(kind)[0])[0] if typing.get_origin(kind) is list else kind
    choices = f" One of: {', '.join(names)}." if (names := list(choices_of(kind_of(field)))) else ""
    help = argparse.SUPPRESS if is_hidden else f"{field.metadata['help']}{choices}{default}".replace("%", "%%")
    if field.name in ("data", "eval_data"):
        group.add_argument(*spellings, nargs="+", metavar="FILE", action=_Sources, help=help)
    elif kind is bool:
        group.add_argument(*spellings, nargs="?", const=True, metavar="true|false", help=help)
        group.add_argument(f"--no_{field.name}", dest=field.name, action="store_false", help=argparse.SUPPRESS)
    elif typing.get_origin(kind) is list:
        group.add_argument(*spellings, nargs="+", metavar="X" if item is float else "NAME", help=help)
    else:
        metavar = {int: "N", float: "X", dict: "JSON"}.get(typing.get_origin(kind) or kind, "NAME")
        group.add_argument(*spellings, metavar=metavar, help=help)
