"""Finds a model's mixers, and has them follow the tree while a micro-batch runs. The probe says whether that holds."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from transformers import PreTrainedModel

from truestep.models.devices import is_a_gpu
from truestep.scoring.attention import TreePattern, attending_over_trees
from truestep.scoring.hooks import tensors_in
from truestep.scoring.mixers.branches import Branches, may_go_by_branch
from truestep.scoring.mixers.paths import Paths, with_forwards

Mixing = Literal["branches", "paths"]
"""How mixers follow a tree: with each node computed once, or with whole root-to-leaf paths as rows."""

_WAYS: dict[Mixing, type[Branches | Paths]] = {"branches": Branches, "paths": Paths}
_PATTERNS = ("tree_pattern", "packed_pattern")
_KERNEL_PACKAGES = ("fla", "mamba_ssm")


def mixers_of(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """Map each module that mixes tokens by convolution or recurrence to the layer that calls it.

    Such a module has a convolution over tokens, or else it is the part with a place in the generation cache
    (a `layer_idx`) of a layer that the config calls linear.
    """
    table = getattr(model, "get_input_embeddings", lambda: None)()
    around = [it for it in model.modules() if isinstance(it, PreTrainedModel) and table in it.modules()]
    if not around:
        return {}
    kinds = getattr(around[-1].config, "layer_types", None) or ()
    linear = {index for index, kind in enumerate(kinds) if "linear" in kind}

    def is_mixer(module: nn.Module) -> bool:
        parts = [getattr(it, "base_layer", it) for it in module.children()]
        if any(isinstance(it, nn.Conv1d) and it.kernel_size != (1,) for it in parts):
            return not hasattr(module, "base_layer") and not isinstance(module, nn.ModuleDict)  # an adapter's
        return vars(module).get("layer_idx") in linear and not any("layer_idx" in vars(it) for it in parts)

    # An audio tower has convolutions too. It lies beside the innermost model with the embeddings, or is a model in it.
    _, *inner = around[-1].modules()
    towers = {part for it in inner if isinstance(it, PreTrainedModel) for part in it.modules()}
    layers = (it for it in around[-1].modules() if it not in towers)
    return {part: layer for layer in layers for part in layer.children() if part not in towers and is_mixer(part)}


def mixings_for(model: nn.Module, device: torch.device) -> list[Mixing | None]:
    """List the ways that are worth trying, the fastest first. Fused scans get the ordinary batches that they expect."""
    if not (mixers := mixers_of(model)):
        return [None]
    has_kernels = getattr(model, "use_kernels", False) or any(sys.modules.get(it) for it in _KERNEL_PACKAGES)
    by_branch = all(map(may_go_by_branch, mixers)) and not (has_kernels and is_a_gpu(device))
    return ["branches", "paths"] if by_branch else ["paths"]


@contextmanager
def following_trees(model: nn.Module, mixing: Mixing | None) -> Iterator[None]:
    """Switch the attention to the tree's, and any mixers with it, for a while."""
    with attending_over_trees(model), _mixing_over_trees(model, mixing) if mixing else nullcontext():
        yield


@contextmanager
def _mixing_over_trees(model: nn.Module, mixing: Mixing) -> Iterator[None]:
    """Have the mixers follow the tree that their layer is called with, also when a backward pass calls it again."""
    mixers, patterns = mixers_of(model), dict[nn.Module, TreePattern | None]()

    def note(layer: nn.Module, _: object, named: dict[str, Any]) -> None:
        patterns[layer] = next(filter(None, map(named.get, _PATTERNS)), None)

    def note_for_backward(layer: nn.Module, _: object, output: object) -> None:
        """Activation checkpointing may run a layer again without its hooks, and after a pass over another tree."""
        for tensor in (it for it in tensors_in(output) if it.requires_grad):
            tensor.register_hook(partial(restore, layer, patterns[layer]))

    def restore(layer: nn.Module, pattern: TreePattern | None, _: object) -> None:
        patterns[layer] = pattern

    def forward(mixer: nn.Module, own: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
        if (pattern := patterns.get(mixers[mixer])) is None:
            raise NotImplementedError("it does not hand extra arguments on to its layers")
        named = {name: it for name, it in named.items() if name not in _PATTERNS}
        return pattern.for_mixers(_WAYS[mixing]).run(mixer, own, inputs, named)

    with ExitStack() as hooks, with_forwards((it, partial(forward, it, it.forward)) for it in mixers):
        for layer in set(mixers.values()):
            hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(note_for_backward))
        yield
