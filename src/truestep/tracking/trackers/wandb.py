"""Weights & Biases: in the user's run if there is one, and otherwise in a run that truestep opens and finishes."""

import inspect
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakSet

from torch import nn

from truestep.config.training import RunArguments
from truestep.errors import InputError, library, one_line, suggestion
from truestep.models.modes import overriding
from truestep.tracking.secrets import command_line, hidden
from truestep.tracking.trackers.base import Tracker, by_section

log = logging.getLogger(__name__)

_AXIS = "train/global_step"
_SUMMARY = ("train_runtime", *(f"train_{it}_per_second" for it in ("samples", "steps", "tokens")), "train_loss")
_SHOWN_OPTIONS = ("name", "notes", "tags", "group", "job_type", "config")
_SECONDS_TO_UPLOAD, _SECONDS_TO_UPLOAD_A_MODEL = 60, 3600
_opened_here: WeakSet[Any] = WeakSet()


def users_run() -> Any:
    run = getattr(sys.modules.get("wandb"), "run", None)
    return None if run is None or run in _opened_here else run


def is_a_run(value: object) -> bool:
    return type(value).__module__.startswith("wandb.")


class WandB(Tracker):
    name = "wandb"

    def __init__(self, args: RunArguments, given_run: Any = None) -> None:
        self._wandb, self._args = library("wandb", "Logging to W&B"), args
        self._run = given_run or users_run()
        self._options = dict(args.wandb_init_kwargs or {})
        if args._trial_name:
            self._run, self._options = None, self._options_of_a_trial()
        self._watches = _choice("WANDB_WATCH", ("gradients", "parameters", "all"))
        self._logs_model = logged_models()
        self._written: dict[str, Any] = {}
        self._defined: set[str] = set()
        known = inspect.signature(self._wandb.init).parameters
        for name in self._options.keys() - known:
            raise InputError(f"wandb_init_kwargs: `wandb.init` takes no {name!r}.{suggestion(name, known)}")
        if self._run is None:
            self._require_a_login()

    @property
    def is_in_a_sweep(self) -> bool:
        return bool(self._run.sweep_id if self._run else os.environ.get("WANDB_SWEEP_ID"))

    @property
    def swept_values(self) -> dict[str, Any]:
        return {name: value for name, value in self._run.config.items() if name not in self._options.get("config", ())}

    def open(self, run_id: str | None) -> str | None:
        if self._run is None:
            self._run = self._own_run(run_id)
        elif self._options:
            log.warning("wandb_init_kwargs has no effect: the W&B run is your own.")
        return self._run.id

    def start(self, config: Mapping[str, Any]) -> None:
        """Update the run's config. A key that the user or a sweep has set stays, and ours goes under `truestep`."""
        flat = {**config["settings"], **{name: part for name, part in config.items() if name != "settings"}}
        is_resumed = self._run in _opened_here and self._run.resumed and not self._run.sweep_id
        theirs = set(self._options.get("config", ()) if is_resumed else self._run.config.keys()) - self._written.keys()
        self._written |= (free := {name: value for name, value in flat.items() if name not in theirs})
        beside = {name: value for name, value in flat.items() if name in theirs and self._run.config[name] != value}
        self._run.config.update(free | ({"truestep": beside} if beside else {}), allow_val_change=True)

    def log(self, row: Mapping[str, Any]) -> None:
        self._run.summary.update({name: row[name] for name in _SUMMARY if name in row})
        self._send(by_section({name: value for name, value in row.items() if name not in _SUMMARY}), row["step"])

    def watch(self, model: nn.Module, logging_steps: int) -> None:
        if self._watches:
            self._run.watch(model, log=self._watches, log_freq=max(100, logging_steps))

    def samples(self, answers: Sequence[tuple[str, str]], step: int) -> None:
        table = self._wandb.Table(["step", "prompt", "answer"], [[step, *pair] for pair in answers])
        self._send({"eval/samples": table}, step)

    def table(self, name: str, columns: Mapping[str, Sequence[Any]], step: int) -> None:
        rows = [list(it) for it in zip(*columns.values(), strict=True)]
        self._send({name: self._wandb.Table(list(columns), rows, allow_mixed_types=True)}, step)

    def saved(self, folder: Path, *, is_checkpoint: bool) -> None:
        if self._logs_model == "checkpoint" or (self._logs_model and not is_checkpoint):
            artifact = self._wandb.Artifact(f"model-{self._run.id}", "model")
            artifact.add_dir(str(folder))
            for path in folder.rglob("training_args.bin"):  # a script's pickled settings, which can hold a token
                artifact.remove(path.relative_to(folder).as_posix())
            self._run.log_artifact(artifact, aliases=[folder.name if is_checkpoint else "final_model"])

    def finish(self, failed: bool) -> None:
        if self._run in _opened_here:
            self._run.finish(exit_code=int(failed))

    def _send(self, values: dict[str, Any], step: int) -> None:
        # Never `step=`: W&B drops a row whose step is behind, and the user's own rows move that on.
        for name in {_AXIS, *values} - self._defined:
            self._run.define_metric(name, step_metric=None if name == _AXIS else _AXIS)
            self._defined.add(name)
        self._run.log(values | {_AXIS: step})

    def _options_of_a_trial(self) -> dict[str, Any]:
        """Describe a new run for a trial, in one group with the other trials, and beside any run of the user's."""
        theirs, args = self._run, self._args
        beside = {"project": theirs.project, "entity": theirs.entity, "mode": theirs.settings.mode} if theirs else {}
        group = self._options.get("name") or args.run_name or (theirs and theirs.name)
        own = {"name": args._trial_name, "id": os.urandom(4).hex(), "resume": None, "reinit": "create_new"}
        return {name: it for name, it in (beside | {"group": group}).items() if it} | self._options | own

    def _own_run(self, run_id: str | None) -> Any:
        patience = _SECONDS_TO_UPLOAD_A_MODEL if self._logs_model else _SECONDS_TO_UPLOAD
        options = {"project": os.environ.get("WANDB_PROJECT") or "huggingface", "name": self._args.run_name}
        options |= {"id": run_id, "resume": "allow"} if run_id and not self.is_in_a_sweep else {}
        options |= self._options
        options |= hidden({name: options[name] for name in _SHOWN_OPTIONS if name in options})
        settings: Any = options.pop("settings", None) or {}
        if isinstance(settings, Mapping):
            settings = {"finish_timeout": patience, **settings}
        try:
            with overriding([(sys, "argv", command_line())]):  # W&B records it, and it may hold secrets
                run = self._wandb.init(**options, settings=settings)
        except (self._wandb.Error, ValueError) as error:
            raise InputError(
                f"The W&B run cannot be opened: {one_line(error)} WANDB_MODE=offline needs no server."
            ) from error
        _opened_here.add(run)
        return run

    def _require_a_login(self) -> None:
        settings = self._options.get("settings") or {}
        settings = settings if isinstance(settings, Mapping) else vars(settings)
        with overriding([(sys, "argv", command_line())]):
            mode = self._options.get("mode") or settings.get("mode") or self._wandb.setup().settings.mode
        if mode in ("offline", "dryrun", "disabled") or settings.get("api_key") or self._wandb.run is not None:
            return
        try:
            if self._wandb.login(
                verify=False, prompt=bool(sys.stdin and sys.stdin.isatty()) or "ipykernel" in sys.modules
            ):
                return
        except self._wandb.Error as error:
            raise InputError(f"W&B is asked for, but the login failed: {one_line(error)}") from error
        if self._wandb.setup().settings.mode != "offline":  # which the prompt offers
            raise InputError(
                "W&B is asked for, but you are not logged in. Run `wandb login`, or set WANDB_MODE=offline."
            )


def logged_models() -> str | None:
    return _choice("WANDB_LOG_MODEL", ("end", "checkpoint"))


def _choice(variable: str, allowed: Sequence[str]) -> str | None:
    value = os.environ.get(variable, "").lower()
    if value not in (*allowed, "", "false", "0"):
        raise InputError(f"{variable} must be {', '.join(allowed)} or false, not {value!r}.")
    return value if value in allowed else None
