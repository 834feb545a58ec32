"""`prompts.npz`: a hash of each prompt that a run trained on or held out, by which `truestep eval` knows its rows."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

log = logging.getLogger(__name__)

FILE = "prompts.npz"
Keys = NDArray[np.int64]
NO_KEYS: Keys = np.empty(0, dtype=np.int64)


class SeenPrompts(NamedTuple):
    """Values of `prompt_key`, which therefore must stay what they are."""

    trained: Keys
    held_out: Keys = NO_KEYS
    """By `--eval_fraction`."""

    @staticmethod
    def read(folder: Path, run_id: object) -> "SeenPrompts | None":
        """Return None if the file is missing, damaged or another run's."""
        with suppress(OSError, ValueError, KeyError, EOFError, TypeError, BadZipFile), np.load(folder / FILE) as stored:
            if stored["run_id"].item() == run_id:
                return SeenPrompts(stored["trained"], stored["held_out"])
        return None

    def write(self, folder: Path, run_id: str) -> None:
        """Store the keys. A run that is resumed on other data keeps those that it has trained on."""
        trained, held_out = self
        if earlier := SeenPrompts.read(folder, run_id):
            if not all(np.isin(now, then).all() for now, then in zip(self, earlier, strict=True)):
                held_out = np.setdiff1d(held_out, earlier.trained)
            trained = np.concatenate([earlier.trained, trained])
        try:
            with (new := folder / f".{FILE}.new").open("wb") as file:
                np.savez(file, run_id=run_id, trained=np.unique(trained), held_out=np.unique(held_out))
            new.replace(folder / FILE)
        except OSError as error:  # which is not worth a run
            log.info(f"{folder / FILE} cannot be written ({error.strerror}), so `truestep eval` cannot mark its rows.")
