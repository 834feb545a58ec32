"""The arguments that give a model the images of a batch. Pixels exist only here, and are never stored."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from truestep.data.encoding.processing import ImageProcessing, Processed
from truestep.data.examples import Example, TokenSequence
from truestep.data.images import PlacedImage
from truestep.data.rows import RowError
from truestep.errors import InputError

Shown = tuple[TokenSequence, Sequence[PlacedImage]]
"""A sequence, and those of its images that are to be processed."""


def process(processing: ImageProcessing, shown: Sequence[Shown]) -> Processed:
    processed = processing([[it.picture.pixels() for it in images] for _, images in shown])
    expected = sum(patches_in(sequence, it, processing) for sequence, images in shown for it in images)
    if (found := int((processed.ids == processing.patch_token).sum())) != expected:
        raise RowError(
            f"the processor gives the images {found:,} tokens, but gave them {expected:,} when the rows were read. "
            "Set the processor up before the trainer is built"
        )
    return processed


def image_inputs(
    processing: ImageProcessing, processed: Processed, ids: NDArray[np.int64], rows: Sequence[TokenSequence]
) -> dict[str, Any]:
    """Make the arguments for a pass over `ids`, whose rows hold the sequences `rows` if they are padded."""
    inputs = dict(processed.inputs)
    for name, values in processed.token_types.items():
        inputs[name] = types = torch.zeros(ids.shape, dtype=values.dtype)
        if processing.has_a_prefix:  # 0 for the prompt
            for row, sequence in enumerate(rows):
                types[row, sequence.trained.argmax() :] = 1
            continue
        for value in values[values != 0].unique():
            types[torch.isin(torch.from_numpy(ids), processed.ids[values == value])] = value
    return inputs


def of_padded_rows(processing: ImageProcessing, rows: Sequence[TokenSequence], ids: torch.Tensor) -> dict[str, Any]:
    """Make the arguments for a collator's batch, in which every row has its own images."""
    shown = [(it, it.images) for it in rows if it.images]
    try:
        if any(processing.patch_token in it.ids for it in rows if not it.images):
            token = processing.tokenizer.convert_ids_to_tokens(processing.patch_token)
            raise RowError(f"a row without images has {token}, which the model would take for one beside other rows")
        return image_inputs(processing, process(processing, shown), ids.numpy(), rows)
    except RowError as problem:
        raise InputError(f"A batch cannot be made: {problem}.") from None


def patches_in(sequence: TokenSequence, image: PlacedImage, processing: ImageProcessing) -> int:
    return int(np.count_nonzero(sequence.ids[image.start : image.end] == processing.patch_token))


@contextmanager
def naming_the_row(examples: Iterable[Example]) -> Iterator[None]:
    """Say which row's image is at fault, as when its file has gone since the rows were read."""
    try:
        yield
    except RowError as problem:
        with_images = [it for it in examples if any(sequence.images for sequence in it.sequences)]
        culprit = next((it for it in with_images if not _can_be_read(it)), None)
        raise InputError(f"{culprit.origin if culprit else 'A micro-batch with images'}: {problem}.") from None


def _can_be_read(example: Example) -> bool:
    try:
        return all(it.picture.pixels() for sequence in example.sequences for it in sequence.images)
    except RowError:
        return False
