"""From flags and a YAML file to a job."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from truestep.cli.inspect import Inspect, method_of
from truestep.cli.job import Job
from truestep.cli.merge import Merge
from truestep.cli.model_flags import ModelFlags
from truestep.cli.parser import ALIASES, COMMANDS, build_parser, job_fields, names_of
from truestep.cli.report import Report
from truestep.compat.datasets import DatasetMixtureConfig
from truestep.compat.recipes import Recipe, read_recipe
from truestep.config.base import raise_all
from truestep.config.values import checked
from truestep.errors import InputError, unknown_flags


def parse(arguments: Sequence[str]) -> Job | Inspect | Merge | Report:
    flags, unknown = build_parser().parse_known_args([_with_underscores(argument) for argument in arguments])
    given = dict(vars(flags))
    if flags.command == "merge":
        return _plain_command(Merge, given, unknown, required=("model", "output_dir"))
    if flags.command == "report":
        return _plain_command(Report, given, unknown, required=(), folders=given.pop("folders"))
    if flags.command == "inspect":
        return _inspection(given, unknown)
    verifies = given.pop("command") == "verify"
    command = given.pop("method") if verifies else flags.command
    values, problems = _with_recipe(given, names_of(command))
    return _job(command, values, [*_unknown_flags(unknown, command, names_of(command)), *problems], verifies)


def _with_recipe(given: dict[str, Any], names: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The values, and what is wrong with the file."""
    recipe = read_recipe(Path(given.pop("config")), ALIASES) if "config" in given else Recipe()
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
    own = {name: values.pop(name) for name in job_fields(command) if name in values}
    own = {name: value for name, value in own.items() if value is not None}
    job_values = made(partial(_taken, own, job_fields(command).values(), required))
    lora, mixture = settings_of(ModelFlags), settings_of(DatasetMixtureConfig)
    settings = made(partial(COMMANDS[command][0], **values))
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
    sft, dpo = names_of("sft"), names_of("dpo")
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
    return unknown_flags(unknown, [f"--{name}" for name in names], f"`truestep {command}`")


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


def _with_underscores(argument: str) -> str:
    if not argument.startswith("--"):
        return argument
    name, equals, value = argument[2:].partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}"
