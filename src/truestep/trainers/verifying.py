"""`verify`: the table of the differences between variants of one step."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.table import Column, Table
from torch import nn

from truestep.engine.comparison import Variant, compare_in_mode
from truestep.models.modes import DropoutSwitch, overriding, without_functional_dropout
from truestep.models.precision import split_tolerance
from truestep.randomness import draw_apart, seeded

log = logging.getLogger(__name__)

_BATCHES_REPEATED = 4


def verified(model: nn.Module, variants: list[Variant], *, prints: bool) -> list[dict[str, Any]]:
    """Compare the variants in training mode. Noise that would drown the gaps is named, and left out if it can be."""
    tolerance, weights = split_tolerance(model), [weight for weight in model.parameters() if weight.requires_grad]
    with without_functional_dropout():
        training, caveat = _mode_to_compare_in(model, variants[0], weights)
        outcomes = compare_in_mode(model, variants, weights, training=training)
    if caveat:
        log.warning(caveat)
    rows = [it._asdict() | {"same": max(it.loss_gap, it.gradient_gap) <= tolerance} for it in outcomes]
    if prints:
        _show(rows, has_caveat=caveat is not None)
    return rows


def _mode_to_compare_in(model: nn.Module, plain: Variant, weights: list[nn.Parameter]) -> tuple[bool, str | None]:
    """Return whether it is training mode, and what the comparison then does not show."""
    jitter, threshold = DropoutSwitch(model).besides_dropout(), split_tolerance(model) / 10

    def noise(*, training: bool, rates: Iterable[tuple[object, str, float]] = ()) -> float:
        """Measure the gap between two like passes that draw other random numbers."""

        @contextmanager
        def state(seed: int) -> Iterator[None]:
            with overriding(rates), seeded(seed):
                draw_apart(next(model.parameters()).device, 0, seed)
                yield

        def gap_between(*seeds: int) -> float:
            twins = [
                plain._replace(batches=plain.batches[:_BATCHES_REPEATED], state=partial(state, it)) for it in seeds
            ]
            second = compare_in_mode(model, twins, weights, training=training)[1]
            return max(second.loss_gap, second.gradient_gap)

        # A GPU's kernels may add in any order, so even the same draws leave a gap.
        return gap if (gap := gap_between(1, 2)) > threshold and gap > 3 * gap_between(1, 1) else 0

    if gap := noise(training=True):
        if noise(training=False):
            return True, "The loss is random even in eval mode, so the gaps are mostly its noise."
        return False, (
            f"In training mode the model is random, besides its dropout: two plain passes differ by {gap:.1e}. "
            "So the step is compared in eval mode, which shows nothing that the model does only in training."
        )
    if jitter and (gap := noise(training=True, rates=jitter)):
        return True, (
            f"In training mode {jitter[0][1]}={jitter[0][2]} makes the model random: two plain passes differ by "
            f"{gap:.1e}. So the step is compared without that noise, and in training its draws follow the split."
        )
    return True, None


def _show(rows: Iterable[Mapping[str, Any]], *, has_caveat: bool) -> None:
    figures = (Column(title, justify="right") for title in ("micro-batches", "loss", "loss gap", "gradient gap"))
    table = Table("one step, computed", *figures, "", box=SIMPLE_HEAD, show_edge=False)
    same, table.caption = ("same*", "* apart from the noise that the warning names") if has_caveat else ("same", None)
    for number, row in enumerate(rows):
        gaps = [f"{row['loss_gap']:.1e}", f"{row['gradient_gap']:.1e}", same if row["same"] else "DIFFERS"]
        table.add_row(row["name"], str(row["micro_batches"]), f"{row['loss']:.6f}", *(gaps if number else ()))
    Console(force_jupyter=False, markup=False, width=100).print(table)
