"""Wraps any source of rows as a table that can be read repeatedly and is never held whole."""

import copy
import hashlib
import json
import os
import re
import reprlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from truestep.config.roles import KNOWN, normal
from truestep.data.reading.files import DataFile
from truestep.data.reading.finding import files_of_split, find_files, has_data_suffix, is_archive, members_of_split
from truestep.data.reading.unpacking import Location, open_bytes
from truestep.data.rows import MAX_COLUMNS, TOO_WIDE, RowError, place_in_list
from truestep.errors import InputError, explaining, first_few, library

if TYPE_CHECKING:
    from datasets import Dataset  # type: ignore[import-untyped, unused-ignore]

T = TypeVar("T")


class Record(NamedTuple):
    fields: Mapping[str, Any]
    origin: str
    problem: str | None = None


class Contents(NamedTuple):
    digest: str
    is_complete: bool
    """False where rows hold objects that the digest cannot see into."""


@dataclass(frozen=True)
class Part:
    """A file, or a dataset in Python. Each part of a table may have a format of its own."""

    name: str
    source: Any
    """A `DataFile`, or an iterable or indexable of rows."""
    files: tuple[Location, ...] = ()
    """The files that hold all of its rows, if any do. They are hashed in place of the rows."""
    span: range | None = None
    """The rows to take, if not all."""
    columns: tuple[str, ...] | None = None
    """The columns to keep, if not all."""
    decodes_images: bool = False
    """Whether `datasets` is left to decode its images, as a user's own code expects."""

    @property
    def has_cells(self) -> bool:
        return isinstance(self.source, DataFile) and self.source.kind in ("delimited", "workbook")

    @property
    def is_arrow(self) -> bool:
        """Whether Arrow holds the rows, and so fills in null for the keys that a row's struct lacks."""
        return self.source.kind == "parquet" if isinstance(self.source, DataFile) else hasattr(self.source, "features")

    def records(self) -> Iterator[Record]:
        is_file = isinstance(self.source, DataFile)
        values = self.source.records() if is_file else ((0, row) for row in self._rows())
        start, stop = (0, None) if self.span is None else (self.span.start, self.span.stop)
        for index, (line, value) in islice(enumerate(values), start, stop):
            place = f"row {index + 1}" if is_file else place_in_list(index)
            origin = f"{self.name}, {place} (line {line})" if line else f"{self.name}, {place}"
            if isinstance(value, dict | Mapping):
                fields = value if self.columns is None else {it: value[it] for it in self.columns if it in value}
                yield Record(fields, origin) if len(fields) <= MAX_COLUMNS else Record({}, origin, TOO_WIDE)
            elif isinstance(value, RowError):
                yield Record({}, origin, str(value))
            else:
                yield Record({}, origin, f"a row must have named fields, but this is {reprlib.repr(value)}")

    @property
    def as_read(self) -> Any:
        """The source, or a copy that leaves its images to be decoded here."""
        return self.source if self.decodes_images else _with_images_undecoded(self.source)

    def _rows(self) -> Iterable[object]:
        return _each_row(self.as_read)

    @cached_property
    def contents(self) -> Contents:
        """Hash the files, or else the rows. It is cached here, since the two sides of a split share their parts."""
        options = self.source.options if isinstance(self.source, DataFile) else None
        hasher, is_complete = hashlib.sha256(repr([options, self.span, self.columns]).encode()), True

        def plain(value: object) -> object:
            nonlocal is_complete
            if hasattr(value, "tolist"):
                return value.tolist()
            if isinstance(value, Mapping):
                return dict(value)
            if isinstance(value, bytes):
                return hashlib.sha256(value).hexdigest()
            is_complete = False
            return type(value).__name__

        for path in self.files:
            with open_bytes(path, decompress=False) as file:
                hasher.update(hashlib.file_digest(file, "sha256").digest())  # type: ignore[call-overload]
        for row in () if self.files else self._rows():
            try:
                hasher.update(json.dumps(row, default=plain).encode())
            except (TypeError, ValueError, RecursionError):  # odd keys, or a row that holds itself
                is_complete = False
        return Contents(hasher.hexdigest()[:32], is_complete)


class Selection(Protocol):
    """Picks a table's rows from those of its parts, once they are read. Its `repr` is in the cache's key."""

    def select(self, rows: Iterator[Any], table: "Table", recogniser: Any) -> Iterator[Any]: ...


@dataclass
class Table:
    name: str
    parts: Sequence[Part]
    side: Selection | None = None
    """The side of a train and eval split, if only its rows belong to this table."""
    streams: bool = False
    """Whether it is read as the steps reach it, whatever its parts are."""

    @cached_property
    def is_stream(self) -> bool:
        source = self.parts[0].source
        # Torch's streams inherit a `__getitem__` that only raises.
        is_torch_stream = any(kind.__name__ == "IterableDataset" for kind in type(source).__mro__)
        return self.streams or (not isinstance(source, DataFile) and (is_torch_stream or not _is_indexed(source)))

    @property
    def data_files(self) -> list[DataFile]:
        return [part.source for part in self.parts if isinstance(part.source, DataFile)]

    @property
    def part_names(self) -> list[str]:
        return [part.name for part in self.parts]

    @property
    def count(self) -> int | None:
        """The number of rows, if it is known without reading them."""
        sources = [part.source if part.span is None else part.span for part in self.parts]
        return sum(map(len, sources)) if not self.side and all(isinstance(it, Sized) for it in sources) else None

    def stand_for(self, dataset: "Dataset") -> None:
        """Have `read_table` give this table for a dataset of the same rows, for as long as that is unchanged."""
        dataset._truestep_table = (getattr(dataset, "_fingerprint", None), self)

    def contents(self) -> Contents:
        """Identify the rows by a digest of each part. A stream has none, as it may be endless."""
        found = [Contents("", False) if self.is_stream else part.contents for part in self.parts]
        return Contents(" ".join(it.digest for it in found), all(it.is_complete for it in found))


@dataclass(frozen=True)
class Reading:
    """The settings for reading a file or a hub dataset."""

    encoding: str | None = None
    expected_columns: tuple[str, ...] = ()
    split: str | None = None
    default_splits: tuple[str, ...] = ("train",)
    config: str | None = None
    streams: bool = False
    kind: str | None = None
    """The kind of the files, in place of what their endings say."""


def read_table(source: object, name: str, reading: Reading | None = None) -> Table:
    """Make a table of paths, a hub dataset's name or rows in Python. Messages call the last of these `name`."""
    if isinstance(source, Table):
        return source
    fingerprint, table = getattr(source, "__dict__", {}).get("_truestep_table", (None, None))
    if table and fingerprint == getattr(source, "_fingerprint", None) and not getattr(source, "_format_type", None):
        return replace(table, name=name)
    names = [source] if isinstance(source, str | os.PathLike) else source
    if isinstance(names, list | tuple) and names and all(isinstance(it, str | os.PathLike) for it in names):
        if names is source and _is_prose(os.fspath(names[0])):
            raise InputError(f"{name} is a list of texts. Pass rows with named fields, as in {{'text': ...}}.")
        parts = [part for it in names for part in parts_named(os.fspath(it), reading or Reading())]
        if len(parts) > 1 and reading and reading.streams:
            raise InputError("--dataset_streaming takes one hub dataset.")
        return Table(first_few([os.fspath(it) for it in names], " + ", shown=3), parts)
    if isinstance(source, Mapping):
        raise InputError(
            f"{name} is a mapping with the keys {reprlib.repr(list(source))}. Pass one split, or a list of rows."
        )
    if hasattr(source, "iloc"):
        raise InputError(f"{name} is a pandas table. Pass its rows: `.to_dict('records')`.")
    if isinstance(source, Iterator | bytes) or not (_is_indexed(source) or isinstance(source, Iterable)):
        raise InputError(
            f"{name} must be a list of dicts, a dataset, a stream that can be read again, or the path of a file, not "
            f"{type(source).__name__}."
        )
    return Table(name, [Part(name, source)])


def _is_prose(name: str) -> bool:
    return " " in name and not (os.path.exists(name) or has_data_suffix(name.partition("#")[0]))


def parts_named(name: str, reading: Reading) -> list[Part]:
    folder = Path(os.path.expanduser(name))
    is_saved = is_saved_dataset(folder)
    # A folder with splits, as `datasets` lays one out, is read by that library.
    if is_hub_name(name) or (folder.is_dir() and not is_saved and (reading.split or reading.config)):
        return [Part(name, _from_hub(name, reading))]
    unused = {"--dataset_config": reading.config, "--dataset_streaming": reading.streams}
    unused["a split"] = bool(reading.split) and not (is_saved or is_archive(folder))
    if given := [flag for flag, value in unused.items() if value]:
        raise InputError(f"{given[0]} is for a hub dataset, but {name} is on this machine.")
    if is_saved:
        dataset = _from_disk(folder, reading)
        return [Part(name, dataset, tuple(Location(Path(it["filename"])) for it in dataset.cache_files))]
    known = KNOWN | set(map(normal, reading.expected_columns))
    return [
        Part(f"{it}#{sheet}" if sheet else str(it), DataFile(it, sheet, reading.encoding, known, reading.kind), (it,))
        for it, sheet in (files_of_split(folder, reading.split) if reading.split else find_files(name))
    ]


def is_saved_dataset(folder: Path) -> bool:
    return any(os.path.isfile(folder / marker) for marker in ("state.json", "dataset_dict.json"))


def has_splits(name: str) -> bool:
    """Tell whether a name is a hub dataset, or a folder or archive with files or splits named `train` and `test`."""
    if is_archive(folder := Path(os.path.expanduser(name))):
        train, test = (set(members_of_split(folder, it)) for it in ("train", "test"))
        return bool(train and test and train.isdisjoint(test))
    if not folder.is_dir():
        return is_hub_name(name)
    words = {word for path in folder.rglob("*") for word in re.findall("[a-z]+", path.name.lower())}
    return words >= {"train", "test"}


def is_hub_name(name: str) -> bool:
    """Tell whether a name is `owner/name` with no such folder here. A mistyped path must not be sent anywhere."""
    has_the_form = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) and not has_data_suffix(name)
    return bool(has_the_form) and not os.path.exists(name.partition("/")[0])


def _from_hub(name: str, reading: Reading) -> Iterable[object]:
    purpose, failure = f"A split of {name}", f"{name} cannot be read as a dataset with splits"
    if is_hub_name(name):
        purpose = f"{name} is no file here, and a hub dataset"
        failure = f"{name} is no file here, and cannot be read from the Hugging Face Hub"
    else:
        name = os.path.abspath(os.path.expanduser(name))
    datasets = library("datasets", purpose)
    with explaining(failure):
        splits = datasets.load_dataset(name, reading.config, streaming=reading.streams)
    return _split_of(splits, name, reading)


def _from_disk(folder: Path, reading: Reading) -> "Dataset":
    datasets = library("datasets", f"{folder} was written by save_to_disk, which")
    with explaining(f"{folder} cannot be read as a saved dataset"):
        loaded = datasets.load_from_disk(str(folder))
    if not isinstance(loaded, Mapping) and reading.split:
        raise InputError(f"{folder} holds one dataset, so it has no split {reading.split!r}.")
    return (_split_of(loaded, str(folder), reading) if isinstance(loaded, Mapping) else loaded).with_format(None)


def _split_of(splits: Mapping[str, T], name: str, reading: Reading) -> T:
    wanted = (reading.split,) if reading.split else reading.default_splits
    for split in wanted:
        if split in splits:
            return splits[split]
    flag = "--dataset_train_split" if "train" in reading.default_splits else "--dataset_test_split"
    raise InputError(f"{name} has no split {wanted[0]!r}. Choose one of {list(map(str, splits))} with {flag}.")


def _is_indexed(source: object) -> bool:
    return isinstance(source, Sized) and hasattr(source, "__getitem__")


def _with_images_undecoded(dataset: Any) -> Any:
    """Have `datasets` give an image as its bytes or path. Decoding would fetch a URL, and name no bad row."""
    datasets = sys.modules.get("datasets")
    if not (datasets and isinstance(dataset, datasets.Dataset | datasets.IterableDataset)):
        return dataset
    if "Image(" not in repr(dataset.features):
        return dataset
    if isinstance(dataset, datasets.IterableDataset):
        if getattr(dataset._ex_iterable, "decoding_pool", None):  # its user has called `decode()`
            return dataset
        (stream := dataset.decode(False)).set_epoch(dataset.epoch)
        stream.load_state_dict(dataset._starting_state_dict)
        return stream
    if dataset._format_type not in (None, "numpy", "torch"):
        return dataset

    def undecoded(feature: Any) -> Any:
        if isinstance(feature, Mapping):
            return {name: undecoded(it) for name, it in feature.items()}
        if hasattr(feature, "feature"):
            (feature := copy.copy(feature)).feature = undecoded(feature.feature)
        return datasets.Image(decode=False) if isinstance(feature, datasets.Image) else feature

    dataset = dataset.with_format(None, dataset._format_columns, dataset._output_all_columns)  # a copy
    dataset.info.features = datasets.Features(undecoded(dataset.features))
    return dataset


def _each_row(dataset: Any) -> Iterable[object]:
    # A torch dataset without `__iter__` may never raise IndexError.
    return dataset if isinstance(dataset, Iterable) else (dataset[index] for index in range(len(dataset)))
