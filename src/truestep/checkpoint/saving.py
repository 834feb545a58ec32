"""Writes a run's models. Files are staged and then moved into place, and another run's are replaced only if asked."""

import filecmp
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from truestep.checkpoint.finding import REPLACED, checkpoints_in, run_of, serial_of
from truestep.checkpoint.manifest import sync
from truestep.checkpoint.model_files import MODEL_FILE, base_of_adapter, superseded
from truestep.errors import InputError, TruestepError, first_few, one_line

STAGING = ".staging-"

Writer = Callable[[Path], object]


class Saver:
    """Saves into a run's folder, and remembers what this run wrote, which it may replace and prune."""

    def __init__(self, folder: Path, *, may_overwrite: bool) -> None:
        self.folder = folder
        self.may_overwrite = may_overwrite
        self._own_folders: set[Path] = set()
        self._own_checkpoints: list[Path] = []
        self._replaceable: list[Path] = []

    def check_writable(self) -> None:
        nearest = next(path for path in (self.folder, *self.folder.absolute().parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"output_dir: {nearest} is not a folder that can be written to.")

    def check_folder(self) -> None:
        """Raise now what would otherwise be raised after training."""
        self.check_writable()
        earlier = [*checkpoints_in(self.folder), *self._foreign_model_files(self.folder)]
        if earlier and not self.may_overwrite:
            raise InputError(
                f"output_dir {self.folder} holds an earlier run ({first_few([path.name for path in earlier], ', ')}). "
                "Choose another output_dir, or set resume_from_checkpoint or overwrite_output_dir."
            )

    def holds_run(self, run_id: str) -> bool:
        return run_id in map(run_of, checkpoints_in(self.folder))

    def adopt(self, run_id: str) -> None:
        """Take over what a run wrote before it was stopped, including checkpoints that are damaged."""
        self._own_folders.add(self.folder.resolve())
        runs = {path: run_of(path) for path in checkpoints_in(self.folder)}
        self._own_checkpoints = sorted((path for path in runs if runs[path] == run_id), key=serial_of)
        self._replaceable = [path for path in runs if runs[path] is None]

    def clear_leftovers(self) -> None:
        """Delete what killed saves have left. Only the job that has locked the folder may call it."""
        patterns = f"{STAGING}*", f"reference/*/{STAGING}*", f"{REPLACED}*"
        for path in [path for pattern in patterns for path in self.folder.glob(pattern)]:
            is_last_copy = path.name.startswith(REPLACED) and not path.with_name(path.name[len(REPLACED) :]).exists()
            if not is_last_copy:
                shutil.rmtree(path, ignore_errors=True)

    def save_model(self, folder: Path, write: Writer) -> None:
        with _staged(folder, write) as staged:
            foreign = [] if self.may_overwrite else self._foreign_model_files(folder)
            # A script may have saved this very model there itself.
            if not all((staged / it.name).exists() and filecmp.cmp(it, staged / it.name, False) for it in foreign):
                # Refusing outright would cost the user the model that was just trained.
                refuge = next(path for number in count(1) if not (path := folder / f"unsaved-{number}").exists())
                staged.rename(refuge)
                raise InputError(
                    f"{folder} holds an earlier run's weights, so this model was saved to {refuge} instead. "
                    "Set overwrite_output_dir=True to replace them."
                )
            stale = _superseded(folder, staged)
            for path in staged.iterdir():
                if path.is_dir():
                    shutil.rmtree(folder / path.name, ignore_errors=True)
                path.replace(folder / path.name)
            for path in stale:  # `from_pretrained` could prefer them to the new files
                path.unlink()
        if not foreign:  # which, though equal, may be the model that this one was loaded from
            self._own_folders.add(folder.resolve())

    @property
    def next_serial(self) -> int:
        return 1 + max(map(serial_of, checkpoints_in(self.folder)), default=0)

    def copy_in(self, checkpoint: Path) -> Path:
        """Copy in one of this run's checkpoints, from the folder that the run was resumed from."""
        if (own := self.folder / checkpoint.name).resolve() != checkpoint.resolve() and not own.exists():
            with _staged(self.folder, lambda staged: shutil.copytree(checkpoint, staged, dirs_exist_ok=True)) as staged:
                staged.rename(own)
            self._own_checkpoints.insert(0, own)
        return own

    def commit_checkpoint(self, staged: Path, step: int, total_limit: int | None, best: str | None) -> None:
        """Move a staged checkpoint into place, and prune the oldest, but never this one or the best."""
        checkpoint = self.checkpoint_at(step)
        replaced = checkpoint.with_name(REPLACED + checkpoint.name)
        sync(*staged.rglob("*"), staged)
        if checkpoint.exists():
            if not (self.may_overwrite or checkpoint in (*self._own_checkpoints, *self._replaceable)):
                raise InputError(f"{checkpoint} is another run's. Move it away, or set overwrite_output_dir=True.")
            checkpoint.rename(replaced)
        staged.rename(checkpoint)
        sync(self.folder)
        self._own_checkpoints = [*(path for path in self._own_checkpoints if path != checkpoint), checkpoint]
        surplus = max(0, len(self._own_checkpoints) - total_limit) if total_limit else 0
        pruned = [path for path in self._own_checkpoints[:-1] if path.resolve() != Path(best or "").resolve()][:surplus]
        self._own_checkpoints = [path for path in self._own_checkpoints if path not in pruned]
        for path in filter(Path.exists, [replaced, *pruned]):
            with staging(self.folder) as bin:  # so that a kill leaves no half of a checkpoint under its name
                path.rename(bin / path.name)

    def checkpoint_at(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    def earlier_checkpoints(self) -> list[str]:
        known = self._own_checkpoints + self._replaceable
        return [path.name for path in checkpoints_in(self.folder) if path not in known]

    def _foreign_model_files(self, folder: Path) -> list[Path]:
        return [] if folder.resolve() in self._own_folders else _entries(folder, MODEL_FILE)


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    with _staged(path.parent, lambda staged: save_file(contiguous, staged / path.name)) as staged:
        (staged / path.name).replace(path)


def _superseded(folder: Path, staged: Path) -> list[Path]:
    base = base_of_adapter(staged)
    holds_the_base = bool(base and Path(base).resolve() == folder.resolve())
    present, new = ([path.name for path in it.iterdir()] for it in (folder, staged))
    return [folder / name for name in superseded(present, new, holds_the_base=holds_the_base)]


def _entries(folder: Path, name: re.Pattern[str]) -> list[Path]:
    return sorted(path for path in folder.iterdir() if name.fullmatch(path.name)) if folder.is_dir() else []


@contextmanager
def explaining_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The writers of safetensors and tokenizers are in Rust, which words an OSError so.
        if not (isinstance(error, OSError | SafetensorError) or "(os error" in str(error)):
            raise
        raise TruestepError(
            f"The model could not be saved in {folder}: {one_line(error)}. What was saved there before is whole."
        ) from error


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Make an empty folder on the same file system as `folder`, so that moving out of it is atomic."""
    (staged := folder / f"{STAGING}{secrets.token_hex(6)}").mkdir(parents=True)
    try:
        yield staged
    finally:
        shutil.rmtree(staged, ignore_errors=True)


@contextmanager
def _staged(folder: Path, write: Writer) -> Iterator[Path]:
    with explaining_failure(folder), staging(folder) as staged:
        write(staged)
        sync(*staged.rglob("*"))
        yield staged
        sync(folder)
