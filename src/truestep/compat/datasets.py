"""TRL's settings for the datasets of a script, and its mixtures."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from truestep.config import upstream
from truestep.config.base import Settings, raise_all
from truestep.config.values import setting, untyped_value
from truestep.errors import InputError, attempt, explaining, library

if TYPE_CHECKING:
    from datasets import DatasetDict, IterableDatasetDict  # type: ignore[import-untyped]

_SPLIT_SEED = 42  # fixed, so that all processes and a resumed run hold the same rows out

OF_BUFFERS = upstream.without_effect("buffers are not synchronised during a step", ignore_bias_buffers=False)


@dataclass
class ScriptArguments(Settings):
    """Settings of the dataset that a script loads. Each argument is a field with its help; see docs/settings.md.

    Example:
        [script_args] = TrlParser(ScriptArguments).parse_args_and_config(["--dataset_name", "my/chats"])
    """

    _upstream_settings = OF_BUFFERS

    dataset_name: str | None = setting(None, "Hub name or folder of the dataset.")
    dataset_config: str | None = setting(None, "Its configuration.")
    dataset_train_split: str = setting("train", "The split to train on.")
    dataset_test_split: str = setting("test", "The split to evaluate on.")
    dataset_streaming: bool = setting(False, "Read the dataset as the steps reach it.")


@dataclass
class DatasetConfig(Settings):
    """One dataset of a mixture. Each argument is a field with its help; the first five go to `load_dataset`.

    Example:
        DatasetConfig("json", data_files="chats.jsonl", columns=["messages"])
    """

    path: str = setting("", "Hub name, folder or file format.")
    name: str | None = setting(None, "Its configuration.")
    data_dir: str | None = setting(None, "The folder within it.")
    data_files: Any = setting(None, "The files within it.")
    split: str = setting("train", "The split to take.")
    columns: list[str] | None = setting(None, "The columns to keep. Unset: all.")
    fraction: float | None = setting(None, "Its share of the mixture, relative to the others'.", least=0)

    def _conflicts(self) -> Iterator[str]:
        if not self.path:
            yield "path must be given."


@dataclass
class DatasetMixtureConfig(Settings):
    """Several datasets as one, for `get_dataset`. Each argument is a field with its help; see docs/settings.md.

    Example:
        get_dataset(DatasetMixtureConfig(["my/chats", {"path": "my/maths", "split": "dev"}], test_split_size=0.1))
    """

    datasets: list[Any] | None = setting(None, "Datasets to join, each a name or a mapping with a `path`.")
    streaming: bool = setting(False, "Read them as the steps reach them, one after the other.")
    test_split_size: float | None = setting(None, "Rows to hold out as `test`; below 1, a share.", above=0)

    def validate(self) -> None:
        given, problems = [] if self.datasets is None else self.datasets, []
        self.datasets = list(given) if isinstance(given, list | tuple) else [given]
        for index, entry in enumerate(self.datasets):
            try:
                self.datasets[index] = _as_config(entry)
            except InputError as error:
                problems += [f"datasets, entry {index + 1}: {line}" for line in str(error).splitlines()]
        attempt(problems, super().validate)
        raise_all(problems)

    def _conflicts(self) -> Iterator[str]:
        fractions = [it.fraction for it in self.datasets or () if isinstance(it, DatasetConfig)]
        if set(fractions) - {None}:
            if None in fractions:
                yield "datasets: give a fraction for every dataset, or for none."
            elif not any(fractions):
                yield "datasets: at least one fraction must be above 0."
            if self.streaming:
                yield "datasets: a fraction needs the number of rows, which streaming does not tell."
        if self.test_split_size and self.streaming:
            yield "test_split_size cannot split a stream. Unset streaming."
        if self.test_split_size and self.test_split_size > 1 and self.test_split_size % 1:
            yield f"test_split_size must be a whole number, or a share below 1, not {self.test_split_size}."


def _as_config(entry: object) -> DatasetConfig:
    if isinstance(entry, str):  # from a flag
        entry = untyped_value(entry) if entry.lstrip().startswith("{") else {"path": entry}
    if dataclasses.is_dataclass(entry):
        entry = vars(entry)
    if not isinstance(entry, Mapping):
        raise InputError(f"it must be a name or a mapping with a `path`, not {entry!r:.80}.")
    return DatasetConfig(**{str(name): value for name, value in entry.items()})


def get_dataset(mixture_config: DatasetMixtureConfig) -> "DatasetDict | IterableDatasetDict":
    """Load the datasets of `mixture_config` and join them as the split `train`, less a `test` if it asks for one."""
    mixture_config.validate()
    if not (entries := mixture_config.datasets):
        raise InputError("The mixture has no datasets.")
    datasets, parts = library("datasets", "A mixture of datasets"), []
    for entry in entries:
        place = {name: getattr(entry, name) for name in ("name", "data_dir", "data_files", "split")}
        with explaining(f"datasets: {entry.path} cannot be read"):
            dataset = datasets.load_dataset(entry.path, **place, streaming=mixture_config.streaming)
            parts.append(dataset if entry.columns is None else dataset.select_columns(entry.columns))
    if entries[0].fraction is not None:
        # As many rows as there can be with no row taken twice.
        scale = min(len(part) / entry.fraction for part, entry in zip(parts, entries, strict=True) if entry.fraction)
        parts = [part.take(round(scale * entry.fraction)) for part, entry in zip(parts, entries, strict=True)]
    with explaining("datasets: they cannot be joined"):
        joined = datasets.concatenate_datasets(parts)
    if not (size := mixture_config.test_split_size):
        return (datasets.IterableDatasetDict if mixture_config.streaming else datasets.DatasetDict)(train=joined)
    with explaining("test_split_size does not fit the mixture"):
        return joined.train_test_split(test_size=size if size < 1 else int(size), seed=_SPLIT_SEED)
