"""Makes room for a trainer's next run, by putting what its last one left into a folder `earlier-N`."""

import filecmp
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from truestep.checkpoint.finding import checkpoints_in
from truestep.checkpoint.manifest import sync
from truestep.checkpoint.model_files import MODEL_FILE
from truestep.checkpoint.staging import stamps

_PREFIX = "earlier-"
_UNFINISHED = ".setting-aside"
_RECORD = ("run.json", "metrics.jsonl", "notes.jsonl", "groups.jsonl", "prompts.npz", "report.html")


def next_place(folder: Path) -> Path:
    return folder / f"{_PREFIX}{max(_numbers(folder), default=0) + 1}"


def set_aside(place: Path, names: Iterable[str], checkpoints: Iterable[Path] = ()) -> None:
    """Copy the named files from beside `place` into it, and move the checkpoints there.

    The files also stay, since a script may go on to load the model from where it saved it.
    """
    undo_unfinished(folder := place.parent)
    (new := folder / _UNFINISHED).mkdir()
    for name in filter(lambda name: (folder / name).is_file(), names):
        (new / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(folder / name, new / name)
    sync(*new.rglob("*"))
    for path in checkpoints:
        path.rename(new / path.name)
    if checkpoints_in(new) and (folder / "reference").is_dir():  # which resuming looks for beside a checkpoint
        with suppress(OSError):
            (new / "reference").symlink_to(Path(os.pardir, "reference"), target_is_directory=True)
    new.rename(place)
    sync(place, folder)


def undo_unfinished(folder: Path) -> None:
    """Put back the checkpoints that a job was setting aside when it was killed."""
    if (new := folder / _UNFINISHED).is_dir():
        for path in checkpoints_in(new):
            path.rename(folder / path.name)
        shutil.rmtree(new)


def bring_back(folder: Path) -> Path | None:
    """Put the last run that was set aside back, if the one after it has saved nothing. Return where it was."""
    place = folder / f"{_PREFIX}{max(_numbers(folder), default=0)}"
    if checkpoints_in(folder) or not checkpoints_in(place):
        return None
    copies = {name for name in stamps(place) if not name.startswith(("checkpoint-", "reference/"))}
    saved = (copies - {*_RECORD, "train.log"}) | set(filter(MODEL_FILE.fullmatch, os.listdir(folder)))
    if any(filecmp.cmpfiles(folder, place, saved, shallow=False)[1:]):
        return None
    for name in copies.intersection(_RECORD):
        shutil.copy2(place / name, folder / name)
    place.rename(folder / _UNFINISHED)
    undo_unfinished(folder)
    return place


def _numbers(folder: Path) -> list[int]:
    return [int(it[1]) for path in folder.glob(f"{_PREFIX}*") if (it := re.fullmatch(rf"{_PREFIX}(\d+)", path.name))]
