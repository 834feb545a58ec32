"""Loads the entries of TRL's mixture: as a table for the command line, and as a `DatasetDict` for scripts."""

import logging
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truestep.compat.mixture_files import OWN_LOADERS, data_files, files_of
from truestep.data.reading import mixtures
from truestep.data.reading.files import DataFile
from truestep.data.reading.finding import KINDS, describes_data, suffix_of
from truestep.data.reading.mixtures import Source
from truestep.data.reading.tables import Part, Reading, Table, is_hub_name, is_saved_dataset, parts_named
from truestep.data.reading.unpacking import Location
from truestep.errors import InputError, explaining, first_few, library
from truestep.urls import without_passwords

if TYPE_CHECKING:
    from truestep.compat.datasets import DatasetConfig, DatasetMixtureConfig

log = logging.getLogger(__name__)

_OTHER_LOADERS = ("arrow", "xml", "webdataset", "hdf5", "pandas", "imagefolder", "audiofolder", "videofolder")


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
    sets = [_as_datasets(entry, config.streaming) for entry in entries]
    if not config.streaming:
        taken = mixtures.rows_to_take(list(map(_name, entries)), list(map(mixtures.size_of, sets)), _fractions(entries))
        # A set that gives no rows still gives its columns.
        sets = [
            mixtures.sliced(own, 0, size) or [replace(own[0], span=range(0))]
            for own, size in zip(sets, taken, strict=True)
        ]
    parts = [part for own in sets for part in own]
    with explaining("datasets: they cannot be joined"):
        joined = datasets.concatenate_datasets(list(map(_held, parts)))
    if config.streaming:
        return datasets.IterableDatasetDict(train=joined)
    splits = datasets.DatasetDict(train=joined)
    if size := config.test_split_size:
        with explaining("test_split_size does not fit the mixture"):
            splits = joined.train_test_split(test_size=size if size < 1 else int(size), seed=mixtures.SPLIT_SEED)
    if len({frozenset(it.source.column_names) for it in parts}) > 1:
        # Joined, the sets have each other's columns, so SFT and DPO are told where each row came from.
        table = Table("datasets", [it for it in parts if it.span])
        for dataset, rows in zip(splits.values(), mixtures.split(table, size) if size else [table], strict=True):
            rows.stand_for(dataset)
    return splits


def _fractions(entries: list["DatasetConfig"]) -> list[float] | None:
    return None if entries[0].fraction is None else [it.fraction or 0 for it in entries]


def _name(entry: "DatasetConfig") -> str:
    """Name an entry. The name is stored in the token cache and in checkpoints, so it holds no password."""
    files = data_files(entry).get(entry.split, []) if entry.path in OWN_LOADERS else []
    places = files or ["/".join(filter(None, (entry.path, entry.name, entry.data_dir)))]
    safe = [without_passwords(it.replace(" ", "%20")) if "://" in it else it for it in places]  # a space ends a URL
    name = first_few(safe, " + ", shown=3)
    return name if entry.split == "train" else f"{name} ({entry.split})"


def _source(entry: "DatasetConfig", reading: Reading, streams: bool) -> Source:
    reading = replace(reading, expected_columns=(*reading.expected_columns, *(entry.columns or ())))
    parts = _own_parts(entry, reading)
    source = Source(_name(entry), [Part(_name(entry), _loaded(entry, streams))] if parts is None else parts)
    return source if entry.columns is None else mixtures.with_columns(source, entry.columns)


def _as_datasets(entry: "DatasetConfig", streams: bool) -> list[Part]:
    """Load an entry for a script. What `datasets` can read keeps the types that it gives, as scripts rely on them."""
    datasets, folder = library("datasets", "A mixture of datasets"), Path(entry.path).expanduser()
    is_for_datasets = entry.path in OWN_LOADERS or (folder.is_dir() and not is_saved_dataset(folder))
    parts = None
    if not is_for_datasets or (entry.path not in OWN_LOADERS and _are_beyond_datasets(folder.rglob("*"))):
        parts = _own_parts(entry, Reading(expected_columns=tuple(entry.columns or ())))
    if is_for_datasets and parts and not _are_beyond_datasets(file for part in parts for file in part.files):
        parts = None
    with explaining(f"datasets: {entry.path} cannot be read"):
        if parts and not streams and entry.columns is None:
            return [Part(it.name, _held(it)) for it in parts]  # apart, as each may have a format of its own
        dataset = _loaded(entry, streams) if parts is None else datasets.concatenate_datasets(list(map(_held, parts)))
        dataset = dataset.to_iterable_dataset() if streams and parts is not None else dataset
        return [Part(_name(entry), dataset if entry.columns is None else dataset.select_columns(entry.columns))]


def _are_beyond_datasets(files: Iterable[Path | Location]) -> bool:
    """Tell whether there is a workbook, or data files of several kinds, of which `datasets` reads one."""
    kinds = {KINDS.get(suffix_of(it.name)) for it in files if not describes_data(Path(it.name))} - {None}
    return "workbook" in kinds or len(kinds) > 1


def _held(part: Part) -> Any:
    """Put a part's rows into a `Dataset`."""
    if not isinstance(part.source, DataFile):
        is_whole = part.span is None or part.span == range(len(part.source))
        return part.source if is_whole else part.source.select(part.span)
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
    has_urls = any("://" in it for names in data_files(entry).values() for it in names)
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
    is_loader = entry.path in OWN_LOADERS
    place = Path("" if is_loader else entry.path, entry.data_dir or "").expanduser()
    if is_loader:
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

    if (files := files_of(entry, place, reading)) is None:
        return None
    names = [f"./{it}" if is_hub_name(it) else it for it in files.names]  # so that none is looked for on the Hub
    return [part for it in names for part in parts_named(it, replace(reading, kind=files.kind))]


def _has_dataset_card(folder: Path) -> bool:
    """Tell whether a README says which files are which split, and how to read them."""
    card = folder / "README.md"
    return card.is_file() and bool(re.search(rb"(?m)^configs:", card.read_bytes()))


def _refuse_unused(entry: "DatasetConfig", *names: str) -> None:
    given = (it for it in names if getattr(entry, it) not in (None, "train" if it == "split" else None))
    if name := next(given, None):
        value = getattr(entry, name)
        raise InputError(f"datasets: {entry.path} cannot be read: it has no {name} {value!r}. Leave `{name}` out.")
