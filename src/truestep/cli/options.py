"""From flags and a YAML file to a job."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, get_args

from truestep.cli.inspect import Inspect, method_of
from truestep.cli.job import Job, ModelFlags
from truestep.cli.methods import METHODS
from truestep.cli.parser import ALIASES, build_parser, flags_of
from truestep.cli.plan import Planning
from truestep.cli.report import Report
from truestep.cli.tools import TOOLS, Command
from truestep.compat.datasets import DatasetMixtureConfig
from truestep.compat.recipes import read_recipe
from truestep.config.base import declared_fields, init_names, raise_all
from truestep.config.losses import LossName
from truestep.config.values import checked, choices_of, kind_of
from truestep.distributed.launch import current_launch, planning_for
from truestep.distributed.starting import check_is_not_launched, gpu_count
from truestep.errors import InputError, attempt, unknown_flags

_SIZES_OF_A_STEP = (
    *("global_batch_size", "per_device_train_batch_size", "gradient_accumulation_steps"),
    "steps_per_generation",
)


def parse(arguments: Sequence[str]) -> Command:
    """Turn a command line into the command that it asks for, or raise an `InputError` with all its mistakes."""
    flags, unknown = build_parser().parse_known_args([_with_underscores(argument) for argument in arguments])
    given = vars(flags)
    verifies, plans = (command := given.pop("command")) == "verify", command == "plan"
    command = given.pop("method") if verifies or plans else command
    for name in (
        "data",
        "eval_data",
        "loss_type",
    ):  # `inspect` reads DPO's list of losses, but the others take one name
        if isinstance(value := given.get(name), list) and len(value) == 1:
            given[name] = value[0]
    known = [f"--{name}" for name in (*flags_of(command), *(declared_fields(Planning) if plans else ()))]
    problems = list(unknown_flags(unknown, known, f"`truestep {'plan ' * plans}{command}`"))
    if command in METHODS:
        own = attempt(problems, _taken, Planning, given) or {}
        values = _with_recipe(given, flags_of(command), problems)
        if plans and values.get("nproc_per_node") == "auto" and own.get("device") not in (None, "cpu", "cuda"):
            problems.append("nproc_per_node=auto counts the GPUs that are here. With --device, give a number.")
        job = _job(command, values, problems, verifies, needs_rewards=METHODS[command].has_rewards)
        return Planning(job, **own) if plans else job
    raise_all(problems)
    if command == "inspect":
        return _inspection(given)
    if command == "report":
        return Report(**given)
    tool = TOOLS[command]
    return tool.flags(**_taken(tool.flags, given, tool.required))


def _with_recipe(given: dict[str, Any], names: Collection[str], problems: list[str]) -> dict[str, Any]:
    """Fill in what the flags leave open from the `--config` file, and add its mistakes to `problems`."""
    recipe = read_recipe(given.pop("config", None), names, ALIASES)
    problems += recipe.unknown + recipe.problems
    return {name: value for name, value in recipe.values.items() if name in names} | given


def _job(
    command: str, values: dict[str, Any], problems: list[str], verifies: bool = False, *, needs_rewards: bool = False
) -> Job:
    """Build a job, or raise `problems` together with all that are found in the values."""

    def built(kind: type, names: Collection[str]) -> Any:
        return attempt(problems, kind, **{name: values.pop(name) for name in list(values) if name in names})

    required = [] if problems else ["model"] if values.get("datasets") else ["model", "data"]  # one may be misspelt
    if required and needs_rewards and not values.get("reward_model_name_or_path"):
        required.append("reward_funcs")
    of_job = [name for name in declared_fields(Job) if name in flags_of(command)]
    own = {name: value for name in of_job if (value := values.pop(name, None)) is not None}
    job_values = attempt(problems, _taken, Job, own, required) or {}
    lora, mixture = (built(kind, init_names(kind)) for kind in (ModelFlags, DatasetMixtureConfig))
    count = attempt(problems, _process_count, job_values.get("nproc_per_node"), values) or 1
    config = METHODS[command].config
    if "nproc_per_node" in job_values and count > 1 and all(values.get(it) is None for it in _SIZES_OF_A_STEP):
        values["global_batch_size"] = config.per_device_train_batch_size  # as on one process
    with planning_for(count):
        settings = built(config, values)
    if settings and lora:
        settings.model_init_kwargs = attempt(problems, lora.added_to, settings.model_init_kwargs)
    job = Job(command, settings, lora, mixture, verifies, count, **job_values)
    raise_all([*problems, *(_data_conflicts(job) if mixture else ())])
    return job


def _process_count(asked: int | str | None, values: dict[str, Any]) -> int:
    if asked is None:
        return current_launch().size
    check_is_not_launched()
    if isinstance(asked, int):
        return asked
    return gpu_count(use_cpu=values.get("use_cpu") is True) or 1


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


def _inspection(given: dict[str, Any]) -> Inspect:
    """Build `inspect`, which takes the flags of all methods so that a training command is inspected as it stands."""
    method, own = given.pop("method", None), _taken(Inspect, given)
    if own.get("json") and "examples" in own:
        raise InputError("--examples has no effect with --json, which prints them all.")
    takes = {name: set(flags_of(name)) for name in METHODS}
    problems: list[str] = []
    values = _with_recipe(given, set().union(*takes.values()), problems)
    raise_all(problems)
    if isinstance(loss := values.get("loss_type"), list) or loss in get_args(LossName):
        takes["sft"].discard("loss_type")
    elif owner := next((it for it in ("kto", "grpo") if loss in _losses_of(it)), None):
        for other in takes.keys() - {owner}:
            takes[other].discard("loss_type")
    method = method or method_of(set(values), takes)
    return Inspect(lambda command: _job(command, dict(values), []), method, **own)


def _losses_of(command: str) -> list[str]:
    return list(choices_of(kind_of(flags_of(command)["loss_type"])))


def _taken(kind: type, values: dict[str, Any], required: Sequence[str] = ()) -> dict[str, Any]:
    """Take a plain dataclass's settings out of `values`, and return them converted."""
    missing = [f"--{name}" for name in required if not values.get(name)]
    problems = [f"{' and '.join(missing)} must be given."] if missing else []
    fields = [field for name, field in declared_fields(kind).items() if name in values]
    taken = {field.name: attempt(problems, checked, field, values.pop(field.name)) for field in fields}
    raise_all(problems)
    return taken


def _with_underscores(argument: str) -> str:
    name, equals, value = argument[2:].partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}" if argument.startswith("--") else argument
