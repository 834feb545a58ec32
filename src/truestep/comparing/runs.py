"""What the run that trained a model has recorded."""

import logging
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from itertools import takewhile
from pathlib import Path
from typing import Any

from truestep import rewards
from truestep.checkpoint.finding import checkpoints_in, newest_first, run_of
from truestep.checkpoint.manifest import Damaged, verified
from truestep.checkpoint.model_files import MODEL_FILE
from truestep.data.seen_prompts import SeenPrompts
from truestep.errors import InputError
from truestep.tracking.report import read_record

log = logging.getLogger(__name__)

_BUILT_IN = re.compile(rf"({'|'.join(rewards.__all__)})(\(.*\))?", re.DOTALL)


def with_weights(name: str, flag: str) -> str:
    """Name a model, or the last checkpoint that verifies of a run that was stopped before it saved one."""
    folder = Path(name).expanduser()
    if not checkpoints_in(folder) or any(map(MODEL_FILE.fullmatch, os.listdir(folder))):
        return name
    for path in newest_first(folder):
        try:
            if (path / "manifest.json").exists():  # transformers' checkpoints have none
                verified(path)
        except Damaged as fault:
            log.warning(f"Passing over {path}: {fault}.")
        else:
            log.info(f"{name} holds no final model, so its last checkpoint is used: {path}.")
            return str(path)
    raise InputError(f"{flag}: the folder {folder} holds no model, and its checkpoints are damaged.")


@dataclass(frozen=True)
class PastRun:
    folder: Path
    record: dict[str, Any]
    """Its `run.json`."""

    @staticmethod
    def of(model: str) -> "PastRun | None":
        """Find the run in a model's folder, or around a checkpoint."""
        folder = Path(model).expanduser()
        with suppress(InputError):
            return PastRun(folder, read_record(folder))
        with suppress(InputError):
            if folder.is_dir() and (run_id := run_of(folder)):
                around = folder.parent if folder.name.startswith("checkpoint-") else folder.resolve().parent
                if (record := read_record(around)).get("run_id") == run_id:
                    return PastRun(around, record)
        return None

    @property
    def settings(self) -> dict[str, Any]:
        """Those that it did not leave at their defaults."""
        return {name: it for name, it in self.record["settings"].items() if name in self.record.get("changed", ())}

    @property
    def method(self) -> str:
        """Tell how it read its rows, by its settings, since a subclass of a trainer may have any name."""
        marks = {"num_generations": "grpo", "desirable_weight": "kto", "center_rewards_coefficient": "reward"}
        marks |= {"dataset_text_field": "sft", "max_prompt_length": "dpo"}
        return next((method for name, method in marks.items() if name in self.record["settings"]), "sft")

    @property
    def train_summary(self) -> dict[str, Any]:
        return self.record.get("data", {}).get("train", {})

    @property
    def day(self) -> date | None:
        """The date that its chat template printed."""
        with suppress(KeyError, TypeError, ValueError):
            return date.fromisoformat(self.record["template_date"])
        return None

    @property
    def built_in_rewards(self) -> list[str]:
        """Its command's rewards, if all are built in. Code that a `run.json` names is never run."""
        named = self.flag("reward_funcs")
        is_all = len(named) == len(self.record.get("reward_funcs", ()))
        return named if is_all and all(map(_BUILT_IN.fullmatch, named)) else []

    def flag(self, name: str) -> list[str]:
        """List the values that its command gave a flag."""
        words = []
        with suppress(ValueError):
            for word in shlex.split(str(self.record.get("command", ""))):
                flag, equals, value = word.partition("=")
                words += [f"--{flag[2:].replace('-', '_')}", *[value] * bool(equals)] if word[:2] == "--" else [word]
        starts = (at + 1 for at, word in enumerate(words) if word == f"--{name}")
        return [it for start in starts for it in takewhile(lambda word: word[:2] != "--", words[start:])]

    def seen(self) -> SeenPrompts | None:
        return SeenPrompts.read(self.folder, self.record.get("run_id"))

    def lineage(self) -> Iterator["PastRun"]:
        """Yield this run, the one whose model it started from, and so on."""
        run: PastRun | None = self
        met = set()
        while run and (folder := run.folder.resolve()) not in met:
            met.add(folder)
            yield run
            # Where it went on with an adapter, the record names only the base.
            name = (run.flag("model") or [run.record.get("model", {}).get("name")])[-1]
            run = PastRun.of(name) if name else None
