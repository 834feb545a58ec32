"""Whether a run is the one that a checkpoint was written by."""

import logging
from dataclasses import replace
from typing import Any

from torch import nn

from truestep.checkpoint.finding import Checkpoint
from truestep.checkpoint.weights import changed_in_base
from truestep.config.training import RunArguments
from truestep.distributed.joining import join
from truestep.engine.loop import Position
from truestep.errors import InputError
from truestep.models.generation import first_tokens
from truestep.models.parts import base_model_of, uncompiled
from truestep.scoring.reference.identity import starts_of_base, under_the_adapter

log = logging.getLogger(__name__)

_READING = 2
"""Goes up when a release corrects the tokens that some rows become, which changes those datasets' fingerprints."""
_READ_OTHERWISE = (
    " If the files are the same, the cause is that the release which wrote the checkpoint trained some of these rows "
    "wrongly, for instance by ignoring a flag or leaving out reasoning. `truestep inspect` shows what is trained now."
)


class Identity:
    """Describes what decides the steps, and so must be the same when a run is resumed."""

    def __init__(self, args: RunArguments, model: nn.Module, of_the_task: dict[str, Any]) -> None:
        order = {"seed": args._order_seed, "sampling": args.train_sampling_strategy}
        order["drop_last"] = args.dataloader_drop_last
        batch = {"global_batch_size": args._step_size} | of_the_task.get("batch", {})
        self.parts = of_the_task | {"order": order, "batch": batch}
        self._model = uncompiled(model)
        self._trained = [name for name, weight in self._model.named_parameters() if weight.requires_grad]
        self.changed_at_start = changed_in_base(model, join())
        self._starts = starts_of_base(model, join()) if hasattr(model, "peft_config") else None

    def facts(self) -> dict[str, Any]:
        """Return what a checkpoint's manifest says of the run and its model. All ranks call it."""
        changed, base = changed_in_base(self._model, join()), base_model_of(self._model)
        model = {"class": type(base).__name__, "changed": changed, "first_tokens": first_tokens(base)}
        return {"identity": self._without(changed), "model": model, "reading": _READING}

    def as_for(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Describe this run as the checkpoint does its own: without the weights of the base that it restores."""
        return self._without(checkpoint.manifest.get("model", {}).get("changed", self._trained))

    def _without(self, held: list[str]) -> dict[str, Any]:
        if self._starts is None:
            return self.parts
        return self.parts | {"base": under_the_adapter(self._model, self._starts, set(held))}


def position_in(checkpoint: Checkpoint, position: Position, now: dict[str, Any], args: RunArguments) -> Position:
    """Find where to go on from. A change that `allow_changed` does not name is refused."""
    then, refusals = checkpoint.manifest["identity"], []
    for part in then | now:
        kind, before, after = "data" if part == "order" else part, then.get(part, {}), now.get(part, {})
        if not (names := [name for name in before | after if before.get(name) != after.get(name)]):
            continue
        changes = [f"{name} was {before.get(name)} and is {after.get(name)}" for name in names]
        sentence = f"The {part} has changed since {checkpoint.path}: {'; '.join(changes)}."
        if part == "data" and "fingerprint" in names and checkpoint.manifest.get("reading", 1) < _READING:
            sentence += _READ_OTHERWISE
        if kind not in (args.allow_changed or ()):
            refusals.append(f"{sentence} To resume all the same, add {kind!r} to allow_changed.")
            continue
        log.warning(sentence)
        if kind == "data":
            position = replace(position, steps_in_epoch=0, has_changed=True)
        elif kind == "batch":  # rounded down, so that no example is left out
            (rows_then, steps_then), (rows_now, steps_now) = _stride(before), _stride(after)
            steps = position.steps_in_epoch // steps_then * rows_then // rows_now * steps_now
            position = replace(position, steps_in_epoch=steps, has_changed=True)
    if refusals:
        raise InputError("\n".join(refusals))
    if args.ignore_data_skip and position.steps_in_epoch:
        position = replace(position, steps_in_epoch=0, has_changed=True)
    return position


def _stride(batch: dict[str, int]) -> tuple[int, int]:
    """Count the rows that are drawn together, and the steps that they serve: one, or those of a generation batch."""
    size = batch.get("generation_batch_size", step := batch["global_batch_size"])
    return size // batch.get("num_generations", 1), size // step * batch.get("num_iterations", 1)
