"""Finds the checkpoint that a run resumes from."""

import logging
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truestep.checkpoint.manifest import Damaged, read_manifest, verified
from truestep.errors import InputError
from truestep.tracking.report import read_record

log = logging.getLogger(__name__)

REPLACED = ".replaced-"
"""Prefixes a checkpoint's name while another of the same step takes its place."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]


def checkpoints_in(folder: Path) -> list[Path]:
    """List a folder's checkpoints by step."""
    found = (path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name))
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))


def run_of(checkpoint: Path) -> str | None:
    with suppress(Damaged):
        return read_manifest(checkpoint)["run_id"]
    return None


def serial_of(checkpoint: Path) -> int:
    """Return a checkpoint's place in the order of writing, which is not that of steps once a run has gone back."""
    with suppress(Damaged):
        return read_manifest(checkpoint)["serial"]
    return 0


def tracker_ids(folder: Path, wanted: bool | str | None) -> dict[str, str]:
    """Return the trackers' ids for the run that would be resumed, without verifying anything."""
    for path in [Path(wanted).expanduser()] if isinstance(wanted, str) else newest_first(folder) if wanted else []:
        with suppress(Damaged):
            return read_manifest(path)["trackers"]
    return {}


def find(folder: Path, wanted: bool | str) -> Checkpoint | None:
    """Find the checkpoint at a path, or for `True` the newest that verifies. Return None only if there is none."""
    if isinstance(wanted, str):
        if not (path := Path(wanted).expanduser()).is_dir():
            raise InputError(f"resume_from_checkpoint: there is no folder {path}.")
        try:
            return _resumable(path)
        except Damaged as fault:
            raise InputError(f"resume_from_checkpoint: {path} cannot be resumed: {fault}.") from None

    for replaced in folder.glob(f"{REPLACED}checkpoint-*"):
        if not (path := folder / replaced.name.removeprefix(REPLACED)).exists():
            replaced.rename(path)
    for path in (candidates := newest_first(folder)):
        try:
            checkpoint = _resumable(path)
        except Damaged as fault:
            log.warning(f"Passing over {path}: {fault}.")
            continue
        with suppress(InputError):
            if read_record(folder).get("run_id") != checkpoint.manifest["run_id"]:
                log.warning(f"The last run in {folder} saved nothing. {path} is an earlier run's.")
        return checkpoint
    if candidates:
        raise InputError(
            f"None of the checkpoints in {folder} can be resumed. To start afresh, choose another output_dir, or unset "
            "resume_from_checkpoint and set overwrite_output_dir=True."
        )
    return None


def newest_first(folder: Path) -> list[Path]:
    return sorted(checkpoints_in(folder), key=lambda path: serial_of(path) or math.inf)[::-1]


def _resumable(path: Path) -> Checkpoint:
    if "training.pt" not in (manifest := verified(path))["files"]:
        raise Damaged("it was written with save_only_model")
    return Checkpoint(path, manifest)
