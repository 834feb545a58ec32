"""Tokenised examples in a memory-mapped Arrow file, and the cache of such files."""

import atexit
import json
import logging
import mmap
import os
import secrets
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped, unused-ignore]
from numpy.typing import NDArray

from truestep.caches import cache_folder
from truestep.data.encoding.spilling import SpillingFile
from truestep.data.examples import Example, TokenSequence, sequences_of, weights_of
from truestep.data.images import Picture, PlacedImage
from truestep.errors import InputError, explaining

log = logging.getLogger(__name__)

_FOLDER = "tokens-v1"
_BATCH, _READS_BETWEEN_RELEASES = 256, 32
_KEPT_SECONDS = 30 * 24 * 3600
_SCHEMA = pa.schema(
    {
        "ids": pa.large_list(pa.int32()),
        "trained": pa.large_list(pa.uint8()),
        "weights": pa.large_binary(),  # a float32 for each token, or null
        "lengths": pa.large_list(pa.int32()),
        "origin": pa.large_binary(),
        "row": pa.int64(),
        "fields": pa.large_string(),  # JSON of an example's fields and members, or null
        "images": pa.large_string(),  # JSON of each sequence's images, or null
        "image_files": pa.large_list(pa.large_binary()),  # the bytes of those that have no file of their own
    }
)

Manifest = tuple[dict[str, Any], NDArray[np.int64]]
"""What is known about the examples, and the keys of their prompts."""


class Store(Sequence[Example]):
    """Examples in a file, each read when it is asked for. It pickles as its path."""

    def __init__(self, path: Path, names: Sequence[str], held: bytes | None = None) -> None:
        """Open the file, or else what it would have `held` had there been room.

        `names` are those of the table's parts, which may have had others when it was written.
        """
        self.path, self._names, self._held = path, names, held
        self.key = path.name.partition("-")[0]
        self._map, self._reads = None, 0
        if held is None:
            with explaining(f"The tokens in {path} cannot be read"), open(path, "rb") as file:
                try:
                    self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                except OSError:  # under a cap on addresses, what tokenising has freed may be all the room there is
                    held = file.read()
        self._reader = pa.ipc.open_file(pa.py_buffer(held or self._map))
        metadata = self._reader.get_batch_with_custom_metadata(self._reader.num_record_batches - 1).custom_metadata
        self.prompt_keys = np.frombuffer(metadata[b"prompt_keys"], dtype=np.int64)
        self._renamed = [it for it in zip(json.loads(metadata[b"names"]), names, strict=True) if it[0] != it[1]]
        self.facts: dict[str, Any] = json.loads(metadata[b"facts"])
        self._count = int(metadata[b"count"])

    def __reduce__(self) -> tuple[object, ...]:
        return Store, (self.path, self._names, self._held)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Example:  # type: ignore[override]  # no slices
        self._reads += 1
        if self._map and self._reads % _READS_BETWEEN_RELEASES == 0 and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)  # or the whole file would come to count as this process's memory
        number, place = divmod(range(self._count)[index], _BATCH)
        columns = [it[place] for it in self._reader.get_batch(number).columns]
        ids, trained, weights, lengths, origin, row, extra = columns[:7]
        images, files = columns[7:] or [pa.NA, pa.NA]  # an earlier release's file, which is found by its content
        ids, trained, lengths = (scalar.values.to_numpy() for scalar in (ids, trained, lengths))
        weights = np.frombuffer(weights.as_py(), dtype=np.float32) if weights.is_valid else None
        joined = TokenSequence(ids, trained, weights)
        sequences = [joined[start:end] for start, end in pairwise([0, *np.cumsum(lengths).tolist()])]
        for sequence, its in zip(sequences, json.loads(images.as_py()) if images.is_valid else (), strict=False):
            sequence.images = tuple(_placed(files.values, *it) for it in its)
        fields, members = json.loads(extra.as_py()) if extra.is_valid else ({}, ())
        origin = self.renamed(origin.as_py().decode(errors="surrogatepass"))
        return Example(tuple(sequences), origin, fields, row.as_py(), members)

    def renamed(self, place: str) -> str:
        """Give a stored origin the name that its table has now."""
        for old, new in self._renamed:
            if f"{old}, row " in place:
                return place.replace(f"{old}, row ", f"{new}, row ")
            if place.startswith(f"{old} "):
                return new + place.removeprefix(old)
        return place


def outline(examples: Sequence[Example]) -> Iterator[tuple[int, int]]:
    """Yield each example's row, and its number of sequences. A store's tokens are not read for this."""
    if not isinstance(examples, Store):
        yield from ((it.row, len(it.sequences)) for it in examples)
        return
    for batch in map(examples._reader.get_batch, range(examples._reader.num_record_batches)):
        yield from zip(batch["row"].to_pylist(), np.diff(batch["lengths"].offsets).tolist(), strict=True)


def find(key: str, names: Sequence[str], is_current: Callable[[dict[str, Any]], bool] = lambda _: True) -> Store | None:
    """Open the cached store of this key whose facts still hold.

    A file that does not match the checksum in its name is removed.
    """
    folders = [cache_folder() / _FOLDER, *([temporary_folder()] if temporary_folder.cache_info().currsize else [])]
    for path in (it for folder in folders for it in folder.glob(f"{key}-*.arrow")):
        with suppress(OSError, InputError, ValueError, KeyError, pa.ArrowException):
            if path.stem.endswith(_checksum(path)):
                if not is_current((found := Store(path, names)).facts):
                    continue
                with suppress(OSError):
                    os.utime(path)
                return found
            log.warning(f"The cached tokens in {path} are damaged, and are made again.")
            path.unlink()
    return None


def write(
    key: str | None, names: Sequence[str], examples: Iterable[Example], manifest: Callable[[], Manifest]
) -> Store:
    """Store examples under `key`, or else by content. The file appears whole or not at all, so jobs can share it."""
    folder = _writable_folder()
    count, remaining = 0, iter(examples)
    with SpillingFile(folder / f"{secrets.token_hex(8)}.part") as file:
        with pa.ipc.new_file(file, _SCHEMA) as writer:
            while group := list(islice(remaining, _BATCH)):
                writer.write_batch(_batch(group))
                count += len(group)
            facts, prompt_keys = manifest()
            metadata = {"facts": json.dumps(facts), "names": json.dumps(names), "count": str(count)}
            last = pa.RecordBatch.from_pylist([], _SCHEMA)
            writer.write_batch(last, metadata | {"prompt_keys": prompt_keys.tobytes()})
        path = folder / f"{key or facts['summary']['fingerprint']}-{file.checksum:08x}.arrow"
        held = file.keep_as(path)
    if file.error:
        log.warning(
            f"Tokens are not cached, but kept in memory: {folder} cannot be written ({file.error.strerror}). "
            "Make room, or set XDG_CACHE_HOME."
        )
    _remove_unused(folder)
    return Store(path, names, held)


def scratch(names: Sequence[str], examples: Iterable[Example]) -> Store:
    """Write a store that is not cached, and that lasts as long as it is open."""
    held = write(secrets.token_hex(16), names, examples, lambda: ({}, np.empty(0, dtype=np.int64)))
    with suppress(OSError):
        held.path.unlink()
    return held


def _batch(examples: list[Example]) -> pa.RecordBatch:
    sequences = sequences_of(examples)
    lengths = np.array([len(sequence.ids) for sequence in sequences], dtype=np.int32)
    firsts = np.cumsum([0, *(len(example.sequences) for example in examples)])
    starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])[firsts]
    extras = [json.dumps([it.fields, it.members]) if it.fields or it.members else None for it in examples]
    weights = [weights_of(example.sequences) for example in examples]
    images, files = zip(*map(_images_of, examples), strict=True)
    columns = [
        pa.LargeListArray.from_arrays(starts, np.concatenate([it.ids for it in sequences])),
        pa.LargeListArray.from_arrays(starts, np.concatenate([it.trained for it in sequences]).view(np.uint8)),
        pa.array([None if it is None else it.tobytes() for it in weights], pa.large_binary()),
        pa.LargeListArray.from_arrays(firsts, lengths),
        pa.array([example.origin.encode(errors="surrogatepass") for example in examples], pa.large_binary()),
        pa.array([example.row for example in examples], pa.int64()),
        pa.array(extras, pa.large_string()),
        pa.array(images, pa.large_string()),
        pa.array(files, pa.large_list(pa.large_binary())),
    ]
    return pa.RecordBatch.from_arrays(columns, schema=_SCHEMA)


def _images_of(example: Example) -> tuple[str | None, list[bytes] | None]:
    """Describe an example's images. Each has its path, or else its place among the files, which are also returned."""
    if not (pictures := {it.picture.digest: it.picture for one in example.sequences for it in one.images}):
        return None, None
    held = [digest for digest, it in pictures.items() if not isinstance(it.source, str)]
    sources = {digest: held.index(digest) if digest in held else it.source for digest, it in pictures.items()}
    described = [
        [(it.start, it.end, it.key, it.picture.digest, sources[it.picture.digest]) for it in sequence.images]
        for sequence in example.sequences
    ]
    return json.dumps(described), [bytes(pictures[it].source) for it in held]


def _placed(files: pa.Array, start: int, end: int, key: str, digest: str, source: str | int) -> PlacedImage:
    """Restore an image. Its bytes stay in the mapped file until they are decoded."""
    found = source if isinstance(source, str) else memoryview(files[source].as_buffer())
    return PlacedImage(start, end, Picture(digest, found), key)


def _checksum(path: Path) -> str:
    checksum = 0
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"


def _writable_folder() -> Path:
    folder = cache_folder() / _FOLDER
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # tokens are the user's text
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        with suppress(OSError):  # with no temporary folder either, the tokens stay in memory
            temporary = temporary_folder()
            log.warning(f"Tokens are not cached: {folder} cannot be written ({error.strerror}). Set XDG_CACHE_HOME.")
            return temporary
    return folder


@cache
def temporary_folder() -> Path:
    folder, owner = tempfile.mkdtemp(prefix="truestep-tokens-"), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    return Path(folder)


def _remove_unused(folder: Path) -> None:
    for path in folder.glob("*"):
        with suppress(OSError):
            if path.suffix in (".arrow", ".part") and time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                path.unlink()
