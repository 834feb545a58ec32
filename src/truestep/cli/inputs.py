"""The datasets that a command names."""

from typing import Any

from truestep.cli.options import Job


def read_inputs(job: Job) -> tuple[Any, Any]:
    """The rows to train on, and any to evaluate on."""
    # Imported late, so that help and mistakes in flags do not wait for NumPy.
    from truestep.data.holdout import hold_out
    from truestep.data.rows import read_table

    train_rows = read_table(job.data, "--data")
    if job.eval_fraction:
        return hold_out(train_rows, job.eval_fraction, job.settings._order_seed)
    return train_rows, read_table(job.eval_data, "--eval_data") if job.eval_data else None
