"""Splits a table into train and eval rows."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from truestep.data.encoding.preparation import prompt_key
from truestep.data.formats.columns import Read, Recogniser
from truestep.data.reading.tables import Table
from truestep.data.sampling import permutation
from truestep.errors import InputError


@dataclass(frozen=True)
class Side:
    """The train or the eval side of a split. Its rows are chosen only when read, which a cache hit makes needless."""

    fraction: float
    seed: int
    is_held: bool
    _choice: list[NDArray[np.bool_]] = field(default_factory=list, repr=False)
    """The mask of held-out rows once it is known, in a list that both sides share."""

    def select(self, rows: Iterator[Read], table: Table, recogniser: Recogniser) -> Iterator[Read]:
        if not self._choice:
            self._choice.append(self._choose(table, recogniser))
        held = self._choice[0]
        return (read for read, is_held in zip(rows, held, strict=False) if is_held == self.is_held)

    def _choose(self, table: Table, recogniser: Recogniser) -> NDArray[np.bool_]:
        """Return the mask of held-out rows. Rows with no content stay on the training side, which reports them."""
        keys, is_good = array("q"), bytearray()
        takes_rows_apart = any(it.take_apart for it in recogniser.formats)
        for _, of_a_row in groupby(recogniser.rows(table), attrgetter("number")):
            contents = [read.content for read in of_a_row]
            is_good.extend(it is not None for it in contents)
            own = [prompt_key(it) for it in contents if it is not None]
            # A dialogue's labelled turns stay on one side, since each is in the prompts of the later ones.
            keys.extend(own[-1:] * len(own) if takes_rows_apart else own)
        held = np.zeros(len(is_good), dtype=bool)
        _, firsts, groups, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        if len(sizes) < 2:
            if len(keys) < len(is_good) and not self.is_held:
                return held
            if not keys:
                raise InputError(f"{table.name} is empty: it has no rows.")
            raise InputError(f"eval_fraction cannot split {table.name}: all of its rows have the same prompt.")

        in_order, room = np.argsort(firsts), max(1, round(self.fraction * len(keys)))
        is_chosen = np.zeros(len(sizes), dtype=bool)
        for group in in_order[permutation(len(sizes), self.seed)[:-1]]:
            if sizes[group] <= room:
                is_chosen[group], room = True, room - sizes[group]
            if not room:
                break
        is_chosen[in_order[np.argmin(sizes[in_order])]] |= not is_chosen.any()
        held[np.frombuffer(is_good, dtype=bool)] = is_chosen[groups]
        return held


def hold_out(table: Table, fraction: float, seed: int) -> tuple[Table, Table]:
    """Split a table into train and eval rows, by the seed. Rows with equal prompts stay on one side."""
    if table.is_stream:
        raise InputError("eval_fraction cannot split a stream. Give --eval_data.")
    kept = Side(fraction, seed, is_held=False)
    held = replace(table, name=f"{table.name} (held out)", side=replace(kept, is_held=True))
    return replace(table, name=f"{table.name} (train)", side=kept), held
