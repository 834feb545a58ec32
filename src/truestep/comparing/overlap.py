"""Which rows a model was trained on, and which its run held out."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter

import numpy as np

from truestep.comparing.rows import Row
from truestep.comparing.runs import PastRun
from truestep.data.encoding.preparation import prompt_key
from truestep.data.formats.columns import Read
from truestep.data.holdout import hold_out
from truestep.data.reading.tables import Reading, Table, read_table
from truestep.data.rows import row_count
from truestep.data.seen_prompts import NO_KEYS, Keys, SeenPrompts
from truestep.data.sets import Use
from truestep.errors import InputError, first_few
from truestep.tasks.sequences.tokenising import Tokenised

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _HeldOut:
    """Selects rows by their prompts, so that the file may have been sorted or added to since the run."""

    keys: Keys

    def __repr__(self) -> str:
        return f"held out: {hashlib.sha256(self.keys.tobytes()).hexdigest()}"

    def select(self, rows: Iterator[Read], table: Table, recogniser: object) -> Iterator[Read]:
        wanted, is_empty = set(self.keys.tolist()), True
        for _, group in groupby(rows, attrgetter("number")):
            reads = list(group)
            if (last := reads[-1].content) is not None and prompt_key(last) in wanted:
                is_empty = False
                yield from reads
        if is_empty:
            raise InputError(f"--held_out: none of the rows that the run held out is in {table.parts[0].name}.")


def held_out_of(table: Table, run: PastRun | None, seen: SeenPrompts | None) -> Table:
    if run is None:
        raise InputError("--held_out needs the run's folder, and --model has no run.json. Name it with --run_dir.")
    if seen is None:
        raise InputError(
            f"--held_out: {run.folder} has no record of its rows, and {table.name} is not its data as it was."
        )
    if not len(seen.held_out):
        raise InputError(f"--held_out: {run.folder} held no rows out. Only --eval_fraction does that.")
    return replace(table, name=f"{table.name} (held out)", side=_HeldOut(seen.held_out))


def recovered(run: PastRun, table: Table, tokenised: Callable[[Table, Use], Tokenised]) -> SeenPrompts | None:
    """Find the rows of a run that recorded none, in `table` or its command's files, by the digest of their tokens."""
    settings, files, fraction = run.record["settings"], run.flag("data"), run.flag("eval_fraction")
    seed = settings.get("seed", 0) if settings.get("data_seed") is None else settings["data_seed"]
    sources = [table, *([files] if files and all(map(os.path.isfile, files)) else [])]
    for source in sources if run.train_summary.get("fingerprint") else ():
        with suppress(ValueError):  # as an `InputError` is
            whole = read_table(source, "--data", Reading(settings.get("encoding")))
            kept, held = hold_out(whole, float(fraction[-1]), seed) if fraction else (whole, None)
            trained = tokenised(kept, "train")
            if (trained.summary or {})["fingerprint"] == run.train_summary["fingerprint"]:
                return SeenPrompts(trained.prompt_keys, tokenised(held, "eval").prompt_keys if held else NO_KEYS)
    return None


def trained_on(
    name: str, rows: Mapping[int, Row], runs: Sequence[tuple[PastRun, SeenPrompts | None]]
) -> dict[int, bool | None]:
    """Mark each row, by the model's run and those before it, and warn. None stands for a row that cannot be checked."""
    if not runs:
        log.info(f"It is not checked whether {name} was trained on these rows: it has no run.json.")
    is_checked = bool(runs) and all(seen for _, seen in runs)
    marks = {number: False if is_checked and row.key is not None else None for number, row in rows.items()}
    for run, seen in runs:
        if seen is None:
            log.warning(
                f"It could not be checked whether {run.folder} trained on these rows: it has no record of its own."
            )
            continue
        keys = set(np.setdiff1d(seen.trained, seen.held_out).tolist())
        if found := [row for row in rows.values() if row.key in keys]:
            marks |= {row.number: True for row in found}
            advice = " --held_out takes only the rows that it held out." * bool(
                len(seen.held_out) and run is runs[0][0]
            )
            log.warning(
                f"{name} was trained on {len(found):,} of the {row_count(len(rows))}, which flatters it: their prompts "
                f"are in the training data of {run.folder} ({first_few([it.origin for it in found], shown=3)}).{advice}"
            )
    if is_checked and (count := sum(it is None for it in marks.values())):
        log.warning(f"For {row_count(count)} with no prompt, it could not be checked whether {name} has seen them.")
    return marks
