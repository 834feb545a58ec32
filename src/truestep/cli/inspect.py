"""`truestep inspect`: exactly what a run would train, with no weights loaded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from truestep.cli.job import Job
from truestep.config.values import setting
from truestep.errors import InputError


@dataclass
class Inspect:
    job_for: Callable[[str], Job]
    """The job that a command would make of the same flags."""
    method: str | None
    json: bool = setting(False, "Print each example's tokens and mask as a line of JSON, and nothing else.")
    examples: int = setting(3, "How many examples to show.", least=0)

    def run(self) -> int:
        from truestep.cli.inputs import first_rows, read_inputs
        from truestep.data.formats.columns import holds_pairs
        from truestep.data.formats.unanswered import holds_prompts
        from truestep.tracking.console import show_messages

        show_messages()
        job = self.job_for(self.method or "sft")
        train_rows, eval_rows = read_inputs(job)
        train_rows = first_rows(train_rows) if train_rows.is_stream else train_rows
        if self.method is None and "label" in job.settings._columns:
            job = self.job_for("kto")
        elif self.method is None and holds_pairs(train_rows, job.settings._columns):
            job = self.job_for("dpo")
        elif self.method is None and holds_prompts(train_rows, job.settings._columns):
            job = self.job_for("grpo")
        from truestep.cli.inspection import inspect  # only now, so that a mistake above does not wait for torch

        inspect(job, train_rows, eval_rows, self.examples, as_json=self.json)
        return 0


def method_of(names: set[str], takes: Mapping[str, set[str]]) -> str | None:
    """Name the first method that `takes` all the given settings, or None if the rows must tell SFT from DPO."""
    fitting = [method for method, its in takes.items() if names <= its]
    if fitting:
        return None if {"sft", "dpo"} <= set(fitting) else fitting[0]
    nearest = max(takes, key=lambda method: len(names & takes[method]))
    stray = min(names - takes[nearest])
    owner = next(method for method, its in takes.items() if stray in its)
    own = min(names & takes[nearest] - takes[owner])
    raise InputError(f"--{own} is a setting of {nearest}, and --{stray} one of {owner}. Give those of one.")
