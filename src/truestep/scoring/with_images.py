"""Lays out sequences that have images, so that the vision tower is given each image of a pass once.

The model itself puts the tower's output in place of the image tokens, in their order. Two sequences share an image's
tokens only if it is the same image. Where they do not share them, the tower's output is repeated, and not its work.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from truestep.data.encoding.image_inputs import Shown, image_inputs, patches_in, process
from truestep.data.encoding.processing import ImageProcessing
from truestep.data.examples import TokenSequence
from truestep.data.images import PlacedImage
from truestep.data.rows import RowError
from truestep.models.devices import sent_to
from truestep.models.modes import configs_of
from truestep.models.vision import sparing_a_frozen_tower
from truestep.nested import map_tensors
from truestep.scoring.layouts import LaidOut, lay_out
from truestep.scoring.planner import Planner, SequenceBatch, has_images

_ENCODING = "get_image_features"


class _Use(NamedTuple):
    """An image at one place of a pass."""

    sequence: TokenSequence
    image: PlacedImage


@contextmanager
def laid_out_with_images(
    model: nn.Module,
    processing: ImageProcessing,
    batch: SequenceBatch,
    sequences: Sequence[TokenSequence],
    planner: Planner,
    device: torch.device,
) -> Iterator[LaidOut]:
    """Lay out one of a batch's passes. Call the model while this is open."""
    laid_out, uses, encoded = _arranged(batch, sequences, planner, device)
    ids = np.zeros(laid_out.model_inputs["input_ids"].shape, dtype=np.int64)
    for sequence, places in zip(sequences, laid_out.places, strict=True):
        ids.flat[places] = sequence.ids[: len(places)]
    shown = _shown(encoded)
    processed = batch.processed.get(_key_of(shown)) or process(processing, shown)
    inputs = image_inputs(processing, processed, ids, sequences) | {"input_ids": torch.from_numpy(ids)}
    if batch.layout != "alone" and (owner := _innermost_with(model, "get_rope_index")):
        inputs["position_ids"] = _positions(owner, inputs, encoded, sequences, laid_out.places)
    repeats = None if len(encoded) == len(uses) else sent_to(device, _repeats(uses, encoded, processing))
    inputs = laid_out.model_inputs | map_tensors(lambda it: sent_to(device, it), inputs)
    with sparing_a_frozen_tower(model), nullcontext() if repeats is None else _repeating_features(model, repeats):
        yield replace(laid_out, model_inputs=inputs)


def with_pixels(batch: SequenceBatch, processing: ImageProcessing, planner: Planner) -> SequenceBatch:
    """Decode and resize a batch's images ahead of its passes."""
    processed = {}
    for sequences in filter(has_images, batch.passes):
        shown = _shown(_arranged(batch, sequences, planner, torch.device("cpu"))[2])
        with suppress(RowError):  # which the pass raises again, and names its row
            processed[_key_of(shown)] = process(processing, shown)
    return replace(batch, processed=processed)


def attention_of_the_tower(model: Any) -> list[tuple[object, str, object]]:
    """List, as `overriding` takes them, the attention of all but the language model, which a tree must leave alone."""
    of_text = type(model.config), type(model.config.get_text_config())
    others = (it for it in configs_of(model) if type(it) not in of_text)
    return [(it, "_attn_implementation_internal", it._attn_implementation) for it in others]


def _arranged(
    batch: SequenceBatch, sequences: Sequence[TokenSequence], planner: Planner, device: torch.device
) -> tuple[LaidOut, list[_Use], list[_Use]]:
    """Lay out a pass. Returns it, its images in their order, and those of them that the tower is given."""
    laid_out = lay_out(_told_apart(batch, sequences), batch.layout, device, planner.attention, planner.packing)
    by_place: dict[int, _Use] = {}
    for sequence, places in sorted(zip(sequences, laid_out.places, strict=True), key=lambda it: len(it[0].images)):
        by_place |= {places[it.start]: _Use(sequence, it) for it in sequence.images}
    uses = [by_place[place] for place in sorted(by_place)]
    if not (planner.images and planner.images.repeats_features):
        return laid_out, uses, uses
    firsts: dict[str, _Use] = {}
    return laid_out, uses, [use for use in uses if firsts.setdefault(use.image.key, use) is use]


def _shown(encoded: Sequence[_Use]) -> list[Shown]:
    return [(sequence, [it.image for it in its]) for sequence, its in groupby(encoded, lambda it: it.sequence)]


def _key_of(shown: Sequence[Shown]) -> str:
    return repr([[it.key for it in images] for _, images in shown])


def _told_apart(batch: SequenceBatch, sequences: Sequence[TokenSequence]) -> list[NDArray[np.int32]]:
    """Give each distinct image a negative token of its own, so that the tree forks where two images differ."""
    numbers: dict[str, int] = {}
    marked = [batch.tokens_read(sequence).copy() for sequence in sequences]
    for ids, sequence in zip(marked, sequences, strict=True):
        for image in sequence.images:
            ids[image.start : image.end] = ~numbers.setdefault(image.key, len(numbers))
    return marked


def _positions(
    owner: Any,
    inputs: dict[str, Any],
    encoded: Sequence[_Use],
    sequences: Sequence[TokenSequence],
    places: Sequence[NDArray[np.int64]],
) -> Tensor:
    """Have a model whose positions are in time, height and width, such as Qwen-VL, work out those of each sequence."""
    wanted = inspect.signature(owner.get_rope_index).parameters.keys() & {"input_ids", "mm_token_type_ids"}
    numbers, positions = {it.image.key: number for number, it in enumerate(encoded)}, None
    for sequence, at in zip(sequences, map(torch.from_numpy, places), strict=True):
        own = {name: inputs[name].flatten()[at][None] for name in wanted}
        grids = inputs["image_grid_thw"][[numbers[it.key] for it in sequence.images]]
        found = owner.get_rope_index(**own, image_grid_thw=grids)[0][:, 0]
        positions = found.new_zeros(len(found), inputs["input_ids"].numel()) if positions is None else positions
        positions[:, at] = found
    assert positions is not None
    return positions.unflatten(1, inputs["input_ids"].shape)


def _repeats(uses: Sequence[_Use], encoded: Sequence[_Use], processing: ImageProcessing) -> NDArray[np.int64]:
    """For each image token of the pass, find its row in the tower's output."""
    ends = np.cumsum(sizes := [patches_in(*it, processing) for it in encoded])
    rows = {it.image.key: np.arange(end - size, end) for it, size, end in zip(encoded, sizes, ends, strict=True)}
    return np.concatenate([rows[it.image.key] for it in uses])


@contextmanager
def _repeating_features(model: nn.Module, rows: Tensor) -> Iterator[None]:
    def repeated(features: Any) -> Any:
        if not isinstance(features, Tensor):  # a part for each image
            return [repeated(torch.cat([it.flatten(0, -2) for it in features]))]
        chosen = features.flatten(0, -2).index_select(0, rows)
        return chosen if features.ndim == 2 else chosen[None]

    def encode(*given: Any, **named: Any) -> Any:
        output = own(*given, **named)
        output.pooler_output = repeated(output.pooler_output)
        if output.get("deepstack_features"):  # Qwen3-VL adds these to its first layers' states
            output.deepstack_features = list(map(repeated, output.deepstack_features))
        return output

    if (owner := _innermost_with(model, _ENCODING)) is None or _ENCODING in vars(owner):
        raise NotImplementedError(f"it has no {_ENCODING} of its own")
    own, vars(owner)[_ENCODING] = getattr(owner, _ENCODING), encode
    try:
        yield
    finally:
        del vars(owner)[_ENCODING]


def _innermost_with(model: nn.Module, method: str) -> nn.Module | None:
    return next((it for it in reversed(list(model.modules())) if hasattr(type(it), method)), None)
