"""Adds gradients straight into a weight's `grad`.

Autograd gives each use of a weight a gradient of the weight's full size, and adds those up afterwards. That is the
whole model allocated and gone over once more in every micro-batch, and a tied embedding twice.
"""

from functools import partial

import torch
from torch import Tensor, nn

from truestep.scoring.products import add_product, product


class FusedForward(partial[object]):
    """A `forward` that is set on a module for a while, and computes what the module's class does."""


def is_unaltered(module: nn.Module) -> bool:
    """Tell whether calling the module does just what its class does."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return not any(hooks) and isinstance(vars(module).get("forward"), FusedForward | None)


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    return type(module) is kind and type(module.weight) is nn.Parameter and is_unaltered(module)


def can_add_in_place(weight: Tensor) -> bool:
    """Tell whether `grad` may be added to: not where a hook waits for it, or where many small sums lose digits."""
    is_watched = weight._backward_hooks or weight._post_accumulate_grad_hooks
    return type(weight) is nn.Parameter and weight.requires_grad and weight.dtype == torch.float32 and not is_watched


def own_gradient(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    elif weight.grad.is_sparse:  # from a sparse embedding that it is tied to
        weight.grad = weight.grad.to_dense()
    return weight.grad


def add_product_to_gradient(weight: Tensor, left: Tensor, right: Tensor) -> None:
    if weight.grad is None and weight.is_contiguous():
        weight.grad = product(left, right).to(weight.dtype)
    else:
        add_product(own_gradient(weight), left, right)
