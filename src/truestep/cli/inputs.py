"""The datasets that a command names."""

from typing import Any

from truestep.cli.options import Job


def read_inputs(job: Job) -> tuple[Any, Any]:
    """The rows to train on, and any to evaluate on. Files are found here, and read when they are tokenised."""
    # Imported late, so that help and mistakes in flags do not wait for NumPy.
    from truestep.data.holdout import hold_out
    from truestep.data.tables import Reading, read_table

    settings = job.settings
    expected = (*settings._columns.values(), getattr(settings, "dataset_text_field", "text"))

    def table(source: Any, flag: str, split: str | None, *defaults: str, is_data: bool) -> Any:
        hub = (job.dataset_config, job.dataset_streaming) if is_data else (None, False)
        return read_table(source, flag, Reading(settings.encoding, expected, split, defaults, *hub))

    train_rows = table(job.data, "--data", job.dataset_train_split, "train", is_data=True)
    if job.eval_fraction:
        return hold_out(train_rows, job.eval_fraction, settings._order_seed)
    if not (job.eval_data or job.dataset_test_split):
        return train_rows, None
    source = job.eval_data or job.data
    eval_rows = table(source, "--eval_data", job.dataset_test_split, "test", "validation", is_data=source == job.data)
    return train_rows, eval_rows
