"""Finds the files that `datasets` would read for a loader or a folder in a mixture, so that truestep can read them."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, NamedTuple

from truestep.config.roles import KNOWN, normal
from truestep.data.reading.finding import KINDS, describes_data, is_archive, suffix_of
from truestep.data.reading.tables import Reading, parts_named
from truestep.data.reading.unpacking import archive_at
from truestep.errors import InputError, explaining, first_few, library

if TYPE_CHECKING:
    from truestep.compat.datasets import DatasetConfig

log = logging.getLogger(__name__)

OWN_LOADERS = {"json": "json", "csv": "delimited", "parquet": "parquet", "text": "lines"}
"""The names of `datasets`' loaders, with the kind of file that each stands for here."""
_OTHER_PACKINGS = (".tar", ".tgz", ".zst", ".zstd", ".lz4", ".7z", ".rar")


class Files(NamedTuple):
    names: list[str]
    kind: str | None


def data_files(entry: "DatasetConfig") -> dict[str, list[str]]:
    """Return the names that `data_files` gives for each split, however it is spelled."""
    given = entry.data_files or {}
    if isinstance(given, list | tuple) and all(isinstance(it, Mapping) for it in given):
        given = {it.get("split"): it.get("path") for it in given}
    splits = given if isinstance(given, Mapping) else {"train": given}
    lists = {str(split): it if isinstance(it, list | tuple) else [it] for split, it in splits.items()}
    return {split: [os.path.expanduser(str(it)) for it in names if it] for split, names in lists.items()}


def files_of(entry: "DatasetConfig", place: Path, reading: Reading) -> Files | None:
    """Name the files of an entry's split. Returns None if only `datasets` can read them."""
    with explaining(f"datasets: {entry.path} cannot be read"):
        splits = data_files(entry) or _patterns_of_folder(place)
        if entry.split not in (*splits, "all"):
            raise InputError(f"it has no split {entry.split!r}, only {list(splits)}.")
        wanted = splits.values() if entry.split == "all" else [splits[entry.split]]
        names = [name for patterns in wanted for name in _matches(patterns, place)]
    names, kind = (names, OWN_LOADERS[entry.path]) if entry.path in OWN_LOADERS else _data_among(names, entry, reading)
    if not names or any(suffix_of(it) in _OTHER_PACKINGS for it in names):
        return None
    return Files([it for name in names for it in _members(name, kind)] if kind else names, kind)


def _patterns_of_folder(place: Path) -> dict[str, list[str]]:
    finder = library("datasets.data_files", "A folder in a mixture", "datasets")
    return {str(split): it for split, it in finder.get_data_patterns(place.resolve().as_posix()).items()}


def _matches(patterns: list[str], place: Path) -> list[str]:
    """Expand patterns. What `datasets` does not find, such as a sheet or a mistake, is left as it was typed."""
    typed, base = [os.path.join(place, it) if place.parts else it for it in patterns], place.resolve()
    if all(map(os.path.isfile, typed)):
        return typed
    finder = library("datasets.data_files", "A pattern in data_files", "datasets")
    with suppress(FileNotFoundError):
        if found := list(map(Path, finder.DataFilesList.from_patterns(patterns, base.as_posix()))):
            return [str(place / it.relative_to(base) if it.is_relative_to(base) else it) for it in found]
    return typed


def _data_among(names: list[str], entry: "DatasetConfig", reading: Reading) -> Files:
    """Keep a folder's files of the kind that `datasets` takes it to hold, and other tables that have known columns."""
    datasets, loader, picked = library("datasets", "A folder in a mixture"), "", set()
    with suppress(Exception):  # it raises many kinds for a folder that it cannot read
        place = {"data_dir": entry.data_dir, "data_files": entry.data_files}
        builder = datasets.load_dataset_builder(os.path.expanduser(entry.path), **place)
        loader = builder.name
        picked = {os.path.realpath(it) for files in builder.config.data_files.values() for it in files}
    chosen = [it for it in names if os.path.realpath(it) in picked]
    known = [it for it in names if suffix_of(it.partition("#")[0]) in KINDS or suffix_of(it) in (*KINDS, ".zip")]
    known = [it for it in known if not describes_data(PurePath(it))]
    has_workbooks = any(KINDS.get(suffix_of(it)) == "workbook" for it in known)
    are_notes = loader == "text" and (has_workbooks or all(describes_data(PurePath(it)) for it in chosen))
    if loader not in OWN_LOADERS or are_notes:
        return Files(known if all(suffix_of(it) in KINDS for it in chosen) else [], None)
    others = sorted(set(known) - set(chosen))
    tables = [it for it in others if _has_known_columns(it, reading)]
    if left_out := first_few([it for it in others if it not in tables], ", "):
        log.warning(f"datasets: {entry.path} is read as {loader}, which leaves out {left_out}. Name any that is data.")
    return Files(sorted([*chosen, *tables]), None) if tables else Files(chosen, OWN_LOADERS[loader])


def _has_known_columns(name: str, reading: Reading) -> bool:
    """Tell a table of rows from a file of notes or statistics, by its first row."""
    known = KNOWN | set(map(normal, reading.expected_columns))
    with suppress(InputError, StopIteration):
        part = parts_named(os.path.abspath(name), reading)[0]
        return part.source.kind != "text" and not known.isdisjoint(map(normal, next(part.records()).fields))
    return False


def _members(name: str, kind: str) -> list[str]:
    """Name a zip archive's files, whatever splits they are named for, in the order that `datasets` reads them."""
    if not is_archive(Path(name)):
        return [name]
    members = [PurePath(it.replace("\\", "/")) for it in archive_at(Path(name)).namelist() if it[-1:] not in "/\\"]
    visible = [it for it in members if not any(part.startswith((".", "__")) for part in it.parts)]
    data = [it for it in visible if not describes_data(it) or KINDS.get(suffix_of(it.name)) == kind]
    return [f"{name}/{it}" for it in sorted(data, key=lambda it: (it.parent.parts, it.name))] or [name]
