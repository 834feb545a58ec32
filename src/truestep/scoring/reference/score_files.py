"""Per-token scores on disk: a folder of files that are only appended to, each by one writer.

So jobs can share a folder without locks, also over a network, and a job that is killed loses one record at most.
A record is a sequence's key (16 bytes), the size and the CRC-32 of the rest, and little-endian float32 scores.
"""

import hashlib
import logging
import secrets
import struct
import zlib
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from truestep.data.examples import TokenSequence

log = logging.getLogger(__name__)

Scores = dict[bytes, NDArray[np.float32]]
_HEADER = struct.Struct("<16sII")


def key_of(sequence: TokenSequence) -> bytes:
    content = sequence.ids.astype("<i4").tobytes() + sequence.trained.tobytes() + sequence.image_keys
    return hashlib.blake2b(content, digest_size=16).digest()


class ScoreFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._own_file: Path | None = folder / f"{secrets.token_hex(8)}.scores"

    def read(self, wanted: Container[bytes] | None = None) -> Scores:
        """Read the wanted scores, or all. What is damaged is left out, and so computed again."""
        found: Scores = {}
        for path in sorted(self._folder.glob("*.scores")):
            with suppress(OSError):
                found |= {key: scores for key, scores in _records(path) if wanted is None or key in wanted}
        return found

    def add(self, scores: Mapping[bytes, NDArray[np.float32]]) -> None:
        contents = {key: values.astype("<f4").tobytes() for key, values in scores.items() if np.isfinite(values).all()}
        if not contents or self._own_file is None:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with self._own_file.open("ab") as file:
                file.writelines(_HEADER.pack(key, len(it), zlib.crc32(key + it)) + it for key, it in contents.items())
        except OSError as error:
            self._own_file = None
            log.warning(f"The reference's scores cannot be kept in {self._folder} ({error.strerror}).")


def _records(path: Path) -> Iterator[tuple[bytes, NDArray[np.float32]]]:
    left = path.stat().st_size
    with path.open("rb") as file:
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            key, size, checksum = _HEADER.unpack(header)
            if (left := left - _HEADER.size - size) < 0:
                return
            if zlib.crc32(key + (content := file.read(size))) == checksum:
                yield key, np.frombuffer(content, "<f4")
