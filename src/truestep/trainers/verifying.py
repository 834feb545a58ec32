"""`verify`: the ways to compute one step, and the table of their differences."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.table import Column, Table
from torch import nn

from truestep.config.language_model import LanguageModelArguments
from truestep.engine.comparison import Way, compare
from truestep.models.frozen import rounded_weights
from truestep.models.precision import Precision, split_tolerance
from truestep.objective import Objective
from truestep.scoring.head import Head
from truestep.scoring.planner import Planner
from truestep.scoring.scorer import Scorer
from truestep.scoring.scores import LogitTransform

log = logging.getLogger(__name__)

Rescorer = Callable[[Scorer], Scorer]
_UNBOUNDED = 2**62


def verified(model: nn.Module, ways: list[Way], *, prints: bool) -> list[dict[str, Any]]:
    tolerance = split_tolerance(model)
    outcomes, is_random = compare(model, ways, [weight for weight in model.parameters() if weight.requires_grad])
    if is_random:
        log.warning("The loss is random even in eval mode, so the gaps are mostly its noise.")
    rows = [
        {name: getattr(it, name) for name in ("name", "micro_batches", "loss", "loss_gap", "gradient_gap")}
        | {"same": max(it.loss_gap, it.gradient_gap) <= tolerance}
        for it in outcomes
    ]
    if prints:
        _show(rows)
    return rows


def ways_of_scoring(
    objective_with: Callable[[Rescorer, int | None], Objective],
    examples: list[Any],
    args: LanguageModelArguments,
    layout: str,
) -> Iterator[Way]:
    """`objective_with` makes the trainer's objective with changed scorers and another token budget."""
    ways = [
        ("plain: a sequence at a time", _plain, 1),
        (f"{layout}, whole", _without_autocast, _UNBOUNDED),
        (f"{layout}, split as configured", _without_autocast, args.max_tokens_per_micro_batch),
        (f"{layout}, an example at a time", _without_autocast, 1),
    ]
    for name, change, budget in ways:
        objective = objective_with(change, budget)
        yield Way(name, objective, objective.split(examples, args.per_device_train_batch_size))


def _without_autocast(scorer: Scorer) -> Scorer:
    return Scorer(scorer.model, scorer.head, scorer.planner, _finest(scorer), scorer.fused)


def _plain(scorer: Scorer) -> Scorer:
    """With the model's own attention and its own logits."""
    own_logits = Head(nn.Identity(), LogitTransform(), scorer.head.vocabulary_size)
    planner = Planner("alone", rope_limit=scorer.planner.rope_limit)
    return Scorer(scorer.model, own_logits, planner, _finest(scorer))


def _finest(scorer: Scorer) -> Precision:
    """A model with some weights rounded to bf16 cannot do without autocast."""
    return scorer.precision if rounded_weights(scorer.model) else Precision(scorer.precision.device)


def _show(rows: Iterable[Mapping[str, Any]]) -> None:
    figures = (Column(title, justify="right") for title in ("micro-batches", "loss", "loss gap", "gradient gap"))
    table = Table("one step, computed", *figures, "", box=SIMPLE_HEAD, show_edge=False)
    for number, row in enumerate(rows):
        gaps = [f"{row['loss_gap']:.1e}", f"{row['gradient_gap']:.1e}", "same" if row["same"] else "DIFFERS"]
        table.add_row(row["name"], str(row["micro_batches"]), f"{row['loss']:.6f}", *(gaps if number else ()))
    Console(force_jupyter=False, markup=False, width=100).print(table)
