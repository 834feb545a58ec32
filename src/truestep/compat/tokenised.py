"""What a script reads as `trainer.train_dataset`: each row that it passed, with the row's tokens."""

import logging
import os
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from truestep.compat.token_columns import Columns, TokenColumns, Unpacked, as_lists, places_by_row
from truestep.data.encoding import store
from truestep.data.encoding.recipe import TokenRecipe
from truestep.data.encoding.streams import StreamedExamples
from truestep.data.formats.added_tokens import EDITED, MARK, OVERFLOW, added_names, passed_or_edited, without_added
from truestep.data.formats.fields import Fields
from truestep.data.reading.tables import Part, Table
from truestep.data.sets import ExampleSet, Prepared
from truestep.data.stand_ins import StandIn, as_given
from truestep.tasks.sequences.tokenising import Tokenised

log = logging.getLogger(__name__)

_STREAMED_TOGETHER = 64
_BUILT_IN = (str, os.PathLike, list, tuple)
_Maker = Callable[[int, Fields], Columns]
"""Makes the new columns of a row, given its index."""


def with_tokens(dataset: object, examples: ExampleSet | None) -> Any:
    """Add to each row of the dataset the tokens of its examples, once. The result is of the dataset's kind."""
    if not isinstance(examples, Tokenised | StreamedExamples) or isinstance(dataset, Table):
        return dataset
    if examples.as_seen is None:
        if examples.recipe.is_of_prompts:  # as in TRL, they get no tokens
            examples.as_seen = _file_rows(as_given(dataset), examples.table)
        elif isinstance(examples, StreamedExamples) or examples.table.is_stream:
            examples.as_seen = _stream_with_tokens(as_given(dataset), examples.table, examples.recipe)
        else:
            examples.as_seen = _table_with_tokens(as_given(dataset), examples)
    return examples.as_seen


def places_of_rows(examples: ExampleSet) -> Sequence[Sequence[int]] | None:
    """List the indices of each passed row's examples: none if it was dropped, and several if it was split.

    Returns None where packing joins the rows, and for a stream.
    """
    if not isinstance(examples, Prepared):
        return None
    if not isinstance(examples, Tokenised):
        return [[index] for index in range(examples.count or 0)]
    if examples.recipe.packing:
        return None
    places, table = places_by_row(examples.items), examples.table
    return [places.get(index, []) for index in range(table.count or sum(1 for _ in _rows_of(table)))]


def _file_rows(dataset: object, table: Table) -> Any:
    """Show the rows in place of the names of files."""
    if table.is_stream or dataset is table.parts[0].source:
        return dataset
    kind = _FileRows if isinstance(dataset, str | os.PathLike) else _Rows
    return kind(dataset, list(_rows_of(table)), lambda *_: {})


def _table_with_tokens(dataset: Any, examples: Tokenised) -> Any:
    table, recipe = examples.table, examples.recipe
    passed = without_added(next(filter(None, _rows_of(table)), {}))
    if not TokenColumns(recipe, passed, has_more=False).names:
        return dataset if dataset is table.parts[0].source else _Rows(dataset, list(_rows_of(table)), lambda *_: {})
    items = store.scratch(table.part_names, Unpacked(recipe)(table)) if recipe.packing else examples.items
    places = places_by_row(items)
    if recipe.needs_every_sequence:
        has_more = any(it.has_gaps for pair in items for it in pair.sequences)
    else:
        has_more = any(len(it) > 1 for it in places.values()) or any(count > 1 for _, count in store.outline(items))
    columns = TokenColumns(recipe, passed, has_more=has_more)
    if OVERFLOW in columns.names:
        log.info(
            f"{table.name}: some rows make several sequences. `input_ids` has the longest, and `{OVERFLOW}` the "
            "others, which trainer.data_collator takes too."
        )

    has_edits = bool(examples.statistics and examples.statistics.count(EDITED))

    def made(index: int, row: Fields) -> Columns:
        row = passed_or_edited(row) if has_edits else without_added(row)
        return columns(row, [items[place] for place in places.get(index, ())])

    if _is_from_datasets(dataset, "Dataset"):
        return _arrow_with_tokens(dataset, table, made, columns.names, reads_rows=columns.reads_rows or has_edits)
    if dataset is not table.parts[0].source:  # names of files
        return (_FileRows if isinstance(dataset, str | os.PathLike) else _Rows)(dataset, list(_rows_of(table)), made)
    rows = _Rows(dataset, dataset, made)
    return type(dataset)(rows) if type(dataset) in (list, tuple) else rows


def _arrow_with_tokens(dataset: Any, table: Table, made: _Maker, names: list[str], *, reads_rows: bool) -> Any:
    """Join the new columns to the dataset's own. They are memory-mapped if those are."""
    datasets, plain = sys.modules["datasets"], dataset.with_format(None)
    plain = plain.remove_columns(added_names(plain[0]))
    features = _features([*names, MARK])
    rows = dataset if reads_rows else [{}] * len(dataset)
    path = str(store.temporary_folder() / f"{secrets.token_hex(8)}.columns")
    with datasets.arrow_writer.ArrowWriter(features=features, path=path) as writer:
        for index, row in enumerate(rows):
            writer.write(made(index, row))
        writer.finalize()
    added = datasets.Dataset.from_file(path, in_memory=not dataset.cache_files)
    if not dataset.cache_files:
        os.remove(path)
    joined = datasets.concatenate_datasets([plain, added], axis=1, split=dataset.split)
    shape = dataset.format
    if shape["type"] == "custom":
        joined.set_transform(partial(_transformed, shape["format_kwargs"]["transform"], list(features)))
    elif shape["type"] or set(shape["columns"]) != set(dataset.column_names):
        shown = [*(it for it in shape["columns"] if it in plain.column_names), *features]
        joined.set_format(shape["type"], shown, shape["output_all_columns"], **shape["format_kwargs"])
    else:
        table.stand_for(joined)
    return joined


def _transformed(transform: Callable[[Columns], Columns], added: list[str], batch: Columns) -> Columns:
    passed = {name: values for name, values in batch.items() if name not in added}
    return {**(transform(passed) if passed else {}), **{name: batch[name] for name in added if name in batch}}


def _stream_with_tokens(dataset: Any, table: Table, recipe: TokenRecipe) -> Any:
    """Tokenise a stream's rows as a script reads them, apart from the trainer's own reading."""
    adding = partial(_batch_with_tokens, table.name, recipe, Unpacked(recipe))
    if not _is_from_datasets(dataset, "IterableDataset"):
        kind = _SizedStream if isinstance(dataset, Sized) else _Stream
        return kind(dataset, adding) if isinstance(dataset, Iterable) and not isinstance(dataset, str) else dataset
    features = dataset.features
    if features and MARK not in features:
        if not (names := TokenColumns(recipe, features, has_more=True).names):
            return dataset
        features = type(features)({**features, **_features([*names, MARK])})
    mapped = dataset.map(partial(_by_column, adding), batched=True, batch_size=_STREAMED_TOGETHER, features=features)
    table.stand_for(mapped)
    return mapped


def _batch_with_tokens(name: str, recipe: TokenRecipe, tokenise: Unpacked, rows: list[Any]) -> list[Any]:
    examples = list(tokenise(Table(name, [Part(name, rows)])))
    places = places_by_row(examples)

    def made(index: int, row: Fields) -> Columns:
        columns = TokenColumns(recipe, row := passed_or_edited(row), has_more=True)
        return columns(row, [examples[place] for place in places.get(index, ())]) if columns.names else {}

    return list(_Rows(rows, rows, made))


def _by_column(adding: Callable[[list[Any]], list[Any]], batch: Mapping[str, Sequence[Any]]) -> Columns:
    rows = adding([dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)])
    return {name: [row[name] for row in rows] for name in rows[0]}


class _OfItsClass(StandIn):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Let `isinstance` hold for a script's own class. Code for a built-in one would need the real thing."""
        return type(self) if isinstance(self._stands_for, _BUILT_IN) else type(self._stands_for)


@Sequence.register
class _Rows(_OfItsClass):
    def __init__(self, passed: object, rows: Sequence[Any], made: _Maker) -> None:
        super().__init__(passed, _shown_rows=rows, _maker=made)

    def __len__(self) -> int:
        return len(self._shown_rows)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(place := range(len(self))[index], range):
            return [self[it] for it in place]
        row = self._shown_rows[place]
        if not isinstance(row, Mapping):
            return row
        return without_added(row) | as_lists(self._maker(place, row))

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        """Take the tokens along, since their file may not outlast the process."""
        rows = enumerate(self._shown_rows[index] for index in range(len(self)))
        made: list[Columns] = [self._maker(at, it) if isinstance(it, Mapping) else {} for at, it in rows]
        return type(self), (self._stands_for, self._shown_rows, partial(_made_before, made))


def _made_before(made: list[Columns], index: int, _: Fields) -> Columns:
    return made[index] if index < len(made) else {}


class _FileRows(_Rows):
    """A file's rows, which still serve as its path."""

    def __fspath__(self) -> str:
        return os.fspath(self._stands_for)

    __str__ = __fspath__


class _Stream(_OfItsClass, IterableDataset[Any]):
    def __init__(self, passed: Iterable[Any], adding: Callable[[list[Any]], list[Any]]) -> None:
        super().__init__(passed, _with_tokens=adding)

    def __iter__(self) -> Iterator[Any]:
        rows = iter(self._stands_for)
        while batch := list(islice(rows, _STREAMED_TOGETHER)):
            yield from self._with_tokens(batch)

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return type(self), (self._stands_for, self._with_tokens)


class _SizedStream(_Stream):
    def __len__(self) -> int:
        return len(self._stands_for)


def _rows_of(table: Table) -> Iterator[Fields]:
    return (record.fields for part in table.parts for record in part.records())


def _is_from_datasets(dataset: object, kind: str) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets"), kind, ()))


def _features(names: Iterable[str]) -> Any:
    datasets = sys.modules["datasets"]
    ids = datasets.List(datasets.Value("int32"))
    others = {MARK: datasets.Value("int64"), OVERFLOW: datasets.List({"input_ids": ids, "labels": ids})}
    return datasets.Features({name: others.get(name, ids) for name in names})
