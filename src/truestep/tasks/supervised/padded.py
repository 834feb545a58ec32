"""SFT on padded rows with whole logits, and the collator that makes those."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truestep.config.sft import SFTConfig
from truestep.data.encoding.recipe import Truncation
from truestep.data.encoding.response_templates import ResponseTemplates
from truestep.data.examples import IGNORED_LABEL, Example, sequences_of
from truestep.data.formats.added_tokens import OVERFLOW
from truestep.errors import InputError
from truestep.losses.tokens import TOKEN_LOSSES, Tokens, no_columns
from truestep.models.adapters import virtual_tokens
from truestep.scoring.head import VocabularyHead
from truestep.tasks.base import Context
from truestep.tasks.collated.collation import Collation, Columns, labelled_rows, pad_rows
from truestep.tasks.collated.objective import DefaultLoss
from truestep.tasks.collated.task import CollatedTask
from truestep.tasks.sequences.image_rows import EXAMPLE, ImageRows
from truestep.tasks.supervised.objective import token_metrics

Integers = NDArray[np.int64]


@dataclass
class PaddingCollator:
    """The `data_collator` of a trainer that was given none. It pads tokenised rows, one row for each sequence."""

    pad_token_id: int = 0
    truncation: Truncation = field(default_factory=lambda: Truncation(None))
    images: ImageRows = field(default_factory=ImageRows)

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        if self.images.are_used and not all("input_ids" in row and EXAMPLE not in row for row in rows):
            return _with_images(self.images, self.pad_token_id, rows)
        limit = self.truncation.max_length
        kept = slice(-limit, None) if limit and self.truncation.keep_end else slice(limit)
        sequences = [(ids[kept], labels[kept]) for row in rows for ids, labels in sequences_in(row)]
        return padded(sequences, self.pad_token_id)


class PaddedSFT(CollatedTask):
    """The task to which `SFTTask` hands over where the user's code needs a batch or its logits."""

    collates_raw_rows = False
    templates: ResponseTemplates | None = None
    """Those of the user's collator, if it does no more than apply them, which tokenising then does."""

    def __init__(self, context: Context, default_loss: object) -> None:
        super().__init__(context, default_loss, self._token_metrics)
        self.images = ImageRows()

    @property
    def users_collator(self) -> Callable[[list[Any]], Any] | None:
        """The trainer's collator, unless the examples already say all that it would put into a batch."""
        collator = self.trainer.data_collator
        is_applied = self.templates is not None and templates_of(collator) == self.templates
        return None if is_applied or type(collator) is PaddingCollator else collator

    @property
    def default_loss(self) -> DefaultLoss:
        loss, args = super().default_loss, self.args
        if isinstance(args, SFTConfig) and args.loss_type == "dft":
            return replace(loss, loss_function=partial(_dft_loss, args))
        return loss

    def collation(self) -> Collation:
        if self.images.recipe and not (self.collates_raw_rows or self.users_collator):
            with_images = partial(_with_images, self.images, self.pad_token_id)
            return Collation(with_images, _rows_with_images, self.args.label_names or ["labels"])
        collator = self.users_collator or partial(pad_rows, pad_token_id=self.pad_token_id)
        # A collator that tokenises needs the very columns that `forward` does not name.
        rows_of = Columns(self.kept_columns, only_if="input_ids") if self.collates_raw_rows else labelled_rows
        return Collation(collator, rows_of, self.args.label_names or ["labels"])

    def _token_metrics(self, inputs: Mapping[str, Any], output: Any) -> dict[str, tuple[Tensor, float]]:
        labels, logits = inputs.get("labels"), output.get("logits")  # a model's own loss may make no logits
        if labels is None or logits is None:
            return {}
        if logits.shape[1] == labels.shape[1] + virtual_tokens(self.model):  # those of a prefix have no logits
            logits = logits[:, -labels.shape[1] :]
        if logits.shape[:-1] != labels.shape:
            return {}
        following = _following(labels).flatten().cpu().numpy()
        if not len(places := np.flatnonzero(following != IGNORED_LABEL)):
            return {}
        head = VocabularyHead.of_logits(logits.shape[-1])
        return token_metrics(head.score(logits.detach().flatten(0, 1), places, following[places]))


def _rows_with_images(example: Example) -> list[dict[str, Any]]:
    rows = zip(labelled_rows(example), example.sequences, strict=True)
    return [row | {EXAMPLE: Example((sequence,), example.origin)} for row, sequence in rows]


def _with_images(images: ImageRows, pad_token_id: int, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
    examples = images.examples(rows)
    labelled = [row for example in examples for row in labelled_rows(example)]
    batch = pad_rows(labelled, pad_token_id) if labelled else padded([], pad_token_id)
    return batch | images.inputs(sequences_of(examples), batch["input_ids"])


def templates_of(collator: object) -> ResponseTemplates | None:
    """Return the templates of a collator that only pads and applies them."""
    found = getattr(collator, "_only_applies", None)
    return found if isinstance(found, ResponseTemplates) else None


def sequences_in(row: Mapping[str, Any]) -> Iterator[tuple[Integers, Integers]]:
    """Yield the ids and labels of each sequence in a tokenised row, without padding. A dropped row has none."""
    if "input_ids" not in row:
        raise InputError(f"The data_collator takes rows with `input_ids`, as in trainer.train_dataset, not {[*row]}.")
    ids = np.asarray(row["input_ids"], dtype=np.int64)
    labels = ids if row.get("labels") is None else np.asarray(row["labels"])
    if labels.shape != ids.shape:
        raise InputError("The data_collator needs one of `labels` for each of `input_ids`. Rename any other `labels`.")
    places = np.arange(len(ids)) if (mask := row.get("attention_mask")) is None else np.flatnonzero(np.asarray(mask))
    if (lengths := row.get("seq_lengths")) is not None:
        starts = np.cumsum(np.asarray(lengths))[:-1]
    else:
        positions = np.ones_like(ids) if row.get("position_ids") is None else np.asarray(row["position_ids"])
        starts = np.flatnonzero(positions[places][1:] == 0) + 1
    yield from ((ids[at], labels[at].astype(np.int64)) for at in np.split(places, starts) if len(at))
    for further in row.get(OVERFLOW) or ():
        yield from sequences_in(further)


def padded(sequences: Sequence[tuple[Integers, Integers]], pad_token_id: int) -> dict[str, Tensor]:
    """Pad on the right. A batch of dropped rows gets one token, since a model cannot run on none."""
    rows = [{"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in sequences]
    return pad_rows(rows or [{"input_ids": [pad_token_id], "labels": [IGNORED_LABEL]}], pad_token_id)


def _following(labels: Tensor) -> Tensor:
    return labels.roll(-1, dims=1).index_fill(1, labels.new_tensor([-1]), IGNORED_LABEL)


def _dft_loss(args: SFTConfig, outputs: Any, labels: Tensor, num_items_in_batch: Tensor | None = None) -> Tensor:
    following = _following(labels)
    example, position = (is_trained := following != IGNORED_LABEL).nonzero(as_tuple=True)
    ids, log_probs = following[is_trained], outputs["logits"][is_trained].float().log_softmax(dim=-1)
    own = log_probs.gather(1, ids[:, None])[:, 0]
    column = partial(no_columns, reason="a batch has none")
    losses = TOKEN_LOSSES["dft"](Tokens(own, torch.zeros_like(own), ids, position + 1, example, None, column), args)
    return losses.sum() / max(1, int(len(ids) if num_items_in_batch is None else num_items_in_batch))
