"""`truestep inspect`: exactly what a run would train, with no weights loaded."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from truestep.config.values import setting
from truestep.errors import InputError


@dataclass
class Inspect:
    job_for: Callable[[str], Any]
    """The job that `sft` or `dpo` would make of the same flags."""
    method: str | None
    json: bool = setting(False, "Print each example's tokens and mask as a line of JSON, and nothing else.")
    examples: int = setting(3, "How many examples to show.", least=0)

    def run(self) -> int:
        from truestep.cli.inputs import read_inputs
        from truestep.tracking.console import show_messages

        show_messages()
        job = self.job_for(self.method or "sft")
        train_rows, eval_rows = read_inputs(job)
        if self.method is None and _holds_pairs(train_rows, job.settings._columns):
            job = self.job_for("dpo")

        import torch

        from truestep.cli.inspection import show
        from truestep.models.precision import Precision
        from truestep.tasks.dpo import tokenised_pairs
        from truestep.tasks.sequences.causal_lm import CausalLM
        from truestep.tasks.sft import tokenised_texts

        model = CausalLM(job.model, None, job.settings, Precision(torch.device("cpu")))
        prepare = partial(tokenised_pairs if job.command == "dpo" else tokenised_texts, model.tokenising, job.settings)
        train_rows = _first_rows(train_rows) if train_rows.is_stream else train_rows
        sets = {train_rows.name: prepare(train_rows, "--data", "train")}
        if eval_rows is not None:
            sets[f"{eval_rows.name} (eval)"] = prepare(eval_rows, "--eval_data", "eval")
        try:
            if self.json:
                _print_json(sets[train_rows.name])
            else:
                show(sets, job.command, model.tokenizer, self.examples)
            sys.stdout.flush()
        except BrokenPipeError:  # as under `head`, which has what it wanted
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def method_of(names: set[str], only_sft: set[str], only_dpo: set[str]) -> str | None:
    """The method that the given settings belong to, if they tell."""
    sft, dpo = sorted(names & only_sft), sorted(names & only_dpo)
    if sft and dpo:
        raise InputError(f"--{sft[0]} is a setting of sft, and --{dpo[0]} one of dpo. Give those of one.")
    return "sft" if sft else "dpo" if dpo else None


def _holds_pairs(table: Any, chosen: dict[str, str]) -> bool:
    from truestep.config.roles import ALIASES, normal
    from truestep.data.formats.columns import head_of

    if chosen.keys() & {"chosen", "rejected", "completion", "text"}:
        return bool(chosen.keys() & {"chosen", "rejected"})
    columns = {normal(name) for record in head_of(table.parts[0].records()) for name in record.fields}
    sides = [bool(columns & {*ALIASES[side], f"{side}_ids"}) for side in ("chosen", "rejected")]
    return all(sides) or (any(sides) and not columns & {*ALIASES["completion"], *ALIASES["messages"], "text"})


def _first_rows(stream: Any) -> Any:
    from itertools import islice

    from truestep.data.formats.columns import ROWS_EXAMINED
    from truestep.data.reading.tables import Part, Table

    rows = list(islice(stream.parts[0].source, ROWS_EXAMINED))
    return Table(f"{stream.name} (the first {len(rows):,} rows)", [Part(stream.name, rows)])


def _print_json(examples: Any) -> None:
    for index in range(examples.count):
        [example] = examples.fetch([index])
        # A sequence's first token is never trained, since nothing comes before it.
        sequences = [
            {"input_ids": it.ids.tolist(), "trained": [0, *it.trained[1:].astype(int).tolist()]}
            for it in example.sequences
        ]
        print(json.dumps({"row": example.row or None, "sequences": sequences}))
