"""What to change for a run that does not fit. Each change is estimated in turn, and kept only if it is enough."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import product, starmap
from typing import Any, NamedTuple

from truestep.compat.model_config import quantization_config
from truestep.config.lora import LoraSettings
from truestep.distributed.launch import planning_for
from truestep.errors import InputError
from truestep.models.adapters import peft
from truestep.planning.estimate import Estimate

_MOST_AT_FIRST = 1000  # examples that a change is tried on
_MOST_PROCESSES, _SHORTEST = 8, 256


@dataclass(frozen=True)
class Advice:
    change: str
    flags: str
    """To add to the command."""
    peak_bytes: int


class _Change(NamedTuple):
    name: str
    flags: str
    settings: dict[str, Any]

    def with_also(self, other: "_Change") -> "_Change":
        return _Change(f"{self.name} + {other.name}", f"{self.flags} {other.flags}", self.settings | other.settings)


def advice_for(estimate: Estimate) -> list[Advice]:
    """List the changes that each make the run fit: first those that leave its result alone.

    Each kind is a ladder, of which the mildest rung that is enough is given. Two are joined if neither is alone.
    """
    ladders = {
        it: list(it(estimate)) for it in (_checkpointing, _budgets, _shards, _optimizer, _lora, _qlora, _lengths)
    }
    with _quietly():
        found = {kind: _first_that_fits(estimate, ladder) for kind, ladder in ladders.items()}
        pairs = [(_lora, _shards), (_lora, _checkpointing), (_qlora, _checkpointing), (_qlora, _lengths)]
        joined = [
            _first_that_fits(estimate, starmap(_Change.with_also, product(ladders[one], ladders[other])))
            for one, other in pairs
            if not (found[one] or found[other])
        ]
    return [it for it in (*found.values(), *joined) if it]


def _first_that_fits(estimate: Estimate, ladder: Iterable[_Change]) -> Advice | None:
    for change in ladder:
        setup = estimate.setup.changed(**change.settings)
        with suppress(InputError), planning_for(setup.processes):  # a change that the run would refuse
            changed = replace(estimate, setup=setup, most_examples=_MOST_AT_FIRST, trainer=None, found=None)
            if changed.fits and not changed.counts.is_whole:  # the few steps may have missed the longest example
                changed = replace(changed, most_examples=estimate.most_examples)
            if changed.fits:
                return Advice(change.name, change.flags, changed.peak_bytes)
    return None


def _checkpointing(estimate: Estimate) -> Iterator[_Change]:
    if not estimate.is_checkpointing and getattr(estimate.policy.model, "supports_gradient_checkpointing", False):
        names = ("gradient_checkpointing", "activation_checkpointing")
        settings = {it: True for it in names if getattr(estimate.args, it) is False} or {names[0]: True}
        yield _Change("activation checkpointing", " ".join(f"--{it}" for it in settings), settings)


def _budgets(estimate: Estimate) -> Iterator[_Change]:
    largest = max(it.size for it in estimate.counts.largest.values())
    for tokens in _halves(largest):
        yield _Change(
            "smaller micro-batches", f"--max_tokens_per_micro_batch {tokens}", {"max_tokens_per_micro_batch": tokens}
        )


def _shards(estimate: Estimate) -> Iterator[_Change]:
    """More processes on one CPU would only share its memory."""
    setup = estimate.setup
    for count in () if estimate.device.is_cpu else sorted({2, 4, _MOST_PROCESSES, setup.processes}):
        if count >= setup.processes and count > setup.shards:
            flags = f"--fsdp --nproc_per_node {count} --global_batch_size {setup.step_size}"
            flags += " --gradient_accumulation_steps 1" * (setup.args.gradient_accumulation_steps != 1)
            sizes = {"global_batch_size": setup.step_size, "gradient_accumulation_steps": 1}
            yield _Change(f"sharding over {count} GPUs", flags, sizes | {"fsdp": True, "processes": count})


def _optimizer(estimate: Estimate) -> Iterator[_Change]:
    if estimate.args.optim in ("adamw_torch_fused", "adamw_torch"):
        yield _Change("an 8-bit optimizer", "--optim adamw_8bit", {"optim": "adamw_8bit"})


def _lora(estimate: Estimate) -> Iterator[_Change]:
    if not hasattr(estimate.policy.model, "peft_config") and find_spec("peft"):
        config = peft().LoraConfig(**LoraSettings()._lora_options(changed_only=False))
        yield _Change("LoRA", "--use_peft", {"peft_config": config})


def _qlora(estimate: Estimate) -> Iterator[_Change]:
    if not estimate.policy.quantised_bytes:
        config = quantization_config(LoraSettings(load_in_4bit=True), "bfloat16" if estimate.args.bf16 else None)
        change = _Change("4-bit weights", "--load_in_4bit", {"quantization_config": config})
        yield next((it.with_also(change) for it in _lora(estimate)), change)


def _lengths(estimate: Estimate) -> Iterator[_Change]:
    name, longest = "max_completion_length", estimate.steps.new_tokens
    if not longest:
        name, longest = (
            "max_length",
            max(len(it) for batch in estimate.counts.largest.values() for it in batch.sequences),
        )
    for tokens in _halves(longest):
        yield _Change("shorter sequences", f"--{name} {tokens}", {name: tokens})


def _halves(tokens: int) -> list[int]:
    """List the powers of two below a number, from the greatest."""
    return [it for bits in reversed(range((tokens - 1).bit_length())) if (it := 1 << bits) >= _SHORTEST]


@contextmanager
def _quietly() -> Iterator[None]:
    """Drop the messages of every library, since they would be about runs that the user has not asked for."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
