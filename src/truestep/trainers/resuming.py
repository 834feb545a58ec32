"""Whether a run is the one that a checkpoint was written by."""

import logging
from dataclasses import replace
from typing import Any

from truestep.checkpoint.finding import Checkpoint
from truestep.config.training import RunArguments
from truestep.data.sets import ExampleSet
from truestep.distributed.agreement import digest
from truestep.distributed.joining import join
from truestep.engine.position import Position
from truestep.errors import InputError
from truestep.randomness import seeded
from truestep.scoring.reference.identity import under_the_adapter

log = logging.getLogger(__name__)

_ROWS_COMPARED = 32  # of a dataset that reads or transforms its rows


def fingerprint(examples: ExampleSet, rows: Any = None) -> dict[str, Any]:
    """The same on every process and in every run that has this data. `rows` are the data, if they are in a list."""
    if examples.summary and examples.summary.get("fingerprint"):
        return {"examples": examples.count, "fingerprint": examples.summary["fingerprint"]}
    if isinstance(rows, list | tuple):
        return {"examples": examples.count, "fingerprint": digest(rows)}
    digests = set()
    for _ in range(2):
        with seeded(0):
            digests.add(digest(list(map(_content, examples.sample(_ROWS_COMPARED)))))
    # Rows that differ at every reading, as under a transform with a random generator of its own, have none.
    return {"examples": examples.count, "fingerprint": digests.pop() if len(digests) == 1 else None}


def identity(args: RunArguments, data: dict[str, Any], model: Any) -> dict[str, Any]:
    order = {"seed": args._order_seed, "sampling": args.train_sampling_strategy, "drop_last": args.dataloader_drop_last}
    base = {"base": under_the_adapter(model, join())} if hasattr(model, "peft_config") else {}
    return {"data": data, "order": order, "batch": {"global_batch_size": args._step_size}, **base}


def position_in(checkpoint: Checkpoint, position: Position, now: dict[str, Any], args: RunArguments) -> Position:
    """Where to go on. Refuses what has changed without leave."""
    then, refusals = checkpoint.manifest["identity"], []
    for part in then | now:
        kind, before, after = "data" if part == "order" else part, then.get(part, {}), now.get(part, {})
        changes = [
            f"{name} was {before.get(name)} and is {after.get(name)}"
            for name in before | after
            if before.get(name) != after.get(name)
        ]
        if not changes:
            continue
        account = f"The {part} has changed since {checkpoint.path}: {'; '.join(changes)}."
        if kind not in (args.allow_changed or ()):
            refusals.append(f"{account} To resume all the same, add {kind!r} to allow_changed.")
            continue
        log.warning(account)
        if kind == "data":
            position = replace(position, steps_in_epoch=0, has_changed=True)
        elif kind == "batch":  # rounded down, so that no example is left out
            steps = position.steps_in_epoch * before["global_batch_size"] // after["global_batch_size"]
            position = replace(position, steps_in_epoch=steps, has_changed=True)
    if refusals:
        raise InputError("\n".join(refusals))
    return position


def _content(example: Any) -> Any:
    return example.fields if hasattr(example, "fields") else [(it.ids, it.trained) for it in example.sequences]
