"""A trainer's datasets, and the examples that its task makes of them."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from truestep.compat.overrides import overridden
from truestep.compat.trainer import AsInTransformers
from truestep.data.sets import ExampleSet, Use
from truestep.distributed.joining import on_all_processes
from truestep.errors import InputError
from truestep.tasks.collated.task import CollatedTask


class Datasets(AsInTransformers):
    """The part of `BaseTrainer` that holds the data."""

    _evaluated: dict[str, list[object]]
    """For each prefix of metrics, the datasets that have had it since the run began. The first is the run's own."""
    _other_data = 0
    """While an evaluation is being logged, its dataset's place among those."""

    @property
    def train_dataset(self) -> Any:
        return self._shown_for_training or self._as_seen(self._train_dataset, self._context.train_set)

    @train_dataset.setter
    @on_all_processes
    def train_dataset(self, dataset: object) -> None:
        is_read = dataset is not None and not self._leaves_data_to_loaders
        self._context.train_set = self._task.examples(dataset, "train_dataset", "train") if is_read else None
        self._train_dataset = dataset

    @property
    def eval_dataset(self) -> Any:
        given, sets = self._eval_dataset, self._context.eval_sets
        if not isinstance(given, Mapping):
            return self._as_seen(given, sets.get(""))
        seen = {name: self._as_seen(it, sets.get(name)) for name, it in given.items()}
        if all(seen[name] is it for name, it in given.items()):
            return given
        return type(given)(seen) if type(given).__name__.endswith("DatasetDict") else seen  # type: ignore[call-arg]

    @eval_dataset.setter
    @on_all_processes
    def eval_dataset(self, dataset: object) -> None:
        sets, is_the_scripts = {}, isinstance(self._task, CollatedTask) and overridden(self, "get_eval_dataloader")
        with suppress(InputError) if is_the_scripts else nullcontext():  # its own loader may be made of anything
            sets = {} if dataset is None else self._named_sets(dataset)
        self._context.eval_sets, self._eval_dataset = sets, dataset

    def _through_prepare_dataset(self, dataset: object, use: Use) -> object:
        """Return what is to be read in place of a dataset that the constructor or `evaluate` was given."""
        return dataset

    def _as_seen(self, dataset: object, examples: ExampleSet | None) -> Any:
        """Return what a script reads as the dataset from which `examples` were made."""
        return dataset

    @property
    def _eval_set_names(self) -> list[str]:
        if isinstance(self._eval_dataset, Mapping):
            return list(self._eval_dataset)
        return [""] if self._eval_dataset is not None or overridden(self, "get_eval_dataloader") else []

    def _chosen_for_evaluation(self, wanted: object) -> dict[str, tuple[object, ExampleSet | None]]:
        """List by name what `get_eval_dataloader` is given, and the examples, unless an override needs a loader."""
        own, names = self._context.eval_sets, self._eval_set_names
        needs_loaders = self._evaluates_by_loader("get_eval_dataloader")
        if wanted is None and not names:
            raise InputError("There is nothing to evaluate: pass an eval_dataset, here or to the trainer.")
        if wanted is None:
            return {it: (it or self.eval_dataset, None) if needs_loaders else (it or None, own[it]) for it in names}
        if isinstance(wanted, str) and wanted in names:
            return {"": (wanted, None if needs_loaders else own[wanted])}
        wanted = self._through_prepare_dataset(wanted, "eval")
        sets = {} if needs_loaders else self._named_sets(wanted)
        given = wanted if isinstance(wanted, Mapping) else {"": wanted}
        return {name: (dataset, sets.get(name)) for name, dataset in given.items()}

    def _number_of(self, given: object, examples: ExampleSet | None, prefix: str, is_the_runs: bool) -> int:
        """Number the datasets that are evaluated under one prefix. The trainer's own, or else the first, is 0."""
        datasets = self._eval_dataset if isinstance(self._eval_dataset, Mapping) else {"": self._eval_dataset}
        own, identity = {}, _identity(given, examples)
        for name, dataset in datasets.items():
            if dataset is not None:
                own[name] = _identity(dataset, known := self._context.eval_sets.get(name))
                is_named = isinstance(given, str) and given == name
                if given is None or is_named or given is dataset or given is getattr(known, "as_seen", None):
                    identity = own[name]
        # `train_loss` is the run's summary.
        owners = {"train": None} | {f"eval_{name}" if name else "eval": it for name, it in own.items()}
        seen = self._evaluated.setdefault(prefix, [owners.get(prefix, identity)])
        if self.is_in_train and prefix != "train" and (is_the_runs or prefix not in owners):
            seen[0] = identity
        elif self.is_in_train and identity not in seen:  # a callback that draws new rows each time makes one curve
            seen[1:] = [identity]
        elif identity not in seen:
            seen.append(identity)
        return seen.index(identity)

    def _named_sets(self, dataset: object) -> dict[str, ExampleSet]:
        if not isinstance(dataset, Mapping):
            return {"": self._task.examples(dataset, "eval_dataset", "eval")}
        return {name: self._task.examples(it, f"eval_dataset[{name!r}]", "eval") for name, it in dataset.items()}


@dataclass
class _Object:
    address: int
    held: object = field(compare=False)  # or the next dataset might get the same address


def _identity(dataset: object, examples: ExampleSet | None) -> object:
    """Know a dataset without reading it again: by its tokens, by the digest that `datasets` keeps, or as an object."""
    of_tokens = examples and examples.summary and examples.summary.get("fingerprint")
    return of_tokens or getattr(dataset, "_fingerprint", None) or _Object(id(dataset), dataset)
