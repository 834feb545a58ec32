"""Makes the plan of a run."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from truestep.distributed.launch import planning_for
from truestep.planning.advice import Advice, advice_for
from truestep.planning.devices import device_for, process_bytes
from truestep.planning.estimate import Estimate
from truestep.planning.setup import Setup
from truestep.planning.trial import Trial

_MOST_EXAMPLES = 100_000


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Its fields are the keys of `truestep plan --json`, and docs/planning.md describes them."""

    steps: int
    step_size: int
    processes: int
    tokens: int
    tokens_after_sharing: int
    tokens_are: Literal["exact", "at most", "estimated"]
    layout: str
    largest_micro_batch: int
    checkpointing: bool
    device: str
    usable_bytes: int
    peak_bytes: int
    bytes_by_part: dict[str, int]
    fits: bool
    advice: list[Advice]
    seconds: float | None
    seconds_by_part: dict[str, float]
    notes: list[str]


def plan_of(setup: Setup, device: str | None = None, *, is_timed: bool = True, seconds_so_far: float = 0) -> Plan:
    """Plan a run for the device here, or for the GPU that `device` names. Only the trial of time reads weights.

    Args:
        setup: The run.
        device: A GPU's name, or its size, such as `24GB`.
        is_timed: Whether to make the trial, where it can be made.
        seconds_so_far: What the process has spent on starting, as the run's would.

    Example:
        plan_of(Setup(SFTTrainer, "a/folder", SFTConfig(), {"train_dataset": rows}), is_timed=False).peak_bytes
    """
    with tempfile.TemporaryDirectory(prefix="truestep-") as folder, planning_for(setup.processes):
        started, setup = time.perf_counter(), _without_a_trace(setup, folder)
        estimate = Estimate(setup, device_for(device, setup.args, setup.processes), _MOST_EXAMPLES)
        estimate.policy  # noqa: B018  (which imports the family's code, as the run would)
        estimate.process_bytes, seconds_so_far = process_bytes(), seconds_so_far + time.perf_counter() - started
        seconds, why_not = {}, _why_no_trial(estimate) if is_timed else "no trial was asked for"
        if not why_not:
            trial = Trial(estimate, Path(folder))
            estimate, seconds = trial.estimate, trial.seconds()
            seconds["start-up"] += seconds_so_far
        counts, is_sampled = estimate.counts, bool(estimate.steps.new_tokens)
        return Plan(
            steps=estimate.schedule.total_steps,
            step_size=setup.step_size,
            processes=setup.processes,
            tokens=round(counts.tokens),
            tokens_after_sharing=round(counts.computed),
            tokens_are="estimated" if not counts.is_whole else "at most" if is_sampled else "exact",
            layout=estimate.splitter.planner.layout,
            largest_micro_batch=max(it.size for it in counts.largest.values()),
            checkpointing=estimate.is_checkpointing,
            device=estimate.device.name,
            usable_bytes=estimate.device.usable_bytes,
            peak_bytes=estimate.peak_bytes,
            bytes_by_part={name: round(it) for name, it in estimate.parts.items()},
            fits=estimate.fits,
            advice=[] if estimate.fits else advice_for(estimate),
            seconds=round(sum(seconds.values()), 2) if seconds else None,
            seconds_by_part={name: round(it, 2) for name, it in seconds.items()},
            notes=list(_notes(estimate, why_not)),
        )


def _without_a_trace(setup: Setup, folder: str) -> Setup:
    """Keep the trainer from the run's folder, its trackers and the Hub."""
    return setup.changed(output_dir=folder, use_wandb=False, report_to=None, wandb_init_kwargs=None, push_to_hub=False)


def _why_no_trial(estimate: Estimate) -> str | None:
    device, setup = estimate.device, estimate.setup
    if not device.is_present:
        return "that GPU is not in this machine"
    if device.count and device.count < setup.processes:
        return f"this machine has {device.count} of the {setup.processes} GPUs"
    if not estimate.fits:
        return "the run does not fit here"
    if setup.shards > 1 and not replace(estimate, setup=replace(setup, processes=1)).fits:
        return "the trial runs in one process, which the model does not fit"
    return None


def _notes(estimate: Estimate, why_no_trial: str | None) -> Iterator[str]:
    if why_no_trial:
        yield f"No time is given, and no weights were loaded: {why_no_trial}."
        layout = estimate.splitter.planner.layout
        yield f"The {layout} layout is assumed. A run checks that on the weights, and may share fewer tokens."
    elif estimate.setup.processes > 1:
        yield "The trial ran in one process, so the time leaves out what the processes spend on exchanging data."
    if tokens := estimate.steps.new_tokens:
        yield f"Tokens and memory are for completions that all run to their limit of {tokens:,} tokens."
    if not estimate.counts.is_whole:
        yield "Tokens and memory are from a sample of the steps."
    if not estimate.policy.growth:
        yield "This model's code does not run without weights, so its activations are guessed from its layers' sizes."
    if (images := estimate.task.lm.tokenising.images) and images.is_used:
        yield "The vision tower's activations are not counted."
    if estimate.args.resume_from_checkpoint:
        yield "This is the whole run from its first step, whatever resume_from_checkpoint would skip."
