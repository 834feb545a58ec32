"""A table of rows to examples, a batch at a time, counting what was cut or dropped."""

import hashlib
from array import array
from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import chain
from typing import Any

import numpy as np

from truestep.config.roles import normal
from truestep.data.encoding import store
from truestep.data.encoding.answers import NO_ANSWER, has_an_empty_answer, weighs_a_question, why_nothing_is_trained
from truestep.data.encoding.packing import pack
from truestep.data.encoding.prompting import narrowed
from truestep.data.encoding.prompts import IS_ONE_PROMPT, PromptEncoder, PromptExamples
from truestep.data.encoding.recipe import TokenRecipe, without_start
from truestep.data.encoding.statistics import DataStatistics, number_in
from truestep.data.encoding.summary import Summariser
from truestep.data.encoding.tokenizer_calls import Batcher, Plan
from truestep.data.examples import Example, TokenSequence
from truestep.data.formats.columns import Read
from truestep.data.formats.content import Content, Dialogue, Text, prompt_of
from truestep.data.formats.fields import as_text
from truestep.data.formats.images import RecogniserOfImages, Treatment, folder_of
from truestep.data.formats.other_columns import OtherColumns
from truestep.data.formats.recognition import OF_PROMPTS_ALONE
from truestep.data.formats.tools import has_null_argument
from truestep.data.images import stamp_of
from truestep.data.reading.tables import Record, Table
from truestep.data.rows import MAX_BYTES_HELD, RowError, bytes_held, row_count
from truestep.data.sampling import permutation
from truestep.errors import InputError, suggestion

_MAYBE_FILLED_IN = "a tool call has a null argument, which Arrow may have filled in (store arguments as JSON text)"
_BATCH_ROWS, _BATCH_CHARACTERS = 128, 1_000_000
_WEIGHS_A_QUESTION = "a turn that is not the assistant's is marked to be trained, but only the assistant's turns are"
_TRAINS_EVERY_TURN = " (`--assistant_only_loss false` trains every turn)"
_IS_LEFT_WHOLE = "there are images, so the default max_length does not apply, even if it is given. Any other value does"
_ONLY_THE_ASSISTANT = (
    "only the assistant's turns are trained, unlike in TRL. assistant_only_loss=False trains every token."
)


def prompt_key(content: Content) -> int:
    text = repr(prompt_of(content)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little", signed=True)


def has_current_images(facts: dict[str, Any], recipe: TokenRecipe, table: Table) -> bool:
    """Tell whether cached tokens were made with this processor, of the image files as they are now."""
    if not (then := facts.get("images")):
        return True
    if not recipe.images or then["processor"] != recipe.images.identity:
        return False
    is_in_place = then["folders"] in (None, list(map(folder_of, table.parts)))
    return is_in_place and all(stamp_of(path) == stamp for path, stamp in then["files"].items())


class Preparation:
    """One pass over a table. A row is dropped when nothing in it is trained."""

    def __init__(self, recipe: TokenRecipe, table: Table, advance: Callable[[int], None] | None = None) -> None:
        """Set a pass up. `advance` counts its rows; without it the pass is lazy, for steps that draw as they go."""
        self.recipe, self.table, self.truncate = recipe, table, recipe.truncation
        self.advance, self._is_lazy = advance or (lambda _: None), advance is None
        self.statistics = DataStatistics(recipe.truncation.max_length, recipe.defers_numbers)
        obeys_flags = not (recipe.defers_numbers or recipe.keeps_columns)
        own_reader = self._formatted if recipe.format_row else None
        treatment: Treatment = "read" if recipe.images else "refused" if recipe.refuses_images else "unread"
        self.recogniser = RecogniserOfImages(
            recipe.formats, recipe.columns, recipe.weight_column, obeys_flags, own_reader, treatment
        )
        self._batcher = Batcher(recipe.tokenizer)
        options = recipe.completion_only, recipe.assistant_only, recipe.as_chat, recipe.day, recipe.images
        self.encoder, self._summariser = recipe.encoder(recipe.tokenizer, *options), Summariser()
        self._of_prompts = None
        if isinstance(self.encoder, PromptEncoder):
            self._of_prompts = PromptExamples(self.encoder, self.statistics, recipe.positions)
        self._has_met_images = False
        self._longest_dropped = 0
        """The tokens of the longest row that is dropped for its length."""
        self._prompt_keys = array("q")
        """A hash of each kept row's prompt, to find those that another dataset has too."""

    def examples(self) -> Iterator[Example]:
        """Yield the examples, shuffled and packed as the recipe says."""
        examples, recipe = self._tokenised(), self.recipe
        if recipe.shuffle_seed is not None:
            held = list(examples) if recipe.keeps_columns else store.scratch(self.table.part_names, examples)
            examples = (held[index] for index in permutation(len(held), recipe.shuffle_seed))
        examples = pack(examples, *recipe.packing) if recipe.packing else examples
        yield from examples if self._is_lazy else self._summariser.watching(examples)

    def manifest(self) -> store.Manifest:
        """Describe the examples, once they have all been taken."""
        facts = {"summary": self._summariser.summary, "extremes": self._summariser.extremes}
        if (images := self.recipe.images) and (self._has_met_images or self.recogniser.stamps):
            folders = list(map(folder_of, self.table.parts)) if self.recogniser.stamps else None
            facts["images"] = {"processor": images.identity, "folders": folders, "files": self.recogniser.stamps}
        return facts | {"statistics": asdict(self.statistics)}, np.array(self._prompt_keys, dtype=np.int64)

    def _tokenised(self) -> Iterator[Example]:
        """Yield each row's examples. Bad rows raise once all are counted, or at the first if the pass is lazy."""
        statistics, batch, size, held, is_empty = self.statistics, [], 0, 0, True
        is_from_arrow = not self.recipe.format_row and any(part.is_arrow for part in self.table.parts)
        for read in map(self._with_weight_named, self._rows()):
            statistics.rows += 1
            if is_from_arrow and has_null_argument(read.record.fields):
                statistics.add(_MAYBE_FILLED_IN, read.record.origin)
            if (plan := self._plan(read)) is not None:
                batch.append((read, plan))
                size += sum(map(len, plan.texts))
                held += bytes_held(read.record.fields)
            elif self._is_lazy and not self.recipe.skips_bad_rows and not read.is_left_out:
                break
            if len(batch) >= _BATCH_ROWS or size >= _BATCH_CHARACTERS or held >= MAX_BYTES_HELD:
                for example in self._finish(batch):
                    is_empty = False
                    yield example
                batch, size, held = [], 0, 0
        last = list(self._finish(batch))
        files = self.table.data_files
        statistics.cautions = [file.caution for file in files if file.caution]
        for file in files:
            where = f"in {file.path.name}, " if len(files) > 1 else ""
            statistics.notes += [where + note for note in sorted(file.notes)]
            if self._of_prompts and file.kind == "text":
                statistics.cautions.append(f"{file.path} {IS_ONE_PROMPT}")
        self._check_outcome(is_empty=is_empty and not last)
        yield from last

    def _rows(self) -> Iterator[Read]:
        rows = self.recogniser.rows(self.table, self._note_shape)
        yield from self.table.side.select(rows, self.table, self.recogniser) if self.table.side else rows

    def _with_weight_named(self, read: Read) -> Read:
        """Find the weight under a header of another case or spacing, as the other columns are found."""
        column, fields = self.recipe.weight_column, read.record.fields
        if column and column not in fields and len(alike := [it for it in fields if normal(it) == normal(column)]) == 1:
            return read._replace(record=read.record._replace(fields={**fields, column: fields[alike[0]]}))
        return read

    def _note_shape(self, name: str, others: OtherColumns) -> None:
        statistics = self.statistics
        statistics.formats = list(dict.fromkeys([*statistics.formats, name]))
        statistics.doubts |= others.doubts
        statistics.notes += [note for note in others.notes if note not in statistics.notes]
        if self._of_prompts:
            self._of_prompts.columns |= others.all
        if not self.recipe.keeps_columns:
            statistics.unused = list(dict.fromkeys([*statistics.unused, *others.unused]))

    def _formatted(self, record: Record) -> Text:
        assert self.recipe.format_row
        try:
            text = self.recipe.format_row(dict(record.fields))
        except Exception as error:
            if not self.recipe.skips_bad_rows:
                raise InputError(f"{record.origin}: formatting_func raised {error!r:.200}.") from error
            raise RowError(f"formatting_func raised {error!r:.200}") from None
        if not isinstance(text, str):
            raise InputError(f"{record.origin}: formatting_func must return text, not {text!r:.80}.")
        return Text(as_text(text, "text"))

    def _plan(self, read: Read) -> Plan | None:
        statistics, encoder, origin = self.statistics, self.encoder, read.record.origin
        if read.is_left_out:
            statistics.drop(str(read.problem), origin)
            self.advance(1)
            return None
        try:
            if read.content is None:
                raise RowError(read.problem)
            if (column := self.recipe.weight_column) and column not in (fields := read.record.fields):
                raise RowError(f"the weight_column {column!r} is missing.{suggestion(column, map(str, fields))}")
            if column and (weight := number_in(fields, column)) < 0:
                raise RowError(f"field {column!r} is a weight, so it must be at least 0, not {weight:g}")
            if getattr(read.content, "images", ()):
                self._check_takes_images(origin)
            plan = encoder.plan(read.content)
        except RowError as problem:
            statistics.add("bad_rows", f"{origin}: {problem}")
            self.advance(1)
            return None
        for remark in sorted({*encoder.remarks, *read.remarks}):
            statistics.add(remark, origin)
        if not encoder.trains_whole_dialogues and weighs_a_question(read.content):
            statistics.add(_WEIGHS_A_QUESTION + _TRAINS_EVERY_TURN * isinstance(read.content, Dialogue), origin)
        if encoder.style not in statistics.styles:
            statistics.styles.append(encoder.style)
        statistics.prompting = narrowed(statistics.prompting, read.content, encoder)
        if has_an_empty_answer(read.content):
            statistics.add("empty_answer_rows", origin)
        is_by_default = encoder.assistant_only is None and not encoder.trains_whole_dialogues
        is_news = is_by_default and _ONLY_THE_ASSISTANT not in statistics.notes
        if is_news and isinstance(read.content, Dialogue) and not plan.are_plain:
            statistics.notes.append(_ONLY_THE_ASSISTANT)
        return plan

    def _check_takes_images(self, origin: str) -> None:
        self._has_met_images = True
        if self.recipe.packing and (strategy := self.recipe.packing[1]) != "bfd":
            raise InputError(f"{origin} has an image, which packing_strategy={strategy!r} would cut. Use 'bfd'.")

    def _finish(self, batch: list[tuple[Read, Plan]]) -> Iterator[Example]:
        # Only its tokens show that a prompt is too long, so all are tokenised to count the bad ones.
        if self.recipe.skips_bad_rows or self._of_prompts or not self.statistics.count("bad_rows"):
            try:
                encoded = self._batcher.carry_out([plan for _, plan in batch])
                fitted = [self._fitted(read, whole) for (read, _), whole in zip(batch, encoded, strict=True)]
            except MemoryError:
                longest, _ = max(batch, key=lambda it: sum(map(len, it[1].texts)))
                raise InputError(
                    f"{longest.record.origin}: memory ran out while tokenising the row. Split it."
                ) from None
            del encoded  # a long row's pieces are copies
            yield from chain.from_iterable(fitted)
        self.advance(len(batch))

    def _fitted(self, read: Read, whole: list[TokenSequence]) -> list[Example]:
        statistics, limit, origin = self.statistics, self.truncate.max_length, read.record.origin
        if self._of_prompts:
            if (examples := self._of_prompts(read, whole[0])) and read.content and not self.table.is_stream:
                self._prompt_keys.append(prompt_key(read.content))
            return examples
        has_images = any(it.images for it in whole)
        if surplus := self.truncate.surplus_of_prompt(whole):
            kept = self.truncate.max_prompt_length
            if not all(len(without_start(it, surplus)) for it in whole if it.images):
                statistics.drop(f"whose image lies before the last max_prompt_length={kept} tokens", origin)
                return []
            statistics.add(f"the prompt is cut to its last max_prompt_length={kept} tokens", origin)
            whole = [sequence[surplus:] for sequence in whole]
        whole = [sequence.weighted(read.weight) for sequence in whole]
        is_long = limit is not None and max(map(len, whole), default=0) > limit
        if is_long and self.truncate.drops_long:
            statistics.drop(f"with a text of over max_length={limit} tokens", origin)
            self._longest_dropped = max(self._longest_dropped, *map(len, whole))
            return []
        if is_long and has_images and self.truncate.spares_images:
            statistics.add(_IS_LEFT_WHOLE, origin)
            is_long = False
        sequences = tuple(it for it in map(self.truncate, whole) if it.trained_count)
        if (templates := self.recipe.templates) and sequences:
            if all(missing := [templates.missing_from(it.ids) for it in sequences]):
                within = statistics.within if is_long else ""
                statistics.drop(f"whose tokens lack those of the {missing[0]}{within}", origin)
                return []
            sequences = tuple(it for it in map(templates.masked, sequences) if it.trained_count)
        groups, needs_all = [sequences], self.recipe.needs_every_sequence
        is_split = is_long and self.truncate.splits_text and isinstance(read.content, Text) and whole[0].trained_count
        is_split = is_split and not has_images
        if not is_split and (not sequences or (needs_all and len(sequences) < len(whole))):
            if whole and (all if needs_all else any)(it.trained_count for it in whole):
                lack = "whose images and answer do not fit" if has_images else "with no token to train"
                statistics.drop(lack + statistics.within, origin)
                self._longest_dropped = max(self._longest_dropped, *map(len, whole))
            else:
                statistics.drop(why_nothing_is_trained(read.content), origin)
            return []
        if is_split and limit:
            statistics.add("split_rows", origin)
            # A piece's first token is not trained, so it is the last of the piece before.
            pieces = (whole[0][start : start + limit] for start in range(0, len(whole[0]) - 1, limit - 1))
            groups = [(piece,) for piece in pieces if piece.trained_count]
        elif is_long:
            statistics.add("cut_rows", origin)
        if needs_all and len(sequences) == 2 and np.array_equal(sequences[0].ids, sequences[1].ids):
            statistics.add("identical_rows", origin)
        if read.content is not None and getattr(read.content, "prompt", True) and not self.table.is_stream:
            self._prompt_keys.append(prompt_key(read.content))
        fields: dict[str, object] = {**statistics.numbers_of(read.record.fields, origin)}
        fields |= getattr(read.content, "fields", {})
        if is_long and self.recipe.keeps_cut_off and not self.truncate.keep_end:
            fields["cut_off"] = whole[0].ids[limit:][:limit].tolist()
        source = read.record.fields if self.recipe.keeps_columns and not self.recipe.format_row else None
        return [Example(group, origin, fields, read.number, source=source) for group in groups]

    def _check_outcome(self, *, is_empty: bool) -> None:
        statistics, name = self.statistics, self.table.name
        if not statistics.rows:
            raise InputError(f"{name} is empty: it has no rows.")
        bad = statistics.count("bad_rows")
        if bad and (not self.recipe.skips_bad_rows or bad == statistics.rows):
            read_as = f" as {' or '.join(statistics.formats)}" if statistics.formats else ""
            heading = f"{row_count(bad)} cannot be read{read_as}:\n" if bad > 1 else ""
            places = statistics.places("bad_rows", "\n", shown=5)
            if bad == statistics.rows:
                raise InputError(heading + places + (f"\nThat is every row of {name}." if bad > 1 else ""))
            are_rows_left = bad + statistics.count("dropped_rows") < statistics.rows
            raise InputError(heading + places + "\n--on_bad_row skip drops and counts such rows." * are_rows_left)
        if is_empty:
            causes = [f"{row_count(count)} {reason}" for reason, count in statistics.drops.items()]
            causes += [f"{row_count(bad)} that cannot be read"] if bad else []
            advice = list(statistics.doubts.values())
            if statistics.max_length and self._longest_dropped:
                advice.insert(0, f"`--max_length {self._longest_dropped}` leaves room for the answers.")
            if self.recipe.templates:
                advice.append("A template may have other tokens alone than within a text. If so, pass it as token ids.")
            if statistics.drops.get(NO_ANSWER) == statistics.rows:
                advice.append(OF_PROMPTS_ALONE)
            wanted = "a prompt to use" if self._of_prompts else "a token to train"
            summary = f"{name}: none of its {statistics.rows:,} rows has {wanted}. It has {', and '.join(causes)}."
            raise InputError(" ".join([summary, *advice]))
