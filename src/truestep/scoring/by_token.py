"""Measures whether a function treats each token by itself, whatever its place and whatever else is in its batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from truestep.nested import map_tensors
from truestep.scoring.hooks import tensors_in

_LONG_ROW, _MOST_VALUES = 4096, 2**24


def goes_by_token(function: Callable[..., Any], given: tuple[Any, ...], before: Any, after: Any, length: int) -> bool:
    """Tell whether it gives each token the same again in two long rows, in which the tokens come in any order.

    `function(*given)` has turned `before` into `after`, on one row of `length` tokens. The error is measured against
    that change, so a small one is judged as sharply as a large one. No change at all shows nothing.
    """

    def is_by_token(tensor: Tensor) -> bool:
        return tensor.shape[:2] == (1, length)

    def spread(tensor: Tensor) -> Tensor:
        return tensor[0][places.to(tensor.device)] if is_by_token(tensor) else tensor.clone()

    def is_close(old: Tensor, new: Tensor, found: Tensor) -> bool:
        if are_equal(old, new):
            return are_equal(found, spread(new))
        change = (new.float() - old).nan_to_num(posinf=0, neginf=0).abs().max().item()
        return found.shape[:2] == places.shape and torch.allclose(
            found, spread(new), rtol=2 * torch.finfo(new.dtype).eps, atol=1e-3 * change
        )

    try:
        olds, news = tensors_in(before), tensors_in(after)
        widest = max(it.numel() // length for it in [*tensors_in(given), *news] if is_by_token(it))
        size = max(min(_LONG_ROW, _MOST_VALUES // (2 * widest)), 2 * length)
        places = (torch.rand(2, size).square() * length).long()  # uneven, so that a mean over them differs
        found = tensors_in(function(*map_tensors(spread, given)))
        return not are_equal(olds, news) and all(is_close(*it) for it in zip(olds, news, found, strict=True))
    except Exception:  # it counts on the shapes of the pass, or changes more than activations
        return False


def are_equal(first: object, second: object) -> bool:
    pairs = zip(tensors_in(first), tensors_in(second), strict=True)
    return all(torch.equal(one.nan_to_num(), other.nan_to_num()) for one, other in pairs)
