"""A model whose weights are sharded across the ranks, under FSDP2.

To run a layer, all ranks must gather its weights at once. With gradients they must all come to the same layer, which
`routes.py` checks. Without, `lending.py` has the others lend their shards to a rank that needs them.
"""

from collections import Counter
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils.weak import WeakIdKeyDictionary

from truestep.distributed.base import Processes
from truestep.errors import InputError
from truestep.models.casts import autocast_dtype
from truestep.models.parts import uncompiled
from truestep.parallel.base import Forward, Root
from truestep.parallel.lending import Lender
from truestep.parallel.on_demand import StateGatherer
from truestep.parallel.routes import Route, Stop, TrainingPass
from truestep.parallel.tensors import is_sharded, placed_like, whole
from truestep.parallel.units import Unit, cast_by_autocast
from truestep.versions import reset_fsdp


class Shards:
    """Shards a model. Each block is gathered while it runs, and all other weights together, as the root's."""

    def __init__(self, model: nn.Module, processes: Processes, device: torch.device) -> None:
        self.processes, self.device = processes, device
        self.root: Any = Root(model)
        self.used: set[str] = set()
        """The weights that the last backward pass on this rank reached."""
        self.is_in_backward = False
        """Where activation checkpointing runs a block again in the backward pass, FSDP has gathered it already."""
        self._pass: TrainingPass | None = None
        self._trained_blocks: set[Unit] = set()
        """Those that this pass has run with gradients."""
        self._depth = 0
        """How many calls of the model, or of the models inside it, are running."""
        self._is_held = False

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
            # By default FSDP goes by this process's own passes, and those without gradients may differ.
            unit.set_modules_to_backward_prefetch([before_it])
        self.weights: dict[str, Tensor] = dict(model.named_parameters())
        self.replacements = WeakIdKeyDictionary({weight: self.weights[name] for name, weight in before.items()})
        self._in_root = [name for name in before if not name.startswith(tuple(f"{it}." for it in blocks))]
        self.root(lambda: None)  # the first module to run becomes FSDP's root
        self._add_hooks(model, blocks)
        self.reshard()
        vars(model)["_truestep_shards"] = self

    def reshard(self) -> None:
        """Leave only shards in the model, even after a pass that raised."""
        reset_fsdp(self.root)
        self._trained_blocks.clear()
        self._depth, self._is_held = 0, False
        for block in self._blocks:
            block.training_dtype = None
            block.set_dtype(None)

    def open(self) -> None:
        """Gather the root's weights for passes without gradients, until the next `reshard`."""
        if not self._root_unit.is_gathered:
            self._lender.gather(self._root_unit)

    @contextmanager
    def held_whole(self, dtype: torch.dtype | None) -> Iterator[None]:
        """Gather every block once, for many passes without gradients. All ranks must enter it together."""
        self.processes.gather("the gathering of the whole model")
        self.reshard()
        try:
            with ExitStack() as stack:
                self._root_unit.gather(None)
                for block in self._blocks:
                    block.gather(dtype)
                    stack.enter_context(block.staying_gathered())
                self._is_held = True
                yield
        finally:
            self.reshard()

    def run(self, forward: Forward, expected: Route | None) -> tuple[Tensor | None, Route | None]:
        """Make a forward pass on all ranks. Return its loss and route. An `expected` one spares host collectives."""

        def watched() -> Tensor | None:
            self._root_unit.watch()
            return forward()

        self.processes.check()
        self.used.clear()
        self.root.reshard()
        self._pass = TrainingPass(self.processes, self.device, expected)
        try:
            loss = self.root(watched)
            return loss, self._pass.end(has_loss=loss is not None)
        finally:
            self._pass = None

    def whole_state(self, changed: Container[str], *, receives: bool) -> dict[str, Tensor]:
        """Gather the `state_dict` on the CPU of each rank that `receives`. Tied weights stay tied.

        The layers under an adapter are left out, unless they have `changed`.
        """
        self.reshard()
        state, wholes = self.root.model.state_dict(keep_vars=True), {}
        for name, tensor in state.items():
            is_under_an_adapter = ".base_layer." in name and name not in changed and name not in self._in_root
            if id(tensor) not in wholes and (tensor.requires_grad or not is_under_an_adapter):
                gathered = whole(tensor.detach())
                wholes[id(tensor)] = gathered.cpu() if receives else None
        return {name: found for name, tensor in state.items() if (found := wholes.get(id(tensor))) is not None}

    def _add_hooks(self, model: nn.Module, blocks: dict[str, nn.Module]) -> None:
        names, cast = {weight: name for name, weight in self.weights.items()}, cast_by_autocast(model)
        # The root is gathered before any autocast begins, and its embeddings set the dtype of the residual stream.
        self._root_unit = Unit("", self.root, names, set(), self.used)
        self._blocks = [Unit(name, block, names, cast, self.used) for name, block in blocks.items()]
        for block, following in pairwise(self._blocks):
            if block.name.rpartition(".")[0] == following.name.rpartition(".")[0]:
                block.next = following
        self._lender = Lender(self.processes, self._root_unit, self._blocks, self._interrupt)
        self.gatherer = StateGatherer(model, self.processes)

        eagerly = torch.compiler.disable
        for block in self._blocks:
            block.module.register_forward_pre_hook(eagerly(partial(self._before_block, block)), prepend=True)
            block.module.register_forward_pre_hook(eagerly(partial(_watch, block)))
            block.module.register_forward_hook(eagerly(partial(self._after_block, block)), always_call=True)
        # Besides the model, those of its parts that `generate` or an adapter calls directly.
        for module in model.modules():
            if module is model or hasattr(module, "can_generate"):
                module.register_forward_pre_hook(eagerly(self._before_model), prepend=True)
                module.register_forward_hook(eagerly(self._after_model), always_call=True)
                if hasattr(module, "generate"):  # or transformers evens out the lengths in a way of its own
                    vars(module)["_is_fsdp_managed_module"] = False
        model.register_load_state_dict_pre_hook(self._take_own_shards)

    def _before_model(self, *_: object) -> None:
        self._depth += 1
        self.open()

    def _after_model(self, *_: object) -> None:
        self._depth = max(self._depth - 1, 0)
        self._lender.settle()

    def _before_block(self, block: Unit, *_: object) -> None:
        if self.is_in_backward or self._is_held:
            return
        dtype = autocast_dtype(self.device)
        if self._pass and (torch.is_grad_enabled() or _is_in_an_autograd_function()):
            self._lender.settle()
            self._train_through(block, dtype, self._pass)
        elif torch.is_grad_enabled():  # the script's own pass, whose backward pass may come at any time
            self.processes.gather(f"the layer {block.name}")
        else:
            self._lender.gather(block, dtype, with_following=self._depth > 0)

    def _train_through(self, block: Unit, dtype: torch.dtype | None, in_pass: TrainingPass) -> None:
        if block in self._trained_blocks and dtype != block.training_dtype:
            if block.training_dtype is not None:
                raise InputError(
                    f"Under fsdp, a loss cannot train {block.name} first under autocast and then outside it. "
                    "Make the pass without autocast first."
                )
            dtype = None
        in_pass.come_to(Stop(f"the layer {block.name}{f' in {dtype}' if dtype else ''}", block, dtype))
        self._trained_blocks.add(block)
        block.training_dtype = dtype
        block.set_dtype(dtype)

    def _after_block(self, block: Unit, *_: object) -> None:
        if not (self.is_in_backward or self._is_held):
            block.set_dtype(block.training_dtype)

    def _interrupt(self) -> None:
        if self._pass:
            self._pass.interrupt()

    def _take_own_shards(self, model: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        """Let `load_state_dict` take whole tensors."""
        self.reshard()
        for name, weight in model.named_parameters(prefix=prefix.removesuffix("."), remove_duplicate=False):
            if name in state and is_sharded(weight) and not is_sharded(state[name]):
                state[name] = placed_like(state[name], weight)


def shards_of(model: nn.Module) -> Shards | None:
    return vars(uncompiled(model)).get("_truestep_shards")


def reshard(model: nn.Module) -> None:
    """Drop gathered copies, so that `parameters()` gives what an optimizer works on."""
    if shards := shards_of(model):
        shards.reshard()


def _watch(block: Unit, *_: object) -> None:
    if torch.is_grad_enabled():
        block.watch()


def _is_in_an_autograd_function() -> bool:
    """Detect reentrant checkpointing, which runs a block that is being trained with gradients off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _blocks(model: nn.Module) -> dict[str, nn.Module]:
    """Find the outermost repeated layers that the model says not to split, less those that share a weight."""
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
