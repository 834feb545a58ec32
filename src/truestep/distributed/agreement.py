"""Checks before step 1 that all ranks were given the same settings, models, data and folder."""

import hashlib
import secrets
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from truestep.distributed.base import Processes
from truestep.errors import InputError, first_few

_SECONDS_FOR_A_FILE_TO_SHOW = 5  # on a network file system


def require_same(processes: Processes, subject: str, facts: Mapping[str, object]) -> None:
    """Raise unless all ranks have the same facts. `subject` is what those describe, in the plural."""
    first, *others = processes.gather(f"a comparison of {subject}", dict(facts))
    for rank, theirs in enumerate(others, 1):
        if differences := [
            f"{name} is {first.get(name)!r:.80} on rank 0 and {theirs.get(name)!r:.80} on rank {rank}"
            for name in first | theirs
            if first.get(name) != theirs.get(name)
        ]:
            raise InputError(f"The processes were given different {subject}: {first_few(differences, shown=3)}.")


def require_shared_folder(processes: Processes, folder: Path) -> None:
    if processes.size == 1:
        return

    def write_marker() -> str:
        folder.mkdir(parents=True, exist_ok=True)
        (marker := folder / f".shared-{secrets.token_hex(8)}").touch()
        return marker.name

    name = processes.from_main("a check of output_dir", write_marker)
    try:
        sightings = processes.gather("a check of output_dir", _appears(folder / name))
    finally:
        if processes.is_main:
            (folder / name).unlink()
    if blind := [str(rank) for rank, has_seen in enumerate(sightings) if not has_seen]:
        raise InputError(
            f"output_dir must be one folder for all processes, but rank {first_few(blind, ', ')} cannot see what "
            f"rank 0 writes to {folder}. Choose a folder on a file system that all hosts share."
        )


def digest(value: object) -> str:
    """Hash the content of rows: text, numbers, arrays, images and containers of them. Other objects count by type."""
    hasher = hashlib.blake2b(digest_size=8)

    def add(part: object) -> None:
        if isinstance(part, torch.Tensor):
            part = part.detach().cpu().to_dense()
            part = (part.float() if part.dtype == torch.bfloat16 else part).numpy()
        if isinstance(part, Mapping):
            add(sorted(part.items(), key=lambda item: str(item[0])))
        elif isinstance(part, list | tuple) and not all(type(item) in (int, float, str) for item in part):
            for item in part:
                add(item)
        elif isinstance(part, list | tuple | str | bytes | int | float | None):
            hasher.update(ascii(part).encode())
        elif hasattr(part, "__array_interface__") and not (array := np.asarray(part)).dtype.hasobject:
            hasher.update(array.tobytes())
        else:
            hasher.update(type(part).__name__.encode())

    add(value)
    return hasher.hexdigest()


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + _SECONDS_FOR_A_FILE_TO_SHOW
    # Listing the folder refreshes what a network client remembers of it.
    while not any(path.parent.glob(path.name)) and time.monotonic() < deadline:
        time.sleep(0.2)
    return path.exists()
