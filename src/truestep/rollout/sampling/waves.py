"""Divides a batch of completions among the ranks, and each rank's share into waves that fit its memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from torch import nn

from truestep.data.examples import shared_length
from truestep.models.devices import is_a_gpu
from truestep.rollout.sampling.rules import Rules
from truestep.rollout.sampling.ways import Way
from truestep.scoring import limits
from truestep.scoring.scorer import Scorer
from truestep.scoring.tree import sort_key

Prompts = Sequence[NDArray[np.int32]]

# Larger waves are hardly faster. On a CPU these bounds are seldom above the free memory, so its waves do not vary.
_MOST_ROWS_ON_A_CPU, _MOST_ROWS_ON_A_GPU = 128, 1024
_MOST_BYTES_ON_A_CPU = 2**31
_COPIES_OF_THE_LOGITS = 8


def share_of(prompts: Prompts, rank: int, size: int) -> list[int]:
    """List a rank's completions, those that open alike together. A group is split only to keep the ranks even."""
    order = sorted(range(len(prompts)), key=lambda it: sort_key(prompts[it]))
    is_first = [not np.array_equal(prompts[one], prompts[other]) for one, other in pairwise(order)]
    edges = np.flatnonzero([True, *is_first, True])

    def start(rank: int) -> int:
        even = -(-rank * len(order) // size)
        nearest = int(edges[np.abs(edges - even).argmin()])
        return nearest if abs(nearest - even) <= len(order) / size / 8 else even

    return order[start(rank) : start(rank + 1)]


@dataclass
class Waves:
    scorer: Scorer
    rules: Rules
    prompts: Prompts
    free_bytes: int
    most_rows: int | None = None

    def __post_init__(self) -> None:
        config, is_gpu = self.scorer.model.config.get_text_config(), is_a_gpu(self.scorer.precision.device)
        # At most half, and a power of two, so that a small change in free memory seldom changes the waves.
        room = 1 << max(0, self.free_bytes.bit_length() - 2)
        self._room = room if is_gpu else min(room, _MOST_BYTES_ON_A_CPU)
        self._most_rows = self.most_rows or (_MOST_ROWS_ON_A_GPU if is_gpu else _MOST_ROWS_ON_A_CPU)

        def setting(name: str) -> int:
            """Return the greatest, as some families have one for each layer."""
            configs = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
            return max(int(np.max(getattr(it, name, None) or 0)) for it in configs)

        width, heads = setting("hidden_size"), setting("num_attention_heads") or 1
        head_width = max(setting("head_dim"), setting("qk_head_dim")) or width // heads
        size = 2 if self.scorer.planner.is_half else 4
        self._keys = 2 * setting("num_hidden_layers") * (setting("num_key_value_heads") or heads) * head_width * size
        self._logits = 4 * self.scorer.head.vocabulary_size
        self._activations = 4 * size * (2 * width + (setting("intermediate_size") or 4 * width))
        self._activations += self._logits * isinstance(self.scorer.head.module, nn.Identity)
        self._scores = 16 * heads
        lengths = [self.rules.positions, limits.row_limit(config, "tree", ()), limits.rope_limit(config)]
        self._unpadded_from = min(filter(None, lengths), default=2**62)

    def plan(self, rows: Sequence[int], way: Way) -> list[tuple[Way, list[int]]]:
        """Cut completions, in the order of `share_of`, into waves. Each has the way in which it is run."""
        kinds: dict[tuple[Way, int], list[int]] = {}
        for row in rows:
            its = self._way_for(length := len(self.prompts[row]), way)
            kinds.setdefault((its, length if its == "generate without padding" else 0), []).append(row)
        return [(its, wave) for (its, _), alike in kinds.items() for wave in self._cut(alike, its)]

    def _way_for(self, length: int, way: Way) -> Way:
        """Choose for a prompt by its own length alone. The probe could not see what happens only in long rows."""
        planner, longest = self.scorer.planner, length + self.rules.max_new_tokens
        if way == "shared keys":
            total = length + self.rules.room_after(length)
            is_short = all(total <= it for it in (planner.row_limit, planner.rope_limit) if it)
            return way if is_short else "generate without padding"
        return "generate without padding" if way == "generate" and longest > self._unpadded_from else way

    def _cut(self, rows: list[int], way: Way) -> list[list[int]]:
        """Fill each wave in turn. A group that does not fit what is left of one starts the next."""
        if way == "generate":
            rows = sorted(rows, key=lambda it: len(self.prompts[it]))
        waves, start = [], 0
        while start < len(rows):
            count = self._fitting([self.prompts[it] for it in rows[start : start + self._most_rows + 1]], way)
            waves.append(rows[start : start + count])
            start += count
        return waves

    def _fitting(self, prompts: Prompts, way: Way) -> int:
        """Count the first prompts whose completions fit, even if all come to their full length."""
        nodes = groups = longest = new = whole_groups = 0
        most_nodes = (way == "shared keys" and self.scorer.planner.row_limit) or 2**62
        for count, prompt in enumerate(prompts, 1):
            shared = shared_length(prompts[count - 2], prompt) if count > 1 else 0
            if count == 1 or not shared == len(prompt) == len(prompts[count - 2]):
                groups, whole_groups = groups + 1, count - 1
            nodes, longest = nodes + len(prompt) - shared, max(longest, len(prompt))
            new = max(new, self.rules.room_after(len(prompt)))
            needed = count * (new * self._keys + (longest + new) * self._scores + _COPIES_OF_THE_LOGITS * self._logits)
            if way == "shared keys":
                needed += groups * longest * self._keys + nodes * self._activations
            else:
                needed += count * longest * (self._keys + self._activations + longest)  # with its mask
            if count > 1 and (needed > self._room or count > self._most_rows or max(nodes, count) > most_nodes):
                return whole_groups or count - 1
        return len(prompts)
