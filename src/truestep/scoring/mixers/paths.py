"""Runs any mixer on a tree, by giving it each root-to-leaf path as a row of an ordinary right-padded batch.

A node that lies on several paths has the same output in each. One of them is taken, so its gradient counts once.
The mixer's linear layers go by token, so they run once a node.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from truestep.models.devices import sent_to
from truestep.nested import map_tensors
from truestep.scoring.mixers.rows import Grouping, first_places
from truestep.scoring.tree import TokenTree


class _Group(NamedTuple):
    nodes: Tensor
    """[rows, length]."""
    firsts: Tensor
    """For each of the group's nodes, its first place in the flattened rows."""
    copies: Tensor
    """For each place, which of the group's nodes it holds."""
    is_kept: bool

    def once(self, rows: Tensor) -> Tensor:
        return rows.flatten(0, 1).index_select(0, self.firsts)[None]


class Paths:
    def __init__(self, tree: TokenTree, device: torch.device) -> None:
        to_leaves = {int(it[-1]): it for it in tree.paths if len(it) and tree.ends[it[-1]] == it[-1] + 1}
        paths = [to_leaves[leaf] for leaf in sorted(to_leaves)]
        self._size, self._groups, held = len(tree), [], []
        for rows in Grouping(len(tree)).rows(paths, range(len(paths))):
            nodes, firsts, copies = np.unique(rows.nodes.ravel(), return_index=True, return_inverse=True)
            indices = (sent_to(device, it) for it in (rows.nodes, firsts, copies.reshape(rows.nodes.shape)))
            self._groups.append(_Group(next(indices), next(indices), next(indices), rows.is_kept))
            held.append(nodes)
        self._owners = sent_to(device, first_places(held))

    def run(self, mixer: nn.Module, forward: Callable[..., Any], inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Call the mixer's `forward`, whose inputs and first output are [1, nodes, ...]."""
        projections = [it for it in mixer.children() if _is_projection(it)]

        def on(group: _Group) -> Any:
            def spread(tensor: Tensor) -> Tensor:
                return _spread(tensor, group.nodes) if tensor.shape[:2] == (1, self._size) else tensor

            with with_forwards((it, partial(_once_a_node, it.forward, group)) for it in projections):
                output = forward(*map_tensors(spread, inputs), **map_tensors(spread, named))
            return (group.once(output[0]), *output[1:]) if isinstance(output, tuple) else group.once(output)

        outputs = [on(it) if it.is_kept else checkpoint(on, it, use_reentrant=False) for it in self._groups]
        is_tuple = isinstance(outputs[0], tuple)
        states = torch.cat([it[0] if is_tuple else it for it in outputs], dim=1)
        if len(outputs) > 1:
            states = states.index_select(1, self._owners)
        return (states, *outputs[0][1:]) if is_tuple else states


@contextmanager
def with_forwards(forwards: Iterable[tuple[nn.Module, Callable[..., Any]]]) -> Iterator[None]:
    """Set a `forward` on each module for a while, over any that is set on it already."""
    with ExitStack() as restore:
        for module, forward in forwards:
            attributes = vars(module)
            if "forward" in attributes:
                restore.callback(attributes.update, forward=attributes["forward"])
            else:
                restore.callback(attributes.pop, "forward")
            attributes["forward"] = forward
        yield


def _is_projection(module: nn.Module) -> bool:
    """Tell a linear layer, also a quantised or an adapted one."""
    return hasattr(module, "in_features") and not any(isinstance(it, nn.Conv1d) for it in module.modules())


def _spread(tensor: Tensor, places: Tensor) -> Tensor:
    return tensor[0].index_select(0, places.flatten()).unflatten(0, places.shape)


def _once_a_node(forward: Callable[..., Any], group: _Group, *inputs: Any, **named: Any) -> Any:
    if named or len(inputs) != 1 or inputs[0].shape[:-1] != group.nodes.shape:
        return forward(*inputs, **named)
    return _spread(forward(group.once(inputs[0])), group.copies)
