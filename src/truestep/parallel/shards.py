"""A model whose weights lie in shards across the processes, under FSDP2.

To run a layer, all processes must gather its weights at once. Without gradients, a process asks for the layer that it
needs, and the others lend their shards, whether they are at another layer or done. So generation, evaluation and
scoring need no equal shapes or lengths. With gradients, all must come to the same layer, which is checked.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.utils.weak import WeakIdKeyDictionary

from truestep.errors import InputError
from truestep.models.devices import is_sharded, whole
from truestep.models.parts import uncompiled
from truestep.parallel.base import Root
from truestep.processes.base import Processes
from truestep.versions import reduce_unused_parameters, reset_fsdp


class Shards:
    """Each block is gathered while it runs. All other weights belong to the root, and are gathered together."""

    def __init__(self, model: nn.Module, processes: Processes, device: torch.device) -> None:
        self.processes, self.device = processes, device
        self.root: Any = Root(model)
        self.used: set[str] = set()
        """The weights that a backward pass on this process has reached."""
        self._in_backward = False
        self._errands: list[Any] = []
        self._watched: set[Tensor] = set()

        before, blocks = dict(model.named_parameters()), _blocks(model)
        if len({weight.dtype for weight in before.values() if weight.requires_grad}) > 1:
            raise InputError("fsdp needs all trained weights in one dtype. Load the model with a single `dtype`.")
        scalars = {weight for weight in before.values() if weight.ndim == 0}  # which cannot be sharded
        mesh = DeviceMesh.from_group(distributed.distributed_c10d._get_default_group(), device.type)
        for weight in before.values():
            weight.data = (weight.data.to(device) if weight in scalars else weight.data).contiguous()
        units: list[Any] = [*blocks.values(), self.root]
        for unit in units:
            fully_shard(unit, mesh=mesh, ignored_params=scalars, reshard_after_forward=unit is not self.root)
        for before_it, unit in zip([units[0], *units], units, strict=False):
            reduce_unused_parameters(unit)
            # By default FSDP goes by this process's own passes, and those without gradients may differ.
            unit.set_modules_to_backward_prefetch([before_it])
        self.weights: dict[str, Any] = dict(model.named_parameters())
        self.replacements = WeakIdKeyDictionary({weight: self.weights[name] for name, weight in before.items()})
        self._in_root = [name for name in before if not name.startswith(tuple(f"{it}." for it in blocks))]
        self.root(lambda: None)  # the first module to run becomes FSDP's root
        self.rest()
        self._add_hooks(model, blocks)
        vars(model)["_truestep_shards"] = self

    def rest(self) -> None:
        """Leave only shards in the model, even after a pass that raised."""
        reset_fsdp(self.root)

    def open(self, *_: Any) -> None:
        """Gather the root's weights for passes without gradients, until the next `rest`."""
        sample = next((name for name in self._in_root if self.weights[name].ndim), None)
        if sample and is_sharded(self.root.model.get_parameter(sample)):
            self.processes.ask(self._root_errand)

    def run(self, forward: Callable[[], Any]) -> Any:
        """A forward pass that all processes make, and that may be followed by a backward pass."""

        def watched() -> Any:
            self._watch(self.root.model, self._in_root, "")
            return forward()

        self.processes.gather("a training pass")
        self.root.reshard()
        loss = self.root(watched)
        self.processes.gather(f"the end of a training pass {'without' if loss is None else 'with'} a loss")
        return loss

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        """Where activation checkpointing runs a block again, FSDP has gathered it already."""
        self._in_backward = True
        try:
            yield
        finally:
            self._in_backward = False

    def whole_state(self) -> dict[str, Tensor]:
        """The model's `state_dict` on process 0's CPU, and nothing on the others. Tied weights stay tied."""
        self.rest()
        state, wholes = self.root.model.state_dict(keep_vars=True), {}
        for name, tensor in state.items():
            is_under_an_adapter = ".base_layer." in name and not tensor.requires_grad and name not in self._in_root
            if id(tensor) not in wholes and not is_under_an_adapter:
                gathered = whole(tensor.detach())
                wholes[id(tensor)] = gathered.cpu() if self.processes.is_main else None
        return {name: found for name, tensor in state.items() if (found := wholes.get(id(tensor))) is not None}

    def _add_hooks(self, model: nn.Module, blocks: dict[str, nn.Module]) -> None:
        for name, block in blocks.items():
            errand = self._offer(partial(_gather_block, block))
            block.register_forward_pre_hook(
                torch.compiler.disable(partial(self._before_block, name, errand)), prepend=True
            )
            block.register_forward_pre_hook(torch.compiler.disable(partial(self._watch_block, name)))
        self._root_errand = self._offer(self._gather_root)
        # Besides the model, those of its parts that `generate` or an adapter calls directly.
        for module in model.modules():
            if module is model or hasattr(module, "can_generate"):
                module.register_forward_pre_hook(torch.compiler.disable(self.open), prepend=True)
                if hasattr(module, "generate"):  # or transformers evens out the lengths in a way of its own
                    vars(module)["_is_fsdp_managed_module"] = False
        model.register_load_state_dict_pre_hook(self._take_own_shards)

    def _offer(self, errand: Callable[[bool], None]) -> int:
        self._errands.append(errand)  # the processes hold it weakly, so that it does not outlive the model
        return self.processes.offer(errand)

    def _before_block(self, name: str, errand: int, *_: Any) -> None:
        if self._in_backward:
            return
        if torch.is_grad_enabled():
            self.processes.gather(f"the layer {name}")
        else:
            self.processes.ask(errand)

    def _gather_root(self, _: bool) -> None:
        self.root.reshard()  # or a process that has them whole would not join in
        self.root.unshard()

    def _watch_block(self, name: str, block: nn.Module, _: Any) -> None:
        if torch.is_grad_enabled():
            self._watch(block, [inner for inner, _ in block.named_parameters()], f"{name}.")

    def _watch(self, module: nn.Module, names: list[str], prefix: str) -> None:
        for name in names:
            if (weight := module.get_parameter(name)).requires_grad and weight not in self._watched:
                self._watched.add(weight)
                weight.register_hook(lambda _, name=prefix + name: self.used.add(name))

    def _take_own_shards(self, model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """Lets `load_state_dict` take whole tensors."""
        self.rest()
        for name, weight in model.named_parameters(prefix=prefix.removesuffix("."), remove_duplicate=False):
            if name in state and is_sharded(weight) and not is_sharded(state[name]):
                state[name] = shard_like(state[name], weight)


def shards_of(model: nn.Module) -> Shards | None:
    return vars(uncompiled(model)).get("_truestep_shards")


def rest(model: nn.Module) -> None:
    """So that `parameters()` gives what an optimizer works on, and not gathered copies."""
    if shards := shards_of(model):
        shards.rest()


def shard_like(tensor: Tensor, like: Any) -> Tensor:
    """A whole tensor in the type, place and sharding of `like`."""
    if not is_sharded(like):
        return tensor.to(like)
    return distribute_tensor(tensor.to(like.dtype), like.device_mesh, like.placements, src_data_rank=None)


def _gather_block(block: Any, is_needed_here: bool) -> None:
    block.unshard()
    if not is_needed_here:
        block.reshard()


def _blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost of the repeated layers that the model says not to split, less those that share a weight."""
    classes = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    listed = {item for module in model.modules() if isinstance(module, nn.ModuleList) for item in module}
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    blocks: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        is_outermost = not name.startswith(tuple(f"{outer}." for outer in blocks))
        is_a_block = module in listed and type(module).__name__ in classes
        if is_a_block and is_outermost and {uses[weight] for weight in module.parameters()} == {1}:
            blocks[name] = module
    return blocks
