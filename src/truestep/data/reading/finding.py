"""Finds the files that a name stands for: those of a folder, a glob or a zip archive."""

import glob
import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePath

from truestep.data.reading.unpacking import COMPRESSED_ENDINGS, ZIP_MARKS, Location, archive_at, open_bytes
from truestep.errors import InputError, first_few, suggestion

log = logging.getLogger(__name__)

KINDS = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv", ".tab", ".psv"], "delimited"),
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
    **dict.fromkeys([".xlsx", ".xlsm"], "workbook"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
}
TRAINING_WORDS = {"train", "training"}
HELD_OUT_WORDS = {"test", "val", "valid", "validation", "eval", "dev"}

_WORDS_OF_SPLITS = {"train": TRAINING_WORDS, "test": {"test", "eval"}, "validation": HELD_OUT_WORDS - {"test", "eval"}}
_OTHER_ENDINGS = (*COMPRESSED_ENDINGS, ".zip", ".tar", ".tgz", ".zst", ".7z", ".rar", ".xls", ".ods", ".arrow")
_HIDDEN = (".", "~$", "__MACOSX")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|sources|dataset_infos?)(\.\w+)?|_success", re.IGNORECASE)

Found = list[tuple[Location, str | None]]
"""Files, each with the sheet that `book.xlsx#Sheet` names."""


def suffix_of(name: str) -> str:
    path = PurePath(name.lower())
    return (PurePath(path.stem) if path.suffix in COMPRESSED_ENDINGS else path).suffix


def has_data_suffix(name: str) -> bool:
    return suffix_of(name) in KINDS or name.lower().endswith(_OTHER_ENDINGS)


def describes_data(path: PurePath) -> bool:
    return bool(_ABOUT_THE_DATA.fullmatch(path.name))


def words_in(path: PurePath) -> set[str]:
    return set(re.findall("[a-z]+", str(path).lower()))


def find_files(name: str) -> Found:
    """Expand a file, folder, glob or archive. `data.zip/train.csv` names a member, or a folder in the archive."""
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        inside = (it.relative_to(path) for it in path.rglob("*") if it.is_file())
        return [(Location(path / it), None) for it in _data_among(inside, f"folder {path}")]
    if os.path.isfile(path):
        return _in_file(path)
    if os.path.exists(path):
        raise InputError(f"{path} is a pipe or a device, which can be read only once. Save the data as a file.")
    if named := re.fullmatch(r"(.*\.xls[xm])#(.+)", str(path), re.IGNORECASE):
        return [(location, named[2]) for location, _ in find_files(named[1])]
    if (archive := next(filter(os.path.isfile, path.parents), None)) and is_archive(archive):
        return _in_archive(archive, path.relative_to(archive))
    if matches := sorted(filter(os.path.isfile, glob.glob(str(path), recursive=True))):
        return [found for match in matches for found in _in_file(Path(match))]
    if "://" in name:
        raise InputError(f"{name} is a URL. Download the file, and give its path.")
    if "*" in name:
        raise InputError(f"No data file matches {name}.")
    neighbours = os.listdir(path.parent) if os.path.isdir(path.parent) else []
    raise InputError(f"The data file {path} does not exist.{suggestion(path.name, neighbours)}")


def files_of_split(archive: Path, split: str) -> Found:
    """Find the data files of a zip archive that are named for a split."""
    if not (members := members_of_split(archive, split)):
        names = first_few(archive_at(archive).namelist(), ", ")
        raise InputError(f"The archive {archive} has no data file named for the split {split!r}, only {names}.")
    return [found for it in members for found in _in_archive(archive, it)]


def members_of_split(archive: Path, split: str) -> list[PurePath]:
    members = sorted(PurePath(name.replace("\\", "/")) for name in archive_at(archive).namelist())
    data = [it for it in members if suffix_of(it.name) in KINDS and not (_is_hidden(it) or describes_data(it))]
    words = _WORDS_OF_SPLITS.get(split, {split.lower()})
    # The folder that holds them all, as in `train_set/test.csv`, tells no split from another.
    top = os.path.commonpath([it.parent.relative_to(it.anchor) for it in data] or [PurePath()])
    return [it for it in data if words_in(it.relative_to(it.anchor).relative_to(top)) & words]


def _in_file(path: Path) -> Found:
    return _in_archive(path, PurePath()) if is_archive(path) else [(Location(path), None)]


def is_archive(path: Path) -> bool:
    """Tell whether a file is a zip archive of files. An Office document is a zip too, but of its own parts."""
    if not os.path.isfile(path):
        return False
    with open_bytes(Location(path), decompress=False) as file:
        if not file.read(4).startswith(ZIP_MARKS):
            return False
        return {"[Content_Types].xml", "mimetype"}.isdisjoint(archive_at(path).namelist())


def _in_archive(path: Path, wanted: PurePath) -> Found:
    names = [name for name in archive_at(path).namelist() if name and not name.endswith(("/", "\\"))]
    members = {PurePath(name.replace("\\", "/")): name for name in names}
    if len(members) < len(names):
        raise InputError(f"The archive {path} holds two files of one name. Unpack it first.")
    if wanted in members:
        return [(Location(path, members[wanted]), None)]
    inside = [it for it in members if it.is_relative_to(wanted) or it.match(str(wanted))] if wanted.name else members
    if not inside and wanted.name:
        raise InputError(f"The archive {path} has no {wanted}, only {first_few(names, ', ')}.")
    visible = [it for it in inside if not _is_hidden(it)]
    # A lone file is the data whatever its name, as if it had been named itself.
    data = visible if len(visible) == 1 else _data_among(inside, f"archive {path}", path)
    return [(Location(path, members[it]), None) for it in data]


def _is_hidden(path: PurePath) -> bool:
    return any(part.startswith(_HIDDEN) for part in path.parts)


def _data_among(paths: Iterable[PurePath], holder: str, archive: Path | None = None) -> list[PurePath]:
    """Pick the data files of a folder or an archive, in order of name, and say what is left out."""
    name, visible = holder.partition(" ")[2], sorted(path for path in paths if not _is_hidden(path))
    if notes := [str(path) for path in visible if describes_data(path)]:
        log.info(f"{name}: these files are taken to describe the data: {first_few(notes, ', ')}.")
        visible = [path for path in visible if not describes_data(path)]
    data = [path for path in visible if suffix_of(path.name) in KINDS]
    others = first_few([str(path) for path in visible if suffix_of(path.name) not in KINDS], ", ")
    if not data:
        only = f", only {others}" if others else ""
        raise InputError(f"The {holder} holds no data file ({', '.join(KINDS)}){only}.")
    if others:
        log.warning(f"{name}: these files are of no known kind, and are not read: {others}.")
    training = [path for path in data if words_in(path) & TRAINING_WORDS]
    held = [path for path in data if words_in(path) & HELD_OUT_WORDS and not words_in(path) & TRAINING_WORDS]
    if training and held:
        advice = f"Name one, as in '{archive / training[0]}'" if archive else "Name the files of one, or give a glob"
        raise InputError(f"The {holder} holds several splits, such as {training[0]} and {held[0]}. {advice}.")
    return data
