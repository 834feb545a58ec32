"""Whether a run is the one that a checkpoint was written by."""

import logging
from dataclasses import replace
from typing import Any

from torch import nn

from truestep.checkpoint.finding import Checkpoint
from truestep.config.training import RunArguments
from truestep.distributed.joining import join
from truestep.engine.loop import Position
from truestep.errors import InputError
from truestep.scoring.reference.identity import under_the_adapter

log = logging.getLogger(__name__)


def identity(args: RunArguments, model: nn.Module, of_the_task: dict[str, Any]) -> dict[str, Any]:
    """Describe what decides the steps, and so must be the same when a run is resumed."""
    order = {"seed": args._order_seed, "sampling": args.train_sampling_strategy, "drop_last": args.dataloader_drop_last}
    base = {"base": under_the_adapter(model, join())} if hasattr(model, "peft_config") else {}
    return of_the_task | {"order": order, "batch": {"global_batch_size": args._step_size}, **base}


def position_in(checkpoint: Checkpoint, position: Position, now: dict[str, Any], args: RunArguments) -> Position:
    """Find where to go on from. A change that `allow_changed` does not name is refused."""
    then, refusals = checkpoint.manifest["identity"], []
    for part in then | now:
        kind, before, after = "data" if part == "order" else part, then.get(part, {}), now.get(part, {})
        if not (names := [name for name in before | after if before.get(name) != after.get(name)]):
            continue
        changes = [f"{name} was {before.get(name)} and is {after.get(name)}" for name in names]
        sentence = f"The {part} has changed since {checkpoint.path}: {'; '.join(changes)}."
        if kind not in (args.allow_changed or ()):
            refusals.append(f"{sentence} To resume all the same, add {kind!r} to allow_changed.")
            continue
        log.warning(sentence)
        if kind == "data":
            position = replace(position, steps_in_epoch=0, has_changed=True)
        elif kind == "batch":  # rounded down, so that no example is left out
            steps = position.steps_in_epoch * before["global_batch_size"] // after["global_batch_size"]
            position = replace(position, steps_in_epoch=steps, has_changed=True)
    if refusals:
        raise InputError("\n".join(refusals))
    return position
