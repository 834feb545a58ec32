"""From flags and a YAML file to a job. The flags are made from the fields of the settings classes."""

import argparse
import dataclasses
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import truestep
from truestep.cli.inspect import Inspect, method_of
from truestep.cli.merge import Merge
from truestep.cli.model_flags import ModelFlags
from truestep.cli.report import Report
from truestep.compat.datasets import DatasetMixtureConfig
from truestep.compat.recipes import Recipe, read_recipe
from truestep.config.base import declared_fields, raise_all
from truestep.config.flags import untyped_value
from truestep.config.language_model import LanguageModelArguments
from truestep.config.lora import LoraSettings
from truestep.config.values import checked, declaration_of, kind_of, kinds_of, setting
from truestep.errors import InputError, suggestion

_COMMANDS: dict[str, tuple[type[LanguageModelArguments], str]] = {
    "sft": (truestep.SFTConfig, "Fine-tune on texts, dialogues, or prompts with completions."),
    "dpo": (truestep.DPOConfig, "Train on pairs of a chosen and a rejected answer."),
}
_VERIFY = "Compute one step whole and split, fast and plain, and print the differences. Trains and writes nothing."
_INSPECT = "Show exactly what a run would train: format, counts, lengths and examples. Loads no weights."
_MERGE = "Write an adapter and its base model as one plain model."
_REPORT = "Write one page that overlays runs, and shows which of their settings differ."
_ALIASES = {"model_name_or_path": "model", "dataset_name": "data"}
_SHOWN_FIRST = ("output_dir", "learning_rate", "num_train_epochs", "per_device_train_batch_size", "max_length")
_ABOUT_DATA = ("max_length", "columns", "encoding", "as_chat", "chat_template_path", "on_bad_row")


@dataclasses.dataclass
class Job:
    command: str
    settings: Any
    lora: ModelFlags
    mixture: DatasetMixtureConfig
    verifies: bool
    model: str = setting("", "Hub name or folder of the model. Required.")
    data: str | list[str] = setting("", "Files, folders, globs or a hub dataset to train on. Required.")
    eval_data: str | list[str] | None = setting(None, "The same to evaluate on, at least once after training.")
    eval_fraction: float | None = setting(None, "Share of `data` to hold out and evaluate on.", above=0, below=1)
    dataset_config: str | None = setting(None, "The configuration of a hub dataset.")
    dataset_train_split: str | None = setting(None, "The split of a hub or saved dataset to train on. Unset: train.")
    dataset_test_split: str | None = setting(None, "The split to evaluate on, of `eval_data` or else of `data`.")
    dataset_streaming: bool = setting(False, "Read a hub dataset as the steps reach it. Needs `max_steps`.")
    ref_model: str | None = setting(None, "Hub name or folder of the reference. Unset: the model as it starts.")


def parse(arguments: Sequence[str]) -> Job | Inspect | Merge | Report:
    flags, unknown = _parser().parse_known_args([_with_underscores(argument) for argument in arguments])
    given = dict(vars(flags))
    if flags.command == "merge":
        return _plain_command(Merge, given, unknown, required=("model", "output_dir"))
    if flags.command == "report":
        return _plain_command(Report, given, unknown, required=(), folders=given.pop("folders"))
    if flags.command == "inspect":
        return _inspection(given, unknown)
    verifies = given.pop("command") == "verify"
    command = given.pop("method") if verifies else flags.command
    values, problems = _with_recipe(given, _names(command))
    return _job(command, values, [*_unknown_flags(unknown, command, _names(command)), *problems], verifies)


def _names(command: str) -> list[str]:
    kinds = (ModelFlags, DatasetMixtureConfig, _COMMANDS[command][0])
    return [*_job_fields(command), *(field.name for kind in kinds for field in dataclasses.fields(kind))]


def _with_recipe(given: dict[str, Any], names: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The values, and what is wrong with the file."""
    recipe = read_recipe(Path(given.pop("config")), _ALIASES) if "config" in given else Recipe()
    problems = [*recipe.take_unknown(names), *recipe.problems]
    return recipe.values | given, problems


def _job(command: str, values: dict[str, Any], problems: Sequence[str] = (), verifies: bool = False) -> Job:
    """Raises the problems that it is given together with all that it finds."""
    values, found = dict(values), []

    def made(make: Callable[[], Any]) -> Any:
        try:
            return make()
        except InputError as error:
            found.append(str(error))

    def settings_of(kind: Any) -> Any:
        names = [field.name for field in dataclasses.fields(kind)]
        return made(partial(kind, **{name: values.pop(name) for name in names if name in values}))

    required = () if problems else ("model",) if values.get("datasets") else ("model", "data")  # one may be misspelt
    own = {name: values.pop(name) for name in _job_fields(command) if name in values}
    own = {name: value for name, value in own.items() if value is not None}
    job_values = made(partial(_taken, own, _job_fields(command).values(), required))
    lora, mixture = settings_of(ModelFlags), settings_of(DatasetMixtureConfig)
    settings = made(partial(_COMMANDS[command][0], **values))
    if settings and lora:
        settings.model_init_kwargs = made(partial(lora.added_to, settings.model_init_kwargs))
    job = Job(command, settings, lora, mixture, verifies, **job_values or {})
    raise_all([*problems, *found, *(_data_conflicts(job) if mixture else ())])
    return job


def _data_conflicts(job: Job) -> Iterator[str]:
    if job.eval_fraction and (job.eval_data or job.dataset_test_split):
        yield f"Give either --{'eval_data' if job.eval_data else 'dataset_test_split'} or --eval_fraction, not both."
    if not job.mixture.datasets:
        if job.mixture.streaming or job.mixture.test_split_size:
            yield "streaming and test_split_size need `datasets`. For --data, set dataset_streaming or eval_fraction."
        return
    others = {
        "data": job.data,
        "dataset_config": job.dataset_config,
        "dataset_streaming": job.dataset_streaming,
        "dataset_train_split": job.dataset_train_split not in (None, "train"),
        "dataset_test_split": job.dataset_test_split not in (None, "test") and not job.eval_data,
    }
    if given := [name for name, value in others.items() if value]:
        yield f"{', '.join(given)} cannot be used with `datasets`, where each entry says what to read."
    if job.mixture.test_split_size and (job.eval_data or job.eval_fraction):
        yield "Give one of test_split_size, eval_data and eval_fraction."


def _inspection(given: dict[str, Any], unknown: list[str]) -> Inspect:
    """It takes the flags of both methods, so that a training command can be inspected as it stands."""
    own_fields = [field for field in dataclasses.fields(Inspect) if field.metadata]
    sft, dpo = _names("sft"), _names("dpo")
    _refuse_unknown(unknown, given.pop("command"), [*sft, *dpo, *(field.name for field in own_fields)])
    method, own = given.pop("method", None), _taken(given, own_fields, required=())
    if own.get("json") and "examples" in own:
        raise InputError("--examples has no effect with --json, which prints them all.")
    values, problems = _with_recipe(given, [*sft, *dpo])
    raise_all(problems)
    method = method or method_of(set(values), set(sft) - set(dpo), set(dpo) - set(sft))
    return Inspect(lambda command: _job(command, values), method, **own)


def _plain_command(
    kind: Any, given: dict[str, Any], unknown: list[str], required: Sequence[str], **positional: Any
) -> Any:
    _refuse_unknown(unknown, given.pop("command"), [field.name for field in dataclasses.fields(kind)])
    return kind(**positional, **_taken(given, dataclasses.fields(kind), required))


def _refuse_unknown(unknown: list[str], command: str, names: Sequence[str]) -> None:
    raise_all(_unknown_flags(unknown, command, names))


def _unknown_flags(unknown: list[str], command: str, names: Sequence[str]) -> Iterator[str]:
    for flag in [it.partition("=")[0] for it in unknown if it.startswith("--")] or unknown[:1]:
        yield f"{flag} is not a flag of `truestep {command}`.{suggestion(flag, [f'--{n}' for n in names])}"


def _taken(values: dict[str, Any], fields: Iterable[dataclasses.Field[Any]], required: Sequence[str]) -> dict[str, Any]:
    """Those of the fields, converted, and removed from `values`."""
    missing = [f"--{name}" for name in required if not values.get(name)]
    taken, problems = {}, [f"{' and '.join(missing)} must be given."] if missing else []
    for field in (field for field in fields if field.name in values):
        try:
            taken[field.name] = checked(field, values.pop(field.name))
        except ValueError as problem:
            problems.append(str(problem))
    raise_all(problems)
    return taken


def _job_fields(command: str) -> dict[str, dataclasses.Field[Any]]:
    fields = {field.name: field for field in dataclasses.fields(Job) if field.metadata}
    return {name: field for name, field in fields.items() if name != "ref_model" or command == "dpo"}


def _with_underscores(argument: str) -> str:
    if not argument.startswith("--"):
        return argument
    name, equals, value = argument[2:].partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


class _Sources(argparse.Action):
    """A flag that is given again adds files. One name stays text."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        earlier = getattr(namespace, self.dest, [])
        names = [*([earlier] if isinstance(earlier, str) else earlier), *values]
        setattr(namespace, self.dest, names[0] if len(names) == 1 else names)


def _parser() -> argparse.ArgumentParser:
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
    for name, (config_class, summary) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary} Flags take _ or -, and override the --config file.",
            usage="%(prog)s --model NAME --data FILE --output_dir DIR [--config run.yaml] [--any_setting VALUE]",
            prog=f"{parent} {name}",
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        first, lora, further = map(command.add_argument_group, ("main settings", "LoRA", "further settings"))
        for field in declared_fields(ModelFlags).values():
            _add_flag(lora if hasattr(LoraSettings, field.name) else further, field)
        for field in _job_fields(name).values():
            _add_flag(first, field)
        first.add_argument("--config", metavar="FILE", help="YAML file with any of these settings.")
        for field in (*declared_fields(DatasetMixtureConfig).values(), *declared_fields(config_class).values()):
            _add_flag(first if field.name in (*_SHOWN_FIRST, *_ABOUT_DATA) else further, field)
        for peer in (*ModelFlags.peer_settings, *config_class.peer_settings):
            command.add_argument(f"--{peer}", nargs="?", const=True, type=untyped_value, help=argparse.SUPPRESS)


def _add_inspect(commands: Any) -> None:
    command = commands.add_parser(
        "inspect",
        help=_INSPECT,
        description=f"{_INSPECT} It also takes every flag of `truestep sft` and `truestep dpo`.",
        usage="%(prog)s [sft|dpo] --model NAME --data FILE [--columns prompt=Q,completion=A] [--json]",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    command.add_argument("method", nargs="?", choices=list(_COMMANDS), default=None, help="Unset: dpo, for pairs.")
    command.add_argument("--config", metavar="FILE", help="YAML file with the settings of a run.")
    kinds = (Job, Inspect, ModelFlags, DatasetMixtureConfig, *(config_class for config_class, _ in _COMMANDS.values()))
    fields = {field.name: field for kind in kinds for field in dataclasses.fields(kind) if declaration_of(field)}
    shown = {*_job_fields("sft"), "json", "examples", *_ABOUT_DATA}
    for field in fields.values():
        _add_flag(command, field, is_hidden=field.name not in shown)
    for peer in {*_names("sft"), *_names("dpo")} - fields.keys():
        command.add_argument(f"--{peer}", nargs="?", const=True, type=untyped_value, help=argparse.SUPPRESS)


def _add_flag(group: Any, field: dataclasses.Field[Any], *, is_hidden: bool = False) -> None:
    """Values stay text here; the settings class converts them, as it does those of a YAML file."""
    spellings = [f"--{name}" for name in (field.name, *(a for a, name in _ALIASES.items() if name == field.name))]
    kind = kinds_of(kind_of(field))[0]
    default = "" if field.default in (None, "") else f" Default: {field.default}."
    item = kinds_of(typing.get_args(kind)[0])[0] if typing.get_origin(kind) is list else kind
    choices = f" One of: {', '.join(typing.get_args(item))}." if typing.get_origin(item) is typing.Literal else ""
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
