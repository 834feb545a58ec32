"""A run's record: `run.json`, `metrics.jsonl` with each row on disk as soon as it is logged, and the report."""

import json
import logging
import math
import os
import platform
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from truestep.errors import InputError
from truestep.tracking.report import read_lines, write_report
from truestep.tracking.secrets import hidden
from truestep.urls import without_passwords

log = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_SECONDS_BETWEEN_REPORTS = 10
_STRETCHES = 8  # of a run, from each of which some groups are kept


class RunFiles:
    def __init__(self, folder: Path, *, writes: bool) -> None:
        self._folder, self._writes = folder, writes
        # Merely evaluating a model must not add to the record of the run that trained it.
        self._is_ours = not os.path.exists(folder / "metrics.jsonl")
        self._has_begun = self._has_failed = self._is_training = False
        self._next_reports = {"training": 0.0, "other": 0.0}
        """By the kind of row, so that an evaluation does not wait because a loss was logged just before it."""
        self._record: dict[str, Any] = {}
        self._groups: list[dict[str, Any]] = []
        self.run_id: str | None = None
        self.make_room: Callable[[], None] | None = None
        """Is called once a run is sure to begin, to set aside the files of the one before."""

    def begin(self, record: Mapping[str, Any], history: Sequence[Mapping[str, Any]], step: int) -> None:
        """Start the files. A resumed run has a `history` up to its `step`; what was logged after that is dropped."""
        if make_room := self.make_room:
            self.make_room = None
            make_room()
        self.run_id, self._is_ours, self._has_begun = record["run_id"], True, True
        notes, self._groups = (
            [it for it in read_lines(self._folder / name) if step and it["step"] <= step]
            for name in ("notes.jsonl", "groups.jsonl")
        )
        self._record = {"format_version": _FORMAT_VERSION}
        self.add_to_record(record)
        self._write("metrics.jsonl", "".join(map(_line, history)))
        self._write("notes.jsonl", "".join(map(_line, notes)))
        self._write_report("training")

    def add_to_record(self, facts: Mapping[str, Any]) -> None:
        """Add to `run.json`."""
        self._record |= hidden(facts)
        self._write("run.json", json.dumps(self._record, indent=2) + "\n")

    def append(self, row: Mapping[str, Any]) -> None:
        if self._is_ours:
            self._write("metrics.jsonl", _line(row), append=True)
            kind = "training" if "loss" in row else "other"
            if time.monotonic() > self._next_reports[kind] or (kind == "other" and not self._is_training):
                self._write_report(kind)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Write the report only now and then, and at the end: each time it reads the whole history."""
        self._is_training = True
        try:
            yield
        except BaseException:  # or else the summary's row follows
            self._write_report("other")
            raise
        finally:
            self._is_training = False

    def note(self, row: Mapping[str, Any]) -> None:
        """Add a row that only the report shows: speed, which differs from run to run, or samples."""
        if self._has_begun:
            self._write("notes.jsonl", _line(row), append=True)

    def keep_groups(self, excerpt: dict[str, Any], total_steps: int) -> None:
        """Keep, of training and of evaluation, the first excerpt and the last of each stretch of the run."""
        step, kind = excerpt["step"], excerpt["is_training"]
        alike = [it for it in self._groups if it.get("is_training") == kind]
        if alike and alike[-1]["step"] == step:
            return  # a second evaluation at one step is of something else, such as the best model
        first, *later = *alike, excerpt
        by_stretch = {(it["step"] - 1) * _STRETCHES // max(total_steps, step, 1): it for it in later}
        self._groups = [*(it for it in self._groups if it.get("is_training") != kind), first, *by_stretch.values()]

    def _write_report(self, kind: str) -> None:
        if self._writes and self._has_begun:
            started = time.monotonic()
            if self._groups or os.path.exists(self._folder / "groups.jsonl"):
                self._write("groups.jsonl", "".join(map(_line, self._groups)))
            with suppress(InputError):  # the files that it reads or writes have failed, which has been said
                write_report([self._folder], self._folder / "report.html")
            ended = time.monotonic()
            self._next_reports[kind] = ended + max(_SECONDS_BETWEEN_REPORTS, 200 * (ended - started))

    def _write(self, name: str, text: str, *, append: bool = False) -> None:
        """Append to a file, or replace it atomically. A failure is one warning, since a log is not worth a run."""
        if not self._writes:
            return
        path = self._folder / name
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if append:
                with path.open("a", encoding="utf-8") as file:
                    file.write(text)
            else:
                (new := path.with_name(f".{name}.new")).write_text(text, encoding="utf-8")
                new.replace(path)
        except OSError as error:
            if not self._has_failed:
                log.warning(f"{path} cannot be written ({error.strerror}); state.log_history has every row.")
            self._has_failed = True


@cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("truestep", "torch", "transformers", "tokenizers", "peft", "datasets", "bitsandbytes"):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def plain(value: object) -> Any:
    """Convert tensors and NumPy's values to Python's own."""
    if isinstance(value, Mapping):
        return {name: plain(part) for name, part in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def as_json(value: object) -> Any:
    """Convert any metric or option to what JSON can hold, which includes no NaN, with no password in its URLs."""
    if isinstance(value := plain(value), Mapping):
        return {without_passwords(str(name)): as_json(part) for name, part in value.items()}
    if isinstance(value, list | tuple | set):
        return [as_json(part) for part in (sorted(value, key=str) if isinstance(value, set) else value)]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, str | int | float | None):
        return without_passwords(value)
    # Some objects have an address in their `str`, which would make equal settings look different.
    text = getattr(value, "__qualname__", type(value).__name__) if " at 0x" in str(value) else str(value)
    return without_passwords(text)


def _line(row: Mapping[str, Any]) -> str:
    return json.dumps(as_json(row)) + "\n"
