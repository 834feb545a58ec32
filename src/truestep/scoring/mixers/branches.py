"""Runs a mixer on a tree's nodes as they lie, each once, by taking its convolution and its scan along the branches.

A branch is a run of nodes without a fork. The convolution gets each branch after its last few ancestors, and the scan
starts each branch from the state in which its parent ended. Both are still the family's own functions: their names
in its file are rebound while the mixer runs.
"""

import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from math import ceil, inf
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from truestep.models.devices import sent_to
from truestep.models.modes import overriding
from truestep.scoring.mixers.rows import Grouping, Rows, first_places
from truestep.scoring.tree import TokenTree

Function = Callable[..., Any]
Scan = Callable[[Sequence[Tensor], Tensor | None, int], tuple[Tensor, Tensor]]
"""From inputs of [rows, length, ...], the rows' first states and a chunk size, to the output and the last states."""

CHUNK = 64
"""The most tokens in a scan's chunk. Its size does not change the result, and a row is padded to whole chunks."""
_COST_OF_A_STATE = 12  # about as much memory as this many tokens take in a mixer
_CONVOLUTION = "causal_conv1d_fn"
_REBINDING = threading.RLock()  # two threads would restore each other's functions


class Branches:
    def __init__(self, tree: TokenTree, device: torch.device) -> None:
        self._device, self._size = device, len(tree)
        self._parents = np.full(len(tree) + 1, -1)  # the extra one, at -1, is what lies before a root
        for path in tree.paths:
            self._parents[path[1:]] = path[:-1]
        goes_on = (self._parents[1:-1] == np.arange(len(tree) - 1)) & (tree.ends[1:] == tree.ends[:-1])
        self._runs = np.split(np.arange(len(tree)), np.flatnonzero(~goes_on) + 1)
        branch_of = np.concatenate([[0], np.cumsum(~goes_on), [-1]])
        self._above: list[int] = branch_of[self._parents[[run[0] for run in self._runs]]].tolist()
        """For each branch, the one that it forks from, or -1."""
        self._windows, self._rounds = cache(self._find_windows), cache(self._find_rounds)

    def run(self, mixer: nn.Module, forward: Function, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Call the mixer's `forward`, whose inputs and first output are [1, nodes, ...]."""
        file, called, thread = _file_of(mixer), [], threading.get_ident()

        def instead(name: str, own: Function, *inputs: Any, **named: Any) -> Any:
            if threading.get_ident() != thread:  # another model of the family, as one that generates meanwhile
                return own(*inputs, **named)
            called.append(name)
            return _ALONG_BRANCHES[name](self, own, *inputs, **named)

        known = [name for name in _ALONG_BRANCHES if hasattr(file, name)]
        with _REBINDING, overriding((file, name, partial(instead, name, getattr(file, name))) for name in known):
            output = forward(*inputs, **named)
        if _CONVOLUTION not in called:  # as where one kernel does all of the mixer's work
            raise NotImplementedError(f"{type(mixer).__name__} does not call {_CONVOLUTION}")
        return output

    def _convolve(self, own: Function, states: Tensor, weight: Tensor, *more: Any, **named: Any) -> Tensor:
        """Convolve [1, channels, nodes]."""
        nodes, before_roots, places = self._windows((weight.shape[-1] - 1) * named.get("dilation", 1))
        row = states[0].T.index_select(0, nodes).index_fill_(0, before_roots, 0)
        return own(row.T[None], weight, *more, **named)[0].T.index_select(0, places).T[None]

    def _delta_rule(
        self, own: Function, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **named: Any
    ) -> tuple[Tensor, None]:
        """Scan by the gated delta rule. A token with no decay `g` and no rate `beta` leaves the state as it is."""

        def scan(rows: Sequence[Tensor], state: Tensor | None, chunk: int) -> tuple[Tensor, Tensor]:
            settings = {"chunk_size": chunk, "initial_state": state, "output_final_state": True}
            return own(*rows[:3], g=rows[3], beta=rows[4], **(named | settings))

        return self._scan(scan, [query, key, value], [g, beta]), None

    def _state_space(
        self, own: Function, states: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **named: Any
    ) -> Tensor:
        """Scan as Mamba2 does. A token whose time step `dt` is 0 leaves the state as it is."""
        if (bias := named.pop("dt_bias", None)) is not None:
            dt = dt + bias.to(dt.dtype)
        dt = functional.softplus(dt) if named.pop("dt_softplus", False) else dt
        dt = dt.clamp(*named.pop("dt_limit", (0.0, inf)))

        def scan(rows: Sequence[Tensor], state: Tensor | None, chunk: int) -> tuple[Tensor, Tensor]:
            settings = {"chunk_size": chunk, "initial_states": state, "return_final_states": True}
            return own(rows[0], rows[3], a, rows[1], rows[2], **(named | settings))

        return self._scan(scan, [states, b, c], [dt])

    def _scan(self, scan: Scan, values: list[Tensor], rates: list[Tensor]) -> Tensor:
        """Scan inputs of [1, nodes, ...]. The `rates` are 0 in the padding."""
        groups, nodes, padding, places = self._rounds()
        # One gather and one split for all groups: slicing group by group makes a full-size gradient for each.
        gathered = [it[0].index_select(0, nodes) for it in values]
        gathered += [it[0].index_select(0, nodes).index_fill_(0, padding, 0) for it in rates]
        parts = zip(*(it.split([rows.nodes.size for rows in groups]) for it in gathered), strict=True)

        def on(rows: Rows, inputs: Sequence[Tensor], states: list[Tensor]) -> tuple[Tensor, Tensor]:
            length = rows.nodes.shape[1]
            shaped = [it.unflatten(0, rows.nodes.shape) for it in inputs]
            return scan(shaped, torch.stack(states) if states else None, ceil(length / ceil(length / CHUNK)))

        outputs, last, forks = [], dict[int, Tensor](), set(self._above)
        for rows, inputs in zip(groups, parts, strict=True):
            given = rows, inputs, [last[above] for it in rows.members if (above := self._above[it]) >= 0]
            output, states = on(*given) if rows.is_kept else checkpoint(on, *given, use_reentrant=False)
            outputs.append(output.flatten(0, 1))
            if rows.members[0] in forks:
                last.update(zip(rows.members, states.unbind(), strict=True))
        return torch.cat(outputs).index_select(0, places)[None]

    def _find_windows(self, reach: int) -> tuple[Tensor, Tensor, Tensor]:
        """Lay the branches end to end, each after `reach` ancestors.

        Returns the row's nodes, its places that lie before a root, and the place of each node.
        """
        before = [np.array([run[0] for run in self._runs])]
        for _ in range(reach):
            before.insert(0, self._parents[before[0]])
        leads = np.stack(before, axis=1)[:, :-1]
        row = np.concatenate([part for both in zip(leads, self._runs, strict=True) for part in both])
        places = np.arange(self._size) + reach * np.repeat(np.arange(len(leads)) + 1, list(map(len, self._runs)))
        nodes, before_roots = sent_to(self._device, row.clip(0)), sent_to(self._device, np.flatnonzero(row < 0))
        return nodes, before_roots, sent_to(self._device, places)

    def _find_rounds(self) -> tuple[list[Rows], Tensor, Tensor, Tensor]:
        """Group the branches so that each comes after its parent. No state is wanted of leaves, so they go last.

        Returns the groups, their nodes end to end, the padding among those, and the place of each node.
        """
        forks, levels, rounds = set(self._above), {-1: -1}, dict[tuple[bool, int], list[int]]()
        for branch, above in enumerate(self._above):
            level = levels[branch] = levels[above] + 1
            rounds.setdefault((False, level) if branch in forks else (True, min(level, 1)), []).append(branch)
        grouping = Grouping(self._size, _COST_OF_A_STATE)
        groups = [rows for key in sorted(rounds) for rows in grouping.rows(self._runs, rounds[key])]
        nodes, places = np.concatenate([it.nodes.ravel() for it in groups]), first_places([it.nodes for it in groups])
        padding = np.setdiff1d(np.arange(len(nodes)), places)
        return groups, sent_to(self._device, nodes), sent_to(self._device, padding), sent_to(self._device, places)


_ALONG_BRANCHES: dict[str, Function] = {
    _CONVOLUTION: Branches._convolve,
    "torch_chunk_gated_delta_rule": Branches._delta_rule,
    "chunk_kimi_delta_attention": Branches._delta_rule,
    "mamba2_chunk_scan": Branches._state_space,
}
"""By the name that transformers gives the function in every family that has it."""


def may_go_by_branch(mixer: nn.Module) -> bool:
    return hasattr(_file_of(mixer), _CONVOLUTION)


def _file_of(mixer: nn.Module) -> object:
    return sys.modules.get(type(mixer).__module__)
