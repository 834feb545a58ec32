"""`truestep plan`: what a run would take, and whether it fits."""

import dataclasses
import json
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import TYPE_CHECKING

from truestep.cli.job import Job
from truestep.cli.methods import METHODS
from truestep.config.values import setting
from truestep.distributed.launch import current_launch
from truestep.errors import InputError

if TYPE_CHECKING:
    from truestep.planning.plan import Plan


@dataclass
class Planning:
    job: Job
    device: str | None = setting(None, "A GPU to plan for, such as h100, or its size, such as 24GB. Unset: this one.")
    json: bool = setting(False, "Print the plan as JSON, and nothing else.")

    def run(self) -> int:
        if current_launch().size > 1:
            raise InputError("`truestep plan` runs in one process. Start it without a launcher, with --nproc_per_node.")
        started = time.perf_counter()
        from truestep.cli.inputs import check_limits

        check_limits(job := self.job)
        from truestep.cli.train import trainer_arguments
        from truestep.planning.plan import plan_of
        from truestep.planning.setup import Setup
        from truestep.tracking.console import show_messages

        show_messages()
        with redirect_stdout(sys.stderr):  # for what a reward function prints
            setup = Setup(METHODS[job.command].trainer, job.model, job.settings, trainer_arguments(job), job.processes)
            plan = plan_of(setup, self.device, seconds_so_far=time.perf_counter() - started)
        print(json.dumps(dataclasses.asdict(plan)) if self.json else "\n".join(_lines(plan)))
        return 0


def _lines(plan: "Plan") -> Iterator[str]:
    def row(label: str, value: str, remark: str = "") -> str:
        return f"{label:<30}{value:>14}  {remark}".rstrip()

    spread, each = (f", over {plan.processes} processes", " each") if plan.processes > 1 else ("", "")
    yield row("Steps", f"{plan.steps:,}", f"of {plan.step_size:,} examples{spread}")
    yield row("Tokens", f"{plan.tokens:,}", "" if plan.tokens_are == "exact" else plan.tokens_are)
    yield row("  after sharing", f"{plan.tokens_after_sharing:,}", f"{plan.tokens_after_sharing / plan.tokens:.0%}")
    yield row(
        "  in the largest micro-batch", f"{plan.largest_micro_batch:,}", "with checkpointing" * plan.checkpointing
    )
    verdict = "fits" if plan.fits else "does not fit"
    yield row(
        f"Peak memory{each}", _size(plan.peak_bytes), f"{verdict}: {plan.device} has {_size(plan.usable_bytes)} to use"
    )
    yield from (row(f"  {name}", _size(it)) for name, it in plan.bytes_by_part.items())
    if plan.seconds is not None:
        yield row("Time", _duration(plan.seconds))
        yield from (row(f"  {name}", _duration(it)) for name, it in plan.seconds_by_part.items())
    if plan.advice:
        yield "\nIt would fit with any one of these:"
        yield from (f"{_size(it.peak_bytes):>10}  {it.change}: {it.flags}" for it in plan.advice)
    elif not plan.fits:
        yield "\nNo change that was tried makes it fit. Try a smaller model, a larger device or more of them."
    if plan.notes:
        yield ""
        yield from plan.notes


def _size(count: int) -> str:
    return f"{count / 1e9:,.{1 if count >= 1e10 else 2}f} GB"


def _duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{seconds:.0f} s" if seconds < 120 else f"{hours} h {minutes:02} min" if hours else f"{minutes} min"
