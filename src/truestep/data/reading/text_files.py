"""Opening a file, compressed or not, as text in the encoding that it really has."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from truestep.errors import InputError, one_line

_CHUNK = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SETTLE = "Name its encoding with --encoding (such as cp1251, cp1250, gbk or shift_jis), or save it as UTF-8"
_USUAL_UTF8 = re.compile(rb"[\xc2\xc3][\x80-\xbf]|[\xe2-\xef][\x80-\xbf]{2}|\xf0\x9f[\x80-\xbf]{2}")
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]+")
# What other code pages look like when read as Windows-1252: words with no plain letter, and signs inside words.
_NOT_WESTERN = re.compile(
    r"[\xc0-\xff]{4,}|[^\x00-\x7f]{6,}|(?<![A-Za-z])[\xc0-\xff]{3}(?![A-Za-z])|[\u0192\u02c6\u02dc\xa4\xa6\xa8\xaf\xb8]"
    r"|(?<=[a-z])[\xa3\xa5\xb1\xb3\xb6\xb9\xbc\xbe\xbf](?=[a-z])"
)


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with open(path, "rb") as raw:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            yield file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged or unfinished gzip file: {one_line(error)}.") from None
    except OSError as error:
        raise InputError(f"The data file {path} cannot be read: {error.strerror or one_line(error)}.") from None


class TextFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self._given = path, encoding
        self.caution = ""
        """What the user should know about how it was read."""

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        """Every kind of line ending reads as a line feed."""
        encoding = self.encoding
        with open_bytes(self.path) as file:
            yield io.TextIOWrapper(file, encoding)

    @cached_property
    def encoding(self) -> str:
        """Checked against the whole file, so that reading cannot fail halfway."""
        with open_bytes(self.path) as file:
            head = file.read(4096)
        stated = next((name for mark, name in _MARKS if head.startswith(mark)), None) or self._given or _wide(head)
        if head.count(0) * 20 > len(head) and not stated:
            raise InputError(f"{self.path} is not text: it holds NUL bytes. If it is text, give its --encoding.")
        if (line := self._first_bad_line(stated or "utf-8")) is None:
            return stated or "utf-8"
        if stated:
            raise InputError(f"{self.path}, line {line}: this is not {stated} text. {_SETTLE}.")
        if (word := self._western_word()) is None:
            raise InputError(
                f"{self.path}, line {line}: this is not utf-8 text, nor is the file all Windows-1252. {_SETTLE}."
            )
        self.caution = (
            f"{self.path.name} is not UTF-8, and is read as Windows-1252, which gives {word!r} on line {line}. "
            "If that is wrong, pass --encoding."
        )
        return "cp1252"

    def _first_bad_line(self, encoding: str) -> int | None:
        decoder, line = codecs.getincrementaldecoder(encoding)(), 1
        with open_bytes(self.path) as file:
            try:
                while chunk := file.read(_CHUNK):
                    line += decoder.decode(chunk).count("\n")
                decoder.decode(b"", final=True)
            except UnicodeDecodeError as error:
                return line + error.object.count(b"\n", 0, error.start)
            except UnicodeError:  # UTF-16 without the byte order mark that its name promises
                return line
        return None

    def _western_word(self) -> str | None:
        """The first word beyond ASCII, if the whole file looks like Western European text in Windows-1252."""
        word, runs, odd = None, 0, 0
        with open_bytes(self.path) as file:
            while chunk := file.read(_CHUNK):
                try:
                    text = chunk.decode("cp1252")
                except UnicodeDecodeError:
                    return None
                if any(_is_utf8_in_context(chunk, it.start(), it.end()) for it in _USUAL_UTF8.finditer(chunk)):
                    return None
                if word is None and (first := _BEYOND_ASCII.search(text)):
                    before, after = text[max(0, first.start() - 20) : first.start()], text[first.start() :][:20]
                    word = re.split(r"\W", before)[-1] + after[0] + re.split(r"\W", after[1:])[0]
                runs += len(_BEYOND_ASCII.findall(text))
                odd += len(_NOT_WESTERN.findall(text))
        return word if odd * 10 <= runs else None


def _is_utf8_in_context(chunk: bytes, start: int, end: int) -> bool:
    """French `é`, a no-break space and `»` happen to be valid UTF-8 too."""
    return not (0xE3 <= chunk[start] <= 0xEE and chunk[start - 1 : start].isalpha() and end - start == 3)


def _wide(head: bytes) -> str | None:
    """UTF-16 without a byte order mark: ASCII characters leave a NUL in every other byte."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) * 20 < len(head) or min(even, odd) * 4 >= max(even, odd):
        return None
    return "utf-16-le" if odd > even else "utf-16-be"
