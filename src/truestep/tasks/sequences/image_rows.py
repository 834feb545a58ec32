"""What the default collators need for rows with images: to tokenise rows as they were passed, and to add pixels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from truestep.data.encoding.encoder import Encoder
from truestep.data.encoding.image_inputs import of_padded_rows
from truestep.data.encoding.preparation import Preparation
from truestep.data.encoding.recipe import TokenRecipe
from truestep.data.examples import Example, TokenSequence
from truestep.data.reading.tables import Part, Table
from truestep.data.sets import ExampleSet
from truestep.tasks.base import Context
from truestep.tasks.sequences.causal_lm import CausalLM

EXAMPLE = "truestep_example"
"""The key under which a collator's row has the example that it was made of."""


class ImageRows:
    """A script reads the rows of a dataset with images without their tokens, as in TRL, and may collate those."""

    def __init__(self) -> None:
        self.recipe: TokenRecipe | None = None
        """Set if the model takes images. A stream's first image may come at any time."""
        self._encoder: Encoder | None = None

    @property
    def are_used(self) -> bool:
        return bool(self.recipe and self.recipe.images and self.recipe.images.is_used)

    def __getstate__(self) -> dict[str, Any]:
        return {"recipe": self.recipe if self.are_used else None, "_encoder": None}  # a recipe may hold a lambda

    def note(self, examples: ExampleSet, lm: CausalLM, context: Context) -> ExampleSet:
        """Keep the examples' recipe. If there are images by now, give the trainer the processor, to be saved."""
        if images := lm.tokenising.images:
            recipe = self.recipe or examples.recipe  # type: ignore[union-attr]
            tokenizer = images.tokenizer if images.is_used else recipe.tokenizer
            self.recipe = replace(recipe, tokenizer=tokenizer, packing=None, shuffle_seed=None)
            if images.is_used and context.trainer.processing_class is lm.processing_class:
                context.trainer.processing_class = lm.processing_class = images.processor
        return examples

    def examples(self, rows: Sequence[Mapping[str, Any]]) -> list[Example]:
        """Return the rows' examples. A row that training drops has none."""
        if all(EXAMPLE in row for row in rows):
            return [row[EXAMPLE] for row in rows]
        assert self.recipe
        preparation = _OfABatch(self.recipe, Table("a batch", [Part("a batch", list(rows))]))
        self._encoder = preparation.encoder = self._encoder or preparation.encoder  # which has studied the template
        return list(preparation.examples())

    def inputs(self, sequences: Sequence[TokenSequence], ids: Tensor) -> dict[str, Any]:
        if not any(it.images for it in sequences):
            return {}
        assert self.recipe
        assert self.recipe.images
        return of_padded_rows(self.recipe.images, sequences, ids)


class _OfABatch(Preparation):
    def _check_outcome(self, *, is_empty: bool) -> None:
        if self.statistics.count("bad_rows") and not self.recipe.skips_bad_rows:
            super()._check_outcome(is_empty=False)
