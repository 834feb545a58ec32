"""A cache for decoding that holds shared keys once (Juravsky et al. 2024, "Hydragen").

A row's keys are in three parts: the prefix that all prompts share, the rest of its prompt, and its own tokens. The
queries of all the rows that share a part meet it in one matrix product. One softmax then goes over all the scores.

Both classes take the place of a `TreePattern`, so the model's own `forward` calls them through the tree's attention.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from truestep.data.examples import shared_length
from truestep.models.casts import compute_dtype
from truestep.models.devices import is_a_gpu, sent_to
from truestep.scoring.attention import TreePattern
from truestep.scoring.sdpa import Scoring
from truestep.scoring.tree import TokenTree

_LEAST_ROOM = 64  # for a row's own tokens. It doubles when it is full
_ALIGNMENT = 8  # a product whose width is no multiple of this misses a GPU's fast kernels
_NOWHERE = 2**30  # the position of padding, which no query has reached


def bucket(count: int) -> int:
    """Round up to a power of two."""
    return 1 << (int(count) - 1).bit_length()


@dataclass
class _Part:
    """Keys that groups of rows share."""

    nodes: Tensor
    positions: Tensor
    """These two are [groups, keys]."""
    group_of: NDArray[np.int64]
    """For each completion."""
    layers: list[Tensor] = field(default_factory=list)
    """Each layer's keys and then its values, as [groups, key heads, keys, width]."""
    seats: int = _NOWHERE
    """The rows that each group has room for in a product."""

    def seat(self, rows: NDArray[np.int64], is_live: NDArray[np.bool_]) -> None:
        """Give each live row a seat in its group, and drop finished groups. The others' results are not read."""
        live, device = np.flatnonzero(is_live), self.nodes.device
        needed, counts = np.unique(self.group_of[rows[live]], return_counts=True)
        if bucket(len(needed)) < len(self.positions):
            index = sent_to(device, np.resize(needed, bucket(len(needed))))
            self.positions = self.positions[index]
            for number, held in enumerate(self.layers):
                self.layers[number] = held[index]
            self.group_of = np.searchsorted(needed, self.group_of).clip(max=len(needed) - 1)
        is_bucketed = is_a_gpu(device) and self.seats != _NOWHERE
        self.seats = min(self.seats, bucket(counts.max())) if is_bucketed else int(counts.max())

        groups, seats = self.group_of[rows], np.zeros(len(rows), dtype=np.int64)
        by_group = live[np.argsort(groups[live], kind="stable")]
        seats[by_group] = np.arange(len(live)) - np.repeat(np.cumsum(counts) - counts, counts)
        seated = np.zeros((len(self.positions), self.seats), dtype=np.int64)
        seated[groups[live], seats[live]] = live
        self._groups, self._seats, self._seated = (sent_to(device, it) for it in (groups, seats, seated))
        self._indices: dict[int, tuple[Tensor, Tensor]] = {}
        self.positions_by_row = self.positions[self._groups]

    def product(self, by_row: Tensor, held: Tensor) -> Tensor:
        """Multiply [rows * key heads, queries, n] by each row's group's matrices, [groups, key heads, n, m]."""
        groups, heads, inner, outer = held.shape
        if heads not in self._indices:
            head = torch.arange(heads, device=held.device)
            there = self._seated[:, None] * heads + head[:, None]
            back = (self._groups[:, None] * heads + head) * self.seats + self._seats[:, None]
            self._indices[heads] = there.flatten(), back.flatten()
        there, back = self._indices[heads]
        result = _product(by_row.index_select(0, there).view(groups * heads, -1, inner), held.flatten(0, 1))
        return result.view(-1, by_row.shape[1], outer).index_select(0, back)


class Prefill(TreePattern):
    """Attends over the tree of the prompts, and keeps each layer's keys and values."""

    def __init__(self, tree: TokenTree, prompt_of: NDArray[np.int64], device: torch.device, kernel: str) -> None:
        """`prompt_of` says for each completion which of the tree's sequences it follows."""
        super().__init__(tree, device, kernel)
        common = min(shared_length(tree.paths[0], it) for it in tree.paths)
        parts = ([tree.paths[0][:common]], np.zeros_like(prompt_of)), ([it[common:] for it in tree.paths], prompt_of)
        self.parts = [_part(tree, paths, group_of, device) for paths, group_of in parts if any(map(len, paths))]

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        dtype = compute_dtype(value)
        for part in self.parts:
            part.layers += [it[0].to(dtype)[:, part.nodes].transpose(0, 1).contiguous() for it in (key, value)]
        return super().attend(layer, query, key, value, scoring)


def _part(tree: TokenTree, paths: Sequence[NDArray[np.int64]], group_of: NDArray[np.int64], device: Any) -> _Part:
    lengths = np.array([len(it) for it in paths])
    is_key = np.arange(lengths.max() + -lengths.max() % _ALIGNMENT) < lengths[:, None]
    # Padding repeats a key of the same prompt, so that another prompt's NaN could not reach it.
    nodes = np.array([np.resize(it, is_key.shape[1]) for it in paths])
    return _Part(sent_to(device, nodes), sent_to(device, np.where(is_key, tree.depths[nodes], _NOWHERE)), group_of)


class SharedKeys:
    """Attends from one new token of each row. On a GPU, shapes change only with the rows' bucket or their room."""

    def __init__(self, prefill: Prefill, starts: NDArray[np.int64], most: int, device: torch.device) -> None:
        """`starts` are the lengths of the completions' prompts, and `most` bounds the tokens that a row is fed."""
        self._parts, self._all_starts, self._most, self._device = prefill.parts, starts, most, device
        self._own: list[Tensor] = []
        """Each layer's keys and then its values, as [rows, key heads, room, width]."""
        self._room = 0
        self.rows = np.arange(len(starts))
        """The completion in each row."""
        self._seat(np.ones(len(starts), dtype=bool))

    def shrink(self, is_unfinished: NDArray[np.bool_]) -> Tensor | None:
        """Let finished completions leave. If any do, return for each new row which one it was."""
        is_live, order = is_unfinished[self.rows], np.arange(len(self.rows))
        count = bucket(is_live.sum()) if is_a_gpu(self._device) else int(is_live.sum())
        if count >= len(self.rows):
            return None
        # The last rows move into the gaps, so that the others' keys stay where they are.
        movers = count + np.flatnonzero(is_live[count:])
        gaps = np.flatnonzero(~is_live[:count])[: len(movers)]
        order[gaps] = movers
        source, target = sent_to(self._device, movers), sent_to(self._device, gaps)
        self._own = [it.index_copy_(0, target, it[source])[:count] for it in self._own]
        self.rows = self.rows[order[:count]]
        self._seat(is_unfinished[self.rows])
        return sent_to(self._device, order[:count])

    def begin_pass(self, count: int, place: Tensor) -> Tensor:
        """Prepare for each row's token number `count`, from 1, which is also `place`. Returns the tokens' positions."""
        if count > self._room:
            added = min(max(self._room, _LEAST_ROOM), self._most - self._room + -self._most % _ALIGNMENT)
            for number, held in enumerate(self._own):
                self._own[number] = functional.pad(held, (0, 0, 0, added))
            self._room += added
        self._seen = self._room if is_a_gpu(self._device) else count
        self._slot, self._layer, self._masks = place - 1, 0, dict[int | None, Tensor]()
        self._positions = self._starts + self._slot
        return self._positions

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Attend from [1, heads, rows, width] to [1, rows, heads, width]."""
        dtype, rows, heads = compute_dtype(value), query.shape[2], key.shape[1]
        at, self._layer = self._layer, self._layer + 2  # by the order of the calls, as layers may share a module
        if at == len(self._own):
            self._own += [it.new_zeros(rows, heads, self._room, it.shape[3], dtype=dtype) for it in (key, value)]
        keys, values = (
            held.index_copy_(2, self._slot, new.transpose(0, 2).to(dtype)).flatten(0, 1)[:, : self._seen]
            for held, new in zip(self._own[at : at + 2], (key, value), strict=True)
        )
        queries = query[0].transpose(0, 1).reshape(rows * heads, -1, query.shape[3]).to(dtype)

        products = [*(it.product(queries, it.layers[at].mT) for it in self._parts), _product(queries, keys.mT)]
        scores = torch.cat(products, dim=2).view(rows, query.shape[1], -1)
        if (cap := scoring.softcap) is not None:
            scores = scores.mul_(scoring.scale / cap).tanh_()
        scores = torch.add(self._mask(scoring.window), scores, alpha=scoring.scale if cap is None else cap)
        if scoring.sinks is None:
            weights = scores.softmax(dim=2)
        else:
            weights = (scores - torch.logaddexp(scores.logsumexp(dim=2, keepdim=True), scoring.sinks[:, None])).exp_()

        *shared, own = weights.to(dtype).view(*queries.shape[:2], -1).split([it.shape[2] for it in products], dim=2)
        output = _product(own, values)
        for part, its in zip(self._parts, shared, strict=True):
            output += part.product(its, part.layers[at + 1])
        return output.to(dtype).view(1, rows, query.shape[1], -1)

    def _seat(self, is_live: NDArray[np.bool_]) -> None:
        self._starts = sent_to(self._device, self._all_starts[self.rows])
        for part in self._parts:
            part.seat(self.rows, is_live)

    def _mask(self, window: int | None) -> Tensor:
        """Build what is added to the scores, as [rows, 1, keys]."""
        if window not in self._masks:
            own = self._starts[:, None] + torch.arange(self._seen, device=self._device)
            ages = self._positions[:, None] - torch.cat([*(it.positions_by_row for it in self._parts), own], dim=1)
            is_hidden = (ages < 0) | (ages >= window) if window else ages < 0
            self._masks[window] = torch.where(is_hidden, -torch.inf, 0.0)[:, None]
        return self._masks[window]


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply batches of matrices into fp32 at least. As in FlashAttention, a GPU does not round the result."""
    if left.element_size() >= 4:
        return torch.bmm(left, right)
    return torch.bmm(left, right, out_dtype=torch.float32) if left.is_cuda else torch.bmm(left, right).float()
