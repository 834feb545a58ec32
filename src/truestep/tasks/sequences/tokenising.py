"""From what a user passes as a dataset to a set of examples, tokenised once for all processes."""

import copy
import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from truestep.config.base import changed_names
from truestep.config.language_model import LanguageModelArguments
from truestep.data.encoding import store
from truestep.data.encoding.preparation import Preparation, has_current_images
from truestep.data.encoding.processing import ImageProcessing
from truestep.data.encoding.prompts import fill_columns
from truestep.data.encoding.recipe import TokenRecipe, Truncation
from truestep.data.encoding.redrawing import source_of_randomness
from truestep.data.encoding.rendering import prints_date
from truestep.data.encoding.statistics import DataStatistics
from truestep.data.encoding.streams import StreamedExamples
from truestep.data.encoding.summary import tree_tokens
from truestep.data.examples import Example
from truestep.data.formats.catalog import Format
from truestep.data.formats.columns import head_of
from truestep.data.formats.fields import Fields
from truestep.data.formats.images import count_of, has_images
from truestep.data.reading.tables import Reading, Record, Table, read_table
from truestep.data.rows import row_count
from truestep.data.sampling import StepOrder
from truestep.data.sets import ExampleSet, Prepared, Use, require_same_data
from truestep.data.stand_ins import as_given
from truestep.distributed.agreement import digest, require_same
from truestep.distributed.joining import join
from truestep.errors import InputError
from truestep.models.generation import positions_of
from truestep.models.loading import ModelSource
from truestep.tracking.progress import Display

log = logging.getLogger(__name__)

_STREAMED_EXAMPLES_CHECKED, _STREAMED_ROWS_SEARCHED = 256, 32


class HasImages(InputError):
    """The rows have images that only a collator can prepare."""

    first_row: Fields


class Tokenised(Prepared):
    """Examples, with the table and the recipe that they were made of."""

    table: Table
    recipe: TokenRecipe
    prompt_keys: NDArray[np.int64]
    """A hash of each row's prompt."""
    as_seen: object = None
    """The dataset with its tokens, once a script has read that."""

    @property
    def items(self) -> Sequence[Example]:
        return self._items

    def __reduce__(self) -> tuple[object, ...]:
        return Prepared, (self._items, self.summary, self.statistics)  # all that a loader's worker needs


class Tokenising:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | None,
        args: LanguageModelArguments,
        sources: Sequence[ModelSource],
        load_processor: Callable[[], object] = lambda: None,
    ) -> None:
        self._tokenizer, self._args, self._sources = tokenizer, args, sources
        takes_images = args._images == "trained" and sources and all(it.is_for_images for it in sources)
        self.images = ImageProcessing(tokenizer, load_processor) if takes_images else None
        self.defers_numbers = args._has_user_loss
        self.virtual_tokens = 0
        self._display = Display(lambda: bool(args.disable_tqdm) or not join().is_main)
        self._train_prompts: NDArray[np.int64] | None = None
        self.day = join().from_main("the template's date", self._day_of_the_run) if prints_date(tokenizer) else None
        """What a template that prints the date is told, for the whole run."""

    @property
    def positions(self) -> int | None:
        """The most tokens that a sampled sequence may have in all the models, if any names a limit."""
        sources: Sequence[Any] = self._sources  # of which only the config is read
        return min(filter(None, map(positions_of, sources)), default=None)

    def recipe(self, formats: Sequence[Format]) -> TokenRecipe:
        """Start a recipe for rows of these formats, from the settings that all methods have."""
        args = self._args
        # One image often has more tokens than the default, which is meant for text.
        spares_images = bool(self.images) and "max_length" not in changed_names(args)
        truncation = Truncation(args.max_length, args.truncation_mode == "keep_end", spares_images=spares_images)
        return TokenRecipe(
            *(self._tokenizer, formats, truncation),
            weight_column=args.weight_column,
            defers_numbers=self.defers_numbers,
            encoding=args.encoding,
            columns=args._columns,
            as_chat=args.as_chat,
            skips_bad_rows=args.on_bad_row == "skip",
            day=self.day,
            images=self.images,
            refuses_images=args._images == "refused" or any(it.is_for_images for it in self._sources),
        )

    @staticmethod
    def table(dataset: object, name: str, use: Use, recipe: TokenRecipe) -> Table:
        """Find a dataset's rows, without reading them."""
        splits = ("train",) if use == "train" else ("test", "validation")
        expected = (*recipe.columns.values(), recipe.text_field)
        return read_table(as_given(dataset), name, Reading(recipe.encoding, expected, default_splits=splits))

    def examples(
        self, dataset: object, name: str, use: Use, recipe: TokenRecipe, has_collator: bool = False
    ) -> ExampleSet:
        """Read, check and tokenise a dataset, or take its tokens from the cache, and report on it.

        Raises `HasImages` if its images are for a user's collator, as `has_collator` says, or suit no other.
        """
        if use == "predict":  # a test set need have no flags or weights, and each of its rows is predicted
            columns = {role: it for role, it in recipe.columns.items() if role not in ("train", "weight")}
            recipe = replace(recipe, weight_column=None, defers_numbers=True, columns=columns)
        table = self.table(dataset, name, use, recipe)
        if recipe.keeps_columns or recipe.format_row:
            table = replace(table, parts=[replace(it, decodes_images=True) for it in table.parts])
        if self.images:
            recipe = self._for_images(table, recipe, has_collator)
        if use == "train":
            self._train_prompts = None
            if recipe.encoding and not table.data_files:
                log.info(f"encoding has no effect on {table.name}, which is no file.")
            if table.is_stream:
                return self._streamed(table, name, recipe, dataset, has_collator)

        require_same_data(name, table.count, lambda: digest([self._vocabulary, table.contents().digest]), join())
        examples: Sequence[Example]
        if recipe.keeps_columns:
            examples, (facts, prompts) = self._in_memory(table, name, recipe)
            statistics = DataStatistics(**facts["statistics"])
        else:
            examples = stored = self._stored(table, name, recipe)
            facts, prompts, statistics = stored.facts, stored.prompt_keys, DataStatistics(**stored.facts["statistics"])
            statistics.rename_places(stored.renamed)
        self._check_fit([examples[index] for index in facts["extremes"]])
        if has_any := "images" in facts["summary"]:
            self._take_images(table.name, has_collator)

        summary = statistics.counts | facts["summary"] | {"format": statistics.description}
        is_shuffled = use == "train" and self._args.train_sampling_strategy != "sequential"
        order = StepOrder(len(examples), self._args._stride[0], self._args._order_seed, is_shuffled)
        summary["tree_tokens"] = tree_tokens(examples, summary["tokens"], order)
        _tell(table.name, summary, statistics, recipe)
        if use == "train":
            self._train_prompts = prompts
            self._warn_of_one_draw(table, recipe, len(examples))
        elif use == "eval" and self._train_prompts is not None:
            summary["overlap_rows"] = overlap = int(np.isin(prompts, self._train_prompts).sum())
            if overlap:
                log.warning(f"{table.name}: in {row_count(overlap)}, the prompt is also in the training data.")
        tokenised = Tokenised(examples, summary, statistics)
        tokenised.table, tokenised.recipe, tokenised.prompt_keys = table, recipe, prompts
        tokenised.as_seen = dataset if has_any else None  # as in TRL, the collator prepares such rows
        return tokenised

    def _for_images(self, table: Table, recipe: TokenRecipe, has_collator: bool) -> TokenRecipe:
        """Give a table whose first rows have an image the processor's chat template, for its other rows too."""
        assert self.images
        head = _first_rows(table)
        is_meant = any(it.fields.get(name) is not None for it in head[:1] for name in ("image", "images"))
        if not (is_meant and has_collator) and not any(has_images(it.fields, recipe.columns) for it in head):
            return recipe
        if has_collator or self.images.obstacle:
            cause = "with a data_collator of your own" if has_collator else f"and {self.images.obstacle}"
            error = HasImages(
                f"{table.name} has images, {cause}. Only SFTTrainer trains on those, if it is built with such rows, "
                "in a list or a dataset."
            )
            error.first_row = head[0].fields
            raise error
        return replace(recipe, tokenizer=self.images.tokenizer)

    def _take_images(self, name: str, has_collator: bool) -> None:
        assert self.images
        if has_collator:
            raise InputError(f"{name} has images, but not in its first rows, which decide what your collator is given.")
        self.images.is_used = True
        for source in self._sources:
            source.use_vision_tower()

    def _warn_of_one_draw(self, table: Table, recipe: TokenRecipe, count: int) -> None:
        args, (rows, steps) = self._args, self._args._stride
        epochs = args.max_steps / steps / -(-count // rows) if args.max_steps > 0 else args.num_train_epochs
        if epochs > 1 and (source := source_of_randomness(table, recipe)):
            log.warning(
                f"{table.name}: {source} is random, but the rows are tokenised once, so every epoch has the same draw. "
                "A stream is drawn anew: pass an IterableDataset, and set max_steps."
            )

    def _stored(self, table: Table, name: str, recipe: TokenRecipe) -> store.Store:
        """Find the tokens in the cache, or write them there.

        Rank 0 goes first. Then one process of each host that does not share its cache, then any that is left.
        """
        processes, key, names = join(), recipe.key(table), table.part_names

        def found_or_made(key: str | None) -> store.Store:
            if key and (found := store.find(key, names, lambda it: has_current_images(it, recipe, table))):
                log.info(f"{table.name}: the tokens come from the cache.")
                return found
            with processes.busy(), self._display.counter("tokenising", table.count) as advance:
                preparation = Preparation(recipe, table, advance)
                return store.write(key, names, preparation.examples(), preparation.manifest)

        stored = found_or_made(key) if processes.is_main else None
        key = processes.from_main(f"the tokens of {name}", lambda: stored.key if stored else None)
        if stored is None and processes.local_rank == 0:
            stored = found_or_made(key)
        processes.gather(f"the tokens of {name} on each host")
        stored = stored or found_or_made(key)
        require_same(processes, "data", {f"the digest of the tokens of {name}": stored.facts["summary"]["fingerprint"]})
        return stored

    def _in_memory(self, table: Table, name: str, recipe: TokenRecipe) -> tuple[list[Example], store.Manifest]:
        """Tokenise without the cache, since the columns for a collator or a reward function may hold anything."""
        processes = join()

        def listed() -> tuple[list[Example], store.Manifest]:
            with self._display.counter("tokenising", table.count) as advance:
                preparation = Preparation(recipe, table, advance)
                return list(preparation.examples()), preparation.manifest()

        def for_all() -> tuple[list[Example], store.Manifest]:
            with processes.busy():
                return listed()

        if not recipe.is_of_prompts:
            return processes.from_main(f"the tokens of {name}", for_all)
        examples, (facts, prompts) = listed()  # on every rank, since not every object can be sent to another
        require_same(processes, "data", {f"the digest of {name}": digest([it.sequences[0].ids for it in examples])})
        facts["summary"]["columns"] = fill_columns(examples)
        return examples, (processes.from_main(f"the summary of {name}", lambda: facts), prompts)

    def _streamed(
        self, table: Table, name: str, recipe: TokenRecipe, dataset: object, has_collator: bool
    ) -> ExampleSet:
        if recipe.shuffle_seed is not None:
            raise InputError("shuffle_dataset cannot be used with a stream. Shuffle the stream itself.")

        processes = join()
        require_same_data(name, None, lambda: digest(self._vocabulary), processes)

        def check(example: Example) -> None:
            self._check_fit([example])
            if any(it.images for it in example.sequences):
                self._take_images(table.name, has_collator)
                stream.as_seen = dataset

        stream = StreamedExamples(table, recipe, self._args._order_seed, processes, check)
        stream.sample(_STREAMED_EXAMPLES_CHECKED)  # so that mistakes show before weights load
        return stream

    @property
    def _vocabulary(self) -> object:
        return self._tokenizer and (len(self._tokenizer), self._tokenizer.chat_template)

    def _check_fit(self, examples: list[Example]) -> None:
        for source in self._sources:
            source.check_fits(examples, self.virtual_tokens)

    def _day_of_the_run(self) -> date:
        folder = self._args._folder
        if isinstance(checkpoint := self._args.resume_from_checkpoint, str):
            folder = Path(checkpoint).expanduser().parent
        with suppress(OSError, ValueError, KeyError, TypeError):
            if any(folder.glob("checkpoint-*")):
                return date.fromisoformat(json.loads((folder / "run.json").read_bytes())["template_date"])
        return date.today()


def rewinder(table: Table) -> Callable[[], None]:
    """Return a function that takes a stream which keeps its place back to where it is now."""
    part, state = table.parts[0], None
    if table.is_stream and not hasattr(part.source, "_starting_state_dict"):  # those of `datasets` start anew
        with suppress(Exception):  # a stream need not have a working state
            state = copy.deepcopy(part.source.state_dict())

    def rewind() -> None:
        if state is not None:
            with suppress(Exception):
                part.source.load_state_dict(copy.deepcopy(state))

    return rewind


def _first_rows(table: Table) -> list[Record]:
    rewind = rewinder(table)
    head = head_of(islice(table.parts[0].records(), _STREAMED_ROWS_SEARCHED if table.is_stream else None))
    rewind()
    return head


def _tell(name: str, summary: dict[str, Any], statistics: DataStatistics, recipe: TokenRecipe) -> None:
    kept = statistics.rows - statistics.count("bad_rows") - statistics.count("dropped_rows")
    tokens = f"{summary['tokens']:,} tokens"
    tokens += "" if recipe.is_of_prompts else f", {summary['trained_tokens']:,} trained"
    tokens += f"; {count_of(summary['images'])}" if "images" in summary else ""
    log.info(f"{name}: {row_count(kept)} of {statistics.description}; {tokens}.")
    statistics.tell_findings(name)
    if recipe.packing:
        log.info(f"{name}: packed into {summary['examples']:,} blocks of up to {recipe.packing[0]:,} tokens.")
