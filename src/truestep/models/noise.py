"""NEFTune: noise on the embeddings, uniform within alpha / sqrt(length * width) of zero."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from truestep.errors import InputError


def embeddings_of(model: PreTrainedModel) -> nn.Module:
    try:
        return model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        raise InputError(f"neftune_noise_alpha is set, but {type(model).__name__} has no input embeddings.") from None


@contextmanager
def noisy_embeddings(model: PreTrainedModel, alpha: float) -> Iterator[None]:
    """Add the noise in training mode. It goes by each sequence's own length, so it does not follow the split."""
    inputs: dict[str, Any] = {}

    def note_inputs(_: nn.Module, positional: object, named: dict[str, Any]) -> None:
        inputs.clear()
        inputs.update({name: named.get(name) for name in ("attention_mask", "position_ids", "input_ids")})

    def add_noise(module: nn.Module, positional: tuple[Tensor, ...], embedded: Tensor) -> Tensor:
        if not module.training:
            return embedded
        # The mask and the positions are not about a decoder's tokens, which may pass through the same embeddings.
        ids = inputs.get("input_ids")
        is_described = ids is None or not positional or _are_same(ids, positional[0])
        lengths = _lengths(embedded, **inputs) if is_described else _lengths(embedded)
        bound = alpha / (lengths * embedded.shape[-1]).sqrt()
        return embedded + (torch.empty_like(embedded).uniform_(-1, 1) * bound[..., None]).to(embedded.dtype)

    with (
        model.register_forward_pre_hook(note_inputs, with_kwargs=True),
        embeddings_of(model).register_forward_hook(add_noise),
    ):
        yield


def _are_same(ids: Tensor, others: Tensor) -> bool:
    """Compare two tensors of ids, by address first, since comparing the values waits for the device."""
    return ids.shape == others.shape and (ids.data_ptr() == others.data_ptr() or ids.equal(others))


def _lengths(embedded: Tensor, attention_mask: object = None, position_ids: object = None, **_: object) -> Tensor:
    """Return the length of the sequence that each token is in."""
    shape = embedded.shape[:-1]
    if isinstance(attention_mask, Tensor) and attention_mask.shape == shape:
        return attention_mask.bool().sum(-1, keepdim=True).clamp(min=1)
    if isinstance(position_ids, Tensor) and position_ids.shape == shape:  # packed: each starts at position 0
        starts = position_ids == 0
        starts[..., 0] = True
        sequence = starts.flatten().cumsum(0) - 1
        return torch.zeros_like(sequence).index_add_(0, sequence, torch.ones_like(sequence))[sequence].view(shape)
    return torch.full((), shape[-1], device=embedded.device)
