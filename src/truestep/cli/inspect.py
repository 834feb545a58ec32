"""`truestep inspect`: exactly what a run would train, with no weights loaded."""

from collections.abc import Callable
from dataclasses import dataclass

from truestep.cli.job import Job
from truestep.config.values import setting
from truestep.errors import InputError


@dataclass
class Inspect:
    job_for: Callable[[str], Job]
    """The job that `sft` or `dpo` would make of the same flags."""
    method: str | None
    json: bool = setting(False, "Print each example's tokens and mask as a line of JSON, and nothing else.")
    examples: int = setting(3, "How many examples to show.", least=0)

    def run(self) -> int:
        from truestep.cli.inputs import first_rows, read_inputs
        from truestep.data.formats.columns import holds_pairs
        from truestep.tracking.console import show_messages

        show_messages()
        job = self.job_for(self.method or "sft")
        train_rows, eval_rows = read_inputs(job)
        if self.method is None and holds_pairs(train_rows, job.settings._columns):
            job = self.job_for("dpo")
        from truestep.cli.inspection import inspect  # only now, so that a mistake above does not wait for torch

        train_rows = first_rows(train_rows) if train_rows.is_stream else train_rows
        inspect(job, train_rows, eval_rows, self.examples, as_json=self.json)
        return 0


def method_of(names: set[str], only_sft: set[str], only_dpo: set[str]) -> str | None:
    """Name the method that the given settings belong to, if they tell."""
    sft, dpo = sorted(names & only_sft), sorted(names & only_dpo)
    if sft and dpo:
        raise InputError(f"--{sft[0]} is a setting of sft, and --{dpo[0]} one of dpo. Give those of one.")
    return "sft" if sft else "dpo" if dpo else None
