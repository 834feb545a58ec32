"""Pairs as padded batches in TRL's form, and back. A batch has the chosen rows first, and then the rejected ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from truestep.data.encoding.recipe import Truncation
from truestep.data.examples import Example, TokenSequence, sequences_of, shared_length
from truestep.errors import InputError
from truestep.models.devices import sent_to
from truestep.models.parts import Signature
from truestep.nested import map_tensors
from truestep.objective import MicroBatch
from truestep.scoring.head import VocabularyHead
from truestep.scoring.planner import has_images
from truestep.tasks.collated.collation import Collation
from truestep.tasks.pairs.terms import Pairs
from truestep.tasks.sequences.image_rows import EXAMPLE, ImageRows
from truestep.tasks.sequences.objective import Scored

SIDES = ("chosen", "rejected")
REFERENCE_TOTALS = ("ref_chosen_logps", "ref_rejected_logps")
_TOKENS = ("input_ids", "attention_mask", "completion_mask")


@dataclass(frozen=True)
class PairCollator:
    """Pads rows of `prompt_ids`, `chosen_ids` and `rejected_ids` on the right."""

    pad_token_id: int
    truncation: Truncation
    weight_column: str | None = None
    images: ImageRows = field(default_factory=ImageRows)

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        if self.images.are_used and not all("prompt_ids" in row for row in rows):  # as a script reads them
            rows = [{**pair.fields, **row} for pair in self.images.examples(rows) for row in rows_of_pair(pair)]
        rows = [row for row in rows if all(len(row[f"{side}_ids"]) for side in SIDES)]  # a dropped pair has no tokens
        if not rows:
            return dict.fromkeys(_TOKENS, torch.zeros(0, 1, dtype=torch.long))
        columns = [name for name in (*REFERENCE_TOTALS, self.weight_column) if name and name in rows[0]]
        sequences = [
            row[EXAMPLE].sequences[number] if EXAMPLE in row else self.truncation(_sequence(row, side))
            for number, side in enumerate(SIDES)
            for row in rows
        ]

        def padded(arrays: list[Any], value: int = 0) -> Tensor:
            return pad_sequence([torch.tensor(it).long() for it in arrays], batch_first=True, padding_value=value)

        batch = {
            "input_ids": padded([it.ids for it in sequences], self.pad_token_id),
            "attention_mask": padded([np.ones(len(it)) for it in sequences]),
            "completion_mask": padded([it.trained for it in sequences]),
        } | {name: torch.tensor([float(row[name]) for row in rows]) for name in columns}
        return batch | self.images.inputs(sequences, batch["input_ids"])


def rows_of_pair(pair: Example) -> list[dict[str, Any]]:
    """Make the row that a collator expects. An answer with tokens that are not trained also gets a mask."""
    chosen, rejected = pair.sequences
    start = min(shared_length(chosen.ids, rejected.ids), *(int(it.trained.argmax()) for it in pair.sequences))
    row = {**(pair.source or {}), "prompt_ids": chosen.ids[:start].tolist()}
    for side, sequence in zip(SIDES, pair.sequences, strict=True):
        row[f"{side}_ids"] = sequence.ids[start:].tolist()
        if not sequence.trained[start:].all():
            row[_mask_of(side)] = sequence.trained[start:].tolist()
    return [row | {EXAMPLE: pair} if has_images(pair.sequences) else row]


@dataclass(frozen=True)
class PairBatch(MicroBatch):
    pairs: Sequence[Example] = ()
    """What it was made of, if that is known. Their fields and weights do not go through the collator."""
    tokens_per_pair: float | None = None
    """The step's chosen tokens over its pairs."""


@dataclass(frozen=True)
class PairCollation(Collation):
    def collate(self, examples: Sequence[Any]) -> MicroBatch:
        batch = super().collate(examples)
        are_known = batch.size == len(examples) and isinstance(examples[0], Example)
        return PairBatch(**vars(batch), pairs=examples) if are_known else batch

    def counted(self, inputs: dict[str, Any], origins: Sequence[str]) -> MicroBatch:
        batch = super().counted(inputs, origins)
        size = len(inputs["input_ids"]) // 2 if has_pairs(inputs) else batch.size
        return replace(batch, counts={**batch.counts, "examples": size}, size=size)

    def halves(self, batch: MicroBatch) -> list[MicroBatch]:
        """Cut by pairs, in training only: predictions come in the order of their batch."""
        if not (self.is_separable and isinstance(batch, PairBatch) and batch.size > 1 and batch.pairs):
            return []
        middle = (batch.size + 1) // 2
        first, second = self.collate(batch.pairs[:middle]), self.collate(batch.pairs[middle:])
        return [replace(first, continues=batch.continues), replace(second, continues=True)]


class Unpadded:
    """Reads a batch's pairs, which get the fields and the weights of those that are `known` to be behind it."""

    def __init__(self, inputs: Mapping[str, Any], known: Sequence[Example] = ()) -> None:
        if not has_pairs(inputs):
            raise InputError(
                f"A batch of pairs needs {', '.join(_TOKENS)} of one shape, with the chosen rows and then the rejected "
                f"ones. This one has {', '.join(inputs)}."
            )
        self.inputs, self.size = inputs, len(inputs["input_ids"]) // 2
        self._ids, self._is_token, self._is_trained = (inputs[name].cpu().numpy() for name in _TOKENS)
        self._known = known if len(known) == self.size else [Example((), "a batch")] * self.size

    @cached_property
    def pairs(self) -> list[Example]:
        columns = {name: it.tolist() for name, it in self.inputs.items() if getattr(it, "shape", 0) == (self.size,)}
        pairs = []
        for number, known in enumerate(self._known):
            weight = float(known.sequences[0].weights_or_ones[0]) if known.sequences else 1
            sequences = tuple(self._sequence(row).weighted(weight) for row in (number, self.size + number))
            if not all(it.trained_count for it in sequences):
                raise InputError(f"{known.origin}: the completion_mask leaves an answer no token to train.")
            fields = {**known.fields, **{name: values[number] for name, values in columns.items()}}
            pairs.append(Example(sequences, known.origin, fields))
        return pairs

    def on(self, device: torch.device) -> "Unpadded":
        return Unpadded(map_tensors(lambda it: sent_to(device, it), dict(self.inputs)), self.pairs)

    def model_inputs(self, model: nn.Module) -> dict[str, Any]:
        names = {"input_ids", "attention_mask", *Signature(model).arguments} - {"labels", "use_cache"}
        return {name: value for name, value in self.inputs.items() if name in names}

    def is_plain(self, model: nn.Module) -> bool:
        """Tell whether a pair's tokens alone decide its scores, as they do not with images or padding on the left."""
        return len(self.model_inputs(model)) == 2 and not (np.diff(self._is_token.astype(int)) > 0).any()

    def scored(self, logits: Tensor, head: VocabularyHead) -> Pairs:
        width = logits.shape[1]
        first = width - self._ids.shape[1]  # prompt tuning puts its virtual tokens before the batch's
        rows = [side * self.size + number for number in range(self.size) for side in (0, 1)]
        places = [row * width + first + np.flatnonzero(self._is_token[row]) for row in rows]
        return Scored(self.pairs, head(logits.flatten(0, 1), sequences_of(self.pairs), places))

    def _sequence(self, row: int) -> TokenSequence:
        kept = self._is_token[row].astype(bool)
        return TokenSequence(self._ids[row, kept], self._is_trained[row, kept])


def has_pairs(inputs: Mapping[str, Any]) -> bool:
    tensors = [inputs.get(name) for name in _TOKENS]
    shapes = {tuple(it.shape) if isinstance(it, Tensor) else () for it in tensors}
    return len(shapes) == 1 and len(shape := shapes.pop()) == 2 and shape[0] % 2 == 0


def _sequence(row: Mapping[str, Any], side: str) -> TokenSequence:
    prompt, answer = row["prompt_ids"], row[f"{side}_ids"]
    mask = row.get(_mask_of(side))
    mask = mask if mask is not None and len(mask) else [True] * len(answer)
    return TokenSequence([*prompt, *answer], [*[False] * len(prompt), *map(bool, mask)])


def _mask_of(side: str) -> str:
    return f"{side}_completion_mask"
