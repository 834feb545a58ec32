"""The datasets that a command names."""

import os
from dataclasses import replace
from itertools import islice

from truestep.cli.job import Job
from truestep.compat.mixtures import read_mixture
from truestep.data.formats.columns import ROWS_EXAMINED
from truestep.data.reading import finding
from truestep.data.reading.files import DataFile
from truestep.data.reading.tables import Part, Reading, Table, has_splits, read_table
from truestep.errors import InputError, LimitError

_SMALL_FILE = 2_000_000


def read_inputs(job: Job) -> tuple[Table, Table | None]:
    """Return the rows to train on, and any to evaluate on. Files are found here, and read when they are tokenised."""
    settings = job.settings
    expected = (*settings._columns.values(), getattr(settings, "dataset_text_field", "text"))

    def table(source: str | list[str], flag: str, split: str | None, *defaults: str, is_data: bool) -> Table:
        hub = (job.dataset_config, job.dataset_streaming) if is_data else (None, False)
        return read_table(source, flag, Reading(settings.encoding, expected, split, defaults, *hub))

    train_split, test_split = job.dataset_train_split, job.dataset_test_split
    needs_eval_rows = settings.eval_strategy != "no" and not (job.eval_data or job.eval_fraction)
    if job.mixture.datasets:
        train_rows, held_out = read_mixture(job.mixture, Reading(settings.encoding, expected))
        if held_out:
            return train_rows, held_out
    else:
        if isinstance(job.data, str) and has_splits(job.data):  # as TRL's scripts take them
            train_split, test_split = train_split or "train", test_split or ("test" if needs_eval_rows else None)
        elif test_split and not job.eval_data:  # or else a folder's test files would be trained on too
            train_split = train_split or "train"
        train_rows = table(job.data, "--data", train_split, "train", is_data=True)
    if job.eval_fraction:
        from truestep.data.holdout import hold_out  # late, so that `check_limits` does not wait for transformers

        return hold_out(train_rows, job.eval_fraction, settings._order_seed)
    if not (job.eval_data or (job.data and test_split)):
        return train_rows, None
    source = job.eval_data or job.data
    eval_rows = table(source, "--eval_data", test_split, "test", "validation", is_data=source == job.data)
    return train_rows, eval_rows


def first_rows(stream: Table) -> Table:
    """Take a stream's first rows, as a table that is no stream."""
    parts, count = [], 0
    for part in stream.parts:
        if isinstance(part.source, DataFile):
            start = part.span.start if part.span else 0
            size = sum(1 for _ in islice(part.records(), ROWS_EXAMINED - count))
            parts.append(replace(part, span=range(start, start + size)))
        else:
            rows = list(islice(part.source, ROWS_EXAMINED - count))
            parts.append(Part(part.name, rows, columns=part.columns))
            size = len(rows)
        if (count := count + size) == ROWS_EXAMINED:
            break
    return Table(f"{stream.name} (the first {count:,} rows)", parts)


def check_limits(job: Job) -> None:
    """Refuse a small file that stands for too much, before importing torch takes its time and memory.

    Any other mistake, and any note, comes again once the trackers and the log are open.
    """
    names = [name for it in (job.data, job.eval_data or []) for name in ([it] if isinstance(it, str) else it)]
    finding.log.disabled = True
    try:
        for name in [*names, *(entry.path for entry in job.mixture.datasets or ())]:
            path = os.path.expanduser(name.partition("#")[0])
            if os.path.isfile(path) and os.path.getsize(path) < _SMALL_FILE:
                next(read_table(name, "--data", Reading(job.settings.encoding)).parts[0].records(), None)
    except LimitError:
        raise
    except InputError:
        pass
    finally:
        finding.log.disabled = False
