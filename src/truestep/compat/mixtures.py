"""Loads the entries of TRL's mixture: as a table for the command line, and as a `DatasetDict` for scripts."""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truestep.data.reading import mixtures
from truestep.data.reading.finding import HELD_OUT_WORDS, KINDS, TRAINING_WORDS, suffix_of, words_in
from truestep.data.reading.mixtures import Source
from truestep.data.reading.tables import Part, Reading, Table, is_hub_name, is_saved_dataset, parts_named
from truestep.errors import InputError, explaining, first_few, library

if TYPE_CHECKING:
    from truestep.compat.datasets import DatasetConfig, DatasetMixtureConfig

log = logging.getLogger(__name__)

# The names of `datasets`' loaders, with the kind of file that each stands for here.
_OWN_LOADERS = {"json": "json", "csv": "delimited", "parquet": "parquet", "text": "lines"}
_OTHER_LOADERS = ("arrow", "xml", "webdataset", "hdf5", "pandas", "imagefolder", "audiofolder", "videofolder")
_SPLIT_WORDS = TRAINING_WORDS | HELD_OUT_WORDS | {"testing", "evaluation"}


def read_mixture(config: "DatasetMixtureConfig", reading: Reading) -> tuple[Table, Table | None]:
    """Return the mixture's rows to train on, and any that `test_split_size` holds out."""
    entries = config.datasets or []
    sources = [_source(entry, reading, config.streaming) for entry in entries]
    if config.streaming:
        log.info(f"datasets: the stream has every row of {', then of '.join(it.name for it in sources)}.")
        return Table("datasets", [part for it in sources for part in it.parts], streams=True), None
    table = mixtures.mixed(sources, _fractions(entries))
    return mixtures.split(table, config.test_split_size) if config.test_split_size else (table, None)


def load_mixture(config: "DatasetMixtureConfig") -> Any:
    """Return the mixture as a `DatasetDict`, or as an `IterableDatasetDict` if it streams."""
    datasets, entries = library("datasets", "A mixture of datasets"), config.datasets or []
    sets, names = [_dataset(entry, config.streaming) for entry in entries], list(map(_name, entries))
    if not config.streaming:
        taken = mixtures.rows_to_take(names, list(map(len, sets)), _fractions(entries))
        sets = [it.take(size) if size < len(it) else it for it, size in zip(sets, taken, strict=True)]
    with explaining("datasets: they cannot be joined"):
        joined = datasets.concatenate_datasets(sets)
    if config.streaming:
        return datasets.IterableDatasetDict(train=joined)
    splits = datasets.DatasetDict(train=joined)
    if size := config.test_split_size:
        with explaining("test_split_size does not fit the mixture"):
            splits = joined.train_test_split(test_size=size if size < 1 else int(size), seed=mixtures.SPLIT_SEED)
    if len({frozenset(it.column_names) for it in sets}) > 1:
        # Joined, the sets have each other's columns, so SFT and DPO are told where each row came from.
        parts = [Part(name, it, span=range(len(it))) for name, it in zip(names, sets, strict=True) if len(it)]
        table = Table("datasets", parts)
        for dataset, rows in zip(splits.values(), mixtures.split(table, size) if size else [table], strict=True):
            rows.stand_for(dataset)
    return splits


def _fractions(entries: list["DatasetConfig"]) -> list[float] | None:
    return None if entries[0].fraction is None else [it.fraction or 0 for it in entries]


def _name(entry: "DatasetConfig") -> str:
    files = first_few(_data_files(entry), " + ", shown=3) if entry.path in _OWN_LOADERS else None
    name = files or "/".join(filter(None, (entry.path, entry.name, entry.data_dir)))
    return name if entry.split == "train" else f"{name} ({entry.split})"


def _source(entry: "DatasetConfig", reading: Reading, streams: bool) -> Source:
    reading = replace(reading, expected_columns=(*reading.expected_columns, *(entry.columns or ())))
    parts = _own_parts(entry, reading)
    source = Source(_name(entry), [Part(_name(entry), _loaded(entry, streams))] if parts is None else parts)
    return source if entry.columns is None else mixtures.with_columns(source, entry.columns)


def _dataset(entry: "DatasetConfig", streams: bool) -> Any:
    """Load an entry for a script. What `datasets` can read keeps the types that it gives, as scripts rely on them."""
    datasets, folder = library("datasets", "A mixture of datasets"), Path(entry.path).expanduser()
    is_for_datasets = entry.path in _OWN_LOADERS or (folder.is_dir() and not is_saved_dataset(folder))
    if is_for_datasets and not _holds_workbooks(entry):
        parts = None
    else:
        parts = _own_parts(entry, Reading(expected_columns=tuple(entry.columns or ())))
    with explaining(f"datasets: {entry.path} cannot be read"):
        dataset = _loaded(entry, streams) if parts is None else datasets.concatenate_datasets(list(map(_held, parts)))
        dataset = dataset.to_iterable_dataset() if streams and parts is not None else dataset
        return dataset if entry.columns is None else dataset.select_columns(entry.columns)


def _holds_workbooks(entry: "DatasetConfig") -> bool:
    files = Path(entry.path).expanduser().rglob("*") if entry.path not in _OWN_LOADERS else ()
    return any(KINDS.get(suffix_of(it.name)) == "workbook" for it in files)


def _held(part: Part) -> Any:
    """Put a part's rows into a `Dataset`."""
    if hasattr(part.source, "select"):
        return part.source if part.span is None else part.source.select(part.span)
    records = list(part.records())
    if bad := next((it for it in records if it.problem), None):
        raise InputError(f"{bad.origin}: {bad.problem}.")
    names = dict.fromkeys(name for record in records for name in record.fields)
    columns = {name: [record.fields.get(name) for record in records] for name in names}
    return library("datasets", "A mixture of datasets").Dataset.from_dict(columns)


def _loaded(entry: "DatasetConfig", streams: bool) -> Any:
    datasets = library("datasets", f"datasets: {entry.path}")
    place = {name: getattr(entry, name) for name in ("name", "data_dir", "data_files", "split")}
    with explaining(f"datasets: {entry.path} cannot be read"):
        return datasets.load_dataset(os.path.expanduser(entry.path), **place, streaming=streams)


def _own_parts(entry: "DatasetConfig", reading: Reading) -> list[Part] | None:
    """Find an entry's rows with truestep's readers. Returns None for what only `datasets` can read."""
    has_urls = entry.path in _OWN_LOADERS and any("://" in it for it in _data_files(entry))
    if has_urls or entry.path in _OTHER_LOADERS or is_hub_name(entry.path):
        return None
    parts: list[Part] = []
    for piece in entry.split.split("+"):  # as in `train[:10%]+test`
        split, bracket, _ = piece.strip().partition("[")
        if (whole := _split_parts(replace(entry, split=split), reading)) is None:
            return None
        parts += _slice(whole, split, piece.strip()) if bracket else whole
    return parts


def _slice(parts: list[Part], split: str, spelling: str) -> list[Part]:
    datasets, parts = library("datasets", f"The split {spelling}"), mixtures.counted(parts)
    with explaining(f"datasets: {spelling} is no slice of a split"):
        [span] = datasets.ReadInstruction.from_spec(spelling).to_absolute({split: mixtures.size_of(parts)})
    return mixtures.sliced(parts, span.from_, span.to)


def _split_parts(entry: "DatasetConfig", reading: Reading) -> list[Part] | None:
    is_loader = entry.path in _OWN_LOADERS
    place = Path("" if is_loader else entry.path, entry.data_dir or "").expanduser()
    if is_loader:
        reading = replace(reading, kind=_OWN_LOADERS[entry.path])
        if entry.name:
            log.info(f"datasets: name={entry.name!r} has no effect on `path: {entry.path}`.")
        if not (entry.data_files or entry.data_dir):
            raise InputError(f"datasets: `path: {entry.path}` needs data_files or data_dir.")
    elif not os.path.isdir(os.path.expanduser(entry.path)):
        if not os.path.exists(place) and re.fullmatch(r"[\w-]+", entry.path):
            raise InputError(f"datasets: {entry.path} is no file or folder here. A hub name has the form owner/name.")
        _refuse_unused(entry, "name", "data_dir", "data_files", "split")
        return parts_named(entry.path, reading)
    elif is_saved_dataset(place):
        _refuse_unused(entry, "name", "data_files")
        return parts_named(str(place), replace(reading, split=None if entry.split == "train" else entry.split))
    elif entry.name or _has_dataset_card(Path(entry.path).expanduser()):
        return None

    if entry.data_files:
        splits = list(entry.data_files) if isinstance(entry.data_files, Mapping) else ["train"]
        if entry.split not in splits:
            raise InputError(f"datasets: {entry.path} cannot be read: data_files has no split {entry.split!r}.")
        names = [os.path.join(place, it) if place.parts else it for it in _data_files(entry)]
    elif (found := _files_of_folder(entry, place)) is None:
        return None
    else:
        names = found
    if not is_loader and _are_text_files(names):
        reading = replace(reading, kind="lines")
    # A name must not be taken for one on the Hub.
    return [part for it in names for part in parts_named(f"./{it}" if is_hub_name(it) else it, reading)]


def _files_of_folder(entry: "DatasetConfig", folder: Path) -> list[str] | None:
    """Name what to read of a folder. Where its files are named for splits, `datasets` says which are whose."""
    inside = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    if inside and not any(suffix_of(it.name) in KINDS and it.stem.lower() != "readme" for it in inside):
        return None
    if not any(words_in(it) & _SPLIT_WORDS for it in inside):
        _refuse_unused(entry, "split")
        return [str(folder)]
    patterns = library("datasets.data_files", f"{folder} holds splits, which", extra="datasets")
    with explaining(f"datasets: {entry.path} cannot be read"):
        splits = patterns.get_data_patterns(base := folder.absolute().as_posix())
        if entry.split not in splits:
            raise InputError(f"it has no split {entry.split!r}, only {list(map(str, splits))}.")
        found = map(Path, patterns.DataFilesList.from_patterns(splits[entry.split], base))
    data = [it for it in found if suffix_of(it.name) in KINDS or it.suffix == ".zip"]
    return [str(folder / it.relative_to(base)) for it in data] or None


def _has_dataset_card(folder: Path) -> bool:
    """Tell whether a README says which files are which split, and how to read them."""
    card = folder / "README.md"
    return card.is_file() and bool(re.search(rb"(?m)^configs:", card.read_bytes()))


def _are_text_files(names: list[str]) -> bool:
    files = (file for name in names for file in (Path(name).rglob("*") if os.path.isdir(name) else [Path(name)]))
    return {suffix_of(it.name) for it in files if it.stem.lower() != "readme"} & set(KINDS) == {".txt"}


def _data_files(entry: "DatasetConfig") -> list[str]:
    files = entry.data_files.get(entry.split) if isinstance(entry.data_files, Mapping) else entry.data_files
    return [os.path.expanduser(str(it)) for it in (files if isinstance(files, list | tuple) else [files]) if it]


def _refuse_unused(entry: "DatasetConfig", *names: str) -> None:
    given = (it for it in names if getattr(entry, it) not in (None, "train" if it == "split" else None))
    if name := next(given, None):
        value = getattr(entry, name)
        raise InputError(f"datasets: {entry.path} cannot be read: it has no {name} {value!r}. Leave `{name}` out.")
