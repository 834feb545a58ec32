"""One of FSDP2's units, a block or the root: the dtype that it is gathered in, and how its gradients are reduced.

A `MixedPrecisionPolicy` casts all of a unit's weights, in every pass. Here only those are cast that autocast would
cast anyway, and only for a pass under autocast. So a pass rounds as it does on one rank, and `verify`, the probes and
a callback still run in the weights' own dtype. That takes setting the policy's fields on each of FSDP2's parameters.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from truestep.models.modes import overriding
from truestep.models.parts import weights_by_module
from truestep.versions import fsdp_groups

_PRODUCTS = (nn.Linear, nn.Conv2d, nn.Conv3d, Conv1D)
_ROUTERS = {"gate", "router"}  # which many families run outside autocast


class Unit:
    """Gathers and reshards one unit. All ranks must make the same calls to `gather` and `set_dtype`."""

    def __init__(self, name: str, module: nn.Module, names: Mapping[Tensor, str], cast: set[str], used: set[str]):
        """Wrap a sharded module. `cast` are those of the weights' `names` to cast. A backward pass adds to `used`."""
        self.name, self.module = name, module
        self.dtype: torch.dtype | None = None
        """What its matrices are gathered in. None is their own dtype."""
        self.training_dtype: torch.dtype | None = None
        """The `dtype` that the coming backward pass needs."""
        self.next: Unit | None = None
        """The block after it in the same list of layers."""
        self._groups, self._used = fsdp_groups(module), used
        self._watched: set[Tensor] = set()
        self._parameters = {names[it.sharded_param]: it for group in self._groups for it in group.fsdp_params}
        self._buffers: dict[Any, dict[torch.dtype | None, Any]] = {
            it: {} for name, it in self._parameters.items() if name in cast
        }
        for group in self._groups:
            group.post_backward = partial(_reduce, group)

    @property
    def is_gathered(self) -> bool:
        return all(group.is_unsharded for group in self._groups)

    def gather(self, dtype: torch.dtype | None) -> None:
        """Gather the weights for a pass without gradients, until `release`."""
        self.reshard()  # or a rank that has them whole would not join in
        self.set_dtype(dtype)
        for group in self._groups:
            group.unshard()
            group.wait_for_unshard()

    def staying_gathered(self) -> AbstractContextManager[None]:
        """Keep FSDP2 from resharding the unit after each forward pass."""
        return overriding((group, "post_forward_mesh_info", None) for group in self._groups)

    def release(self) -> None:
        self.reshard()
        self.set_dtype(self.training_dtype)

    def lend(self, dtype: torch.dtype | None) -> None:
        """Join a gather that only other ranks need."""
        self.gather(dtype)
        self.release()

    def reshard(self) -> None:
        for group in self._groups:
            group.reshard()

    def set_dtype(self, dtype: torch.dtype | None) -> None:
        """Set the dtype to gather in. FSDP2 reuses one gathered parameter, so this keeps one for each dtype."""
        if dtype == self.dtype:
            return
        self.reshard()
        for parameter, buffers in self._buffers.items():
            buffers[self.dtype] = parameter.all_gather_outputs, vars(parameter).pop("_unsharded_param", None)
            parameter.all_gather_outputs, gathered = buffers.get(dtype, ([], None))
            if gathered is not None:
                parameter._unsharded_param = gathered
            parameter.param_dtype = dtype
        self.dtype = dtype

    def watch(self) -> None:
        """Have the backward pass note which of the gathered weights it reaches."""
        for name, parameter in self._parameters.items():
            if (weight := parameter._unsharded_param).requires_grad and weight not in self._watched:
                self._watched.add(weight)
                weight.register_hook(lambda _, name=name: self._used.add(name))


def cast_by_autocast(model: nn.Module, *, with_experts: bool = True) -> set[str]:
    """Name the fp32 weights of matrix products, less those that the model wants kept in fp32."""
    kept = _ROUTERS.union(*(getattr(it, "_keep_in_fp32_modules_strict", None) or () for it in model.modules()))
    return {
        name
        for module, name, weight in weights_by_module(model)
        if kept.isdisjoint(name.split(".")[:-1]) and weight.dtype == torch.float32
        if (with_experts if are_stacked_experts(module, weight) else weight.ndim > 1 and isinstance(module, _PRODUCTS))
    }


def are_stacked_experts(module: nn.Module, weight: Tensor) -> bool:
    """Tell whether a weight holds all experts. Autocast does not know their grouped product, so it casts nothing."""
    return weight.ndim == 3 and "Expert" in type(module).__name__


def _reduce(group: Any, *_: object) -> None:
    """Run FSDP2's `post_backward` with what it needs: on every rank the same gradients, all in one dtype."""
    trained = [it for it in group.fsdp_params if hasattr(it, "_unsharded_param") and it._unsharded_param.requires_grad]
    if trained:
        dtype = min((it._unsharded_param.dtype for it in trained), key=lambda dtype: dtype.itemsize)
        for parameter in trained:
            weight = parameter._unsharded_param
            gradient, weight.grad = weight.grad, None
            parameter.unsharded_accumulated_grad = (
                torch.zeros_like(weight, dtype=dtype) if gradient is None else gradient.to(dtype)
            )
        del gradient  # so that FSDP2 can free it
        group._orig_dtype = trained[0].sharded_param.dtype
        group._reduce_dtype = torch.promote_types(dtype, torch.float32)
    type(group).post_backward(group)
