"""TRL's settings for the datasets of a script, and its mixtures."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from truestep.config import upstream
from truestep.config.base import Settings, raise_all
from truestep.config.limits import check_size
from truestep.config.values import quoted, setting, untyped_value
from truestep.errors import InputError, attempt

if TYPE_CHECKING:
    from datasets import DatasetDict, IterableDatasetDict  # type: ignore[import-untyped]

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
    """One dataset of a mixture. Each argument is a field with its help; see docs/data-files.md.

    Example:
        DatasetConfig("json", data_files="chats.jsonl", columns=["messages"])
    """

    path: str = setting("", "What `--data` takes, or a file format with `data_files`.")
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
        DatasetMixtureConfig(["my/chats", {"path": "my/maths", "split": "dev"}], test_split_size=0.1)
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
        entry = untyped_value(entry, "it") if entry.lstrip().startswith("{") else {"path": entry}
    if dataclasses.is_dataclass(entry):
        entry = vars(entry)
    check_size("it", entry)
    if not isinstance(entry, Mapping):
        raise InputError(f"it must be a name or a mapping with a `path`, not {quoted(entry, 80)}.")
    return DatasetConfig(**{str(name): value for name, value in entry.items()})


def get_dataset(mixture_config: DatasetMixtureConfig) -> "DatasetDict | IterableDatasetDict":
    """Load the datasets of `mixture_config` and join them as the split `train`, less a `test` if it asks for one.

    Example:
        chats = DatasetConfig("json", data_files="chats.jsonl")
        splits = get_dataset(DatasetMixtureConfig([chats], test_split_size=0.1))
        print(len(splits["train"]), len(splits["test"]))
    """
    mixture_config.validate()
    if not mixture_config.datasets:
        raise InputError("The mixture has no datasets.")
    from truestep.compat.mixtures import load_mixture  # late, so that `--help` does not wait for the readers
    from truestep.tracking.console import show_messages

    show_messages()
    return load_mixture(mixture_config)
