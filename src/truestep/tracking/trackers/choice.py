"""Which trackers a run has."""

import os
from importlib.util import find_spec

from truestep.config.training import RunArguments
from truestep.tracking.trackers.base import Tracker, UsersTracker
from truestep.tracking.trackers.mlflow import MLflow
from truestep.tracking.trackers.tensorboard import TensorBoard
from truestep.tracking.trackers.wandb import WandB, is_a_run, users_run


def chosen(args: RunArguments) -> list[Tracker]:
    """Build the trackers that the settings ask for, or raise if one of them could not work."""
    names = {it for it in args.report_to or () if isinstance(it, str)}
    objects = [it for it in args.report_to or () if not isinstance(it, str)]
    if "all" in names:
        names |= {name for name in ("wandb", "tensorboard", "mlflow") if find_spec(name)}
    given_run = next(filter(is_a_run, objects), None)

    trackers: list[Tracker] = [UsersTracker(it) for it in objects if not is_a_run(it)]
    if _uses_wandb(args, is_named="wandb" in names or given_run is not None):
        trackers.append(WandB(args, given_run))
    if "tensorboard" in names:
        trackers.append(TensorBoard(args._folder))
    if "mlflow" in names:
        trackers.append(MLflow(args.run_name))
    return trackers


def _uses_wandb(args: RunArguments, *, is_named: bool) -> bool:
    if args.use_wandb is not None:
        return args.use_wandb
    if os.environ.get("WANDB_DISABLED", "").lower() not in ("", "0", "false", "no", "off"):
        return False
    return is_named if args.report_to is not None else users_run() is not None
