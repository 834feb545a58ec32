"""Opens a file as bytes, also a compressed one or a member of a zip archive, within the limit on what it unpacks to."""

import bz2
import gzip
import io
import lzma
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, Any

from truestep.errors import InputError, LimitError, one_line

COMPRESSED_ENDINGS = (".gz", ".bz2", ".xz")
ZIP_MARKS = (b"PK\x03\x04", b"PK\x05\x06", b"PK\x07\x08")

# Padded rows of tokens shrink several hundred times. Deflate reaches 1,000 only on a few bytes repeated.
_ALWAYS_UNPACKED, _MAX_RATIO, _MAX_WORKBOOK_RATIO = 256_000_000, 900, 250
_MAX_ZIP_LIST = 16_000_000
_COMPRESSIONS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open),
    "xz": (rb"\xfd7zXZ", lzma.open),
}
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


@dataclass(frozen=True)
class Location:
    """A file, or a member of a zip archive."""

    path: Path
    member: str | None = None

    @property
    def name(self) -> str:
        return PurePosixPath(self.member).name if self.member else self.path.name

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else str(self.path)


def _check_unpacked_size(location: Location, packed: int, size: int, *, is_workbook: bool = False) -> None:
    ratio, advice = (_MAX_WORKBOOK_RATIO, "Save it as CSV") if is_workbook else (_MAX_RATIO, "Unpack it first")
    if size > _ALWAYS_UNPACKED and size > ratio * min(packed, location.path.stat().st_size):
        raise LimitError(
            f"{location} unpacks to more than {_ALWAYS_UNPACKED // 10**6} MB and {ratio} times its size, which is "
            f"the limit for compressed data. {advice}, if you trust it."
        )


@contextmanager
def open_bytes(location: Location, *, decompress: bool = True) -> Iterator[IO[bytes]]:
    """Open a file, and decompress it if it is compressed. A failure to read it becomes an `InputError`."""
    packing = "zip" if location.member else None
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(_open_as_stored(location))
            head = file.peek(16) if decompress else b""
            for name, (mark, unpacker) in _COMPRESSIONS.items():
                if re.match(mark, head):
                    packing = name
                    file = io.BufferedReader(_Unpacked(stack.enter_context(unpacker(file)), file, location))
            yield file
    except (*_DAMAGE, OSError) as error:
        if packing and not getattr(error, "errno", None):  # gzip and bz2 raise a bare OSError for damage
            raise InputError(f"{location} is a damaged or unfinished {packing} file: {one_line(error)}.") from None
        cause = getattr(error, "strerror", None) or one_line(error)
        raise InputError(f"The data file {location} cannot be read: {cause}.") from None
    except MemoryError:  # xz's header says how much to take
        raise InputError(f"There is not enough memory to read {location}.") from None


@contextmanager
def open_seekable(location: Location) -> Iterator[IO[bytes]]:
    """Open a file for a reader that jumps about in it. A compressed one is unpacked to a temporary file first."""
    with open_bytes(location) as file:
        if isinstance(getattr(file, "raw", None), io.FileIO):
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


class _Unpacked(io.RawIOBase):
    """Compares what a compressed stream has given with what it has taken, since it does not state its size."""

    def __init__(self, file: io.BufferedIOBase, packed: IO[bytes], location: Location) -> None:
        self._file, self._packed, self._location, self._size = file, packed, location, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._file.readinto(buffer)
        self._size += count
        _check_unpacked_size(self._location, self._packed.tell(), self._size)
        return count


class Archive(zipfile.ZipFile):
    """A zip archive whose sizes are checked before anything is unpacked. A member never exceeds its stated size."""

    def __init__(self, file: IO[bytes], location: Location) -> None:
        self.location = location
        try:
            # zipfile builds its whole list of members at once, and has no public way to ask for its size.
            end = zipfile._EndRecData(file)  # type: ignore[attr-defined]
            if end and end[zipfile._ECD_SIZE] > _MAX_ZIP_LIST:  # type: ignore[attr-defined]
                raise LimitError(f"{location} lists more files than fit the limit of {_MAX_ZIP_LIST // 10**6} MB.")
            super().__init__(file)
        except InputError:
            raise
        except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
            cause = "its list of files is missing" if "not a zip" in str(error) else one_line(error)
            raise InputError(f"{location} is a damaged or unfinished zip file: {cause}.") from None
        is_workbook = "[Content_Types].xml" in self.namelist()
        packed, size = (sum(getattr(it, name) for it in self.infolist()) for name in ("compress_size", "file_size"))
        _check_unpacked_size(location, packed, size, is_workbook=is_workbook)

    def open_member(self, name: str) -> IO[bytes]:
        member = self.getinfo(name)
        if member.flag_bits & 1:
            raise InputError(f"{self.location} is protected by a password. Unpack it first.")
        # zipfile lacks some methods, and unpacks others in pieces of no bounded size.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(f"{self.location} is compressed by another method than Deflate. Unpack it first.")
        try:
            return super().open(member)
        except (ValueError, NotImplementedError, OverflowError, OSError) as error:
            raise zipfile.BadZipFile(one_line(error)) from None


def archive_at(path: Path) -> Archive:
    status = path.stat()
    return _opened_archive(path, (status.st_ino, status.st_mtime_ns, status.st_size, os.getpid()))


@lru_cache(maxsize=1)
def _opened_archive(path: Path, version: object) -> Archive:
    """Keep the last archive open, or else its list would be read again for each member."""
    return Archive(_ClosesItself(io.FileIO(path)), Location(path))


class _ClosesItself(io.BufferedReader):
    """A file that is closed without a warning once the archive and its open members have let go of it."""

    def __del__(self) -> None:
        self.close()


def _open_as_stored(location: Location) -> IO[bytes]:
    return archive_at(location.path).open_member(location.member) if location.member else location.path.open("rb")
