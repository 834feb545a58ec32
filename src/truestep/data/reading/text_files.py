"""Opens a file as text.

The encoding is not left to charset-normalizer, which refuses some Western files and misreads ones of mixed encodings.
"""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import filterfalse
from typing import IO

from truestep.data.reading.unpacking import Location, open_bytes
from truestep.errors import InputError

_BOMS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8-sig",
}
_ADVICE = "Name its encoding with --encoding (such as cp1251, cp1250, gbk or shift_jis), or save it as UTF-8"
# Bytes that Windows-1252 lacks, and common UTF-8 sequences. A French word may end in `é`, a no-break space and `»`,
# which happen to be valid UTF-8 too.
_NOT_CP1252 = re.compile(
    rb"[\x81\x8d\x8f\x90\x9d]|[\xc2\xc3][\x80-\xbf]|(?:[\xe2\xef]|(?<![A-Za-z])[\xe3-\xee]|\xf0\x9f)[\x80-\xbf]{2}"
)
# What other code pages look like when read as Windows-1252: words with no plain letter, and signs inside words.
_NOT_WESTERN = re.compile(
    r"[\xc0-\xff]{4,}|[^\x00-\x7f]{6,}|(?<![A-Za-z])[\xc0-\xff]{3}(?![A-Za-z])|[\u0192\u02c6\u02dc\xa4\xa6\xa8\xaf\xb8]"
    r"|(?<=[a-z])[\xa3\xa5\xb1\xb3\xb6\xb9\xbc\xbe\xbf](?=[a-z])"
)


class TextFile:
    def __init__(self, path: Location, encoding: str | None) -> None:
        self.path, self._given = path, encoding
        self.caution = ""
        """A warning that names the encoding, if it was guessed."""

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        """Open the file as text, with every kind of line ending read as a line feed."""
        with open_bytes(self.path) as file:
            yield io.TextIOWrapper(file, self.encoding)

    @cached_property
    def encoding(self) -> str:
        """Find the encoding and check it against the whole file, so that reading cannot fail halfway."""
        head = next(self._chunks(4096), b"")
        stated = next((name for boms, name in _BOMS.items() if head.startswith(boms)), self._given)
        if not stated and (stated := _utf16_without_bom(head)):
            self._warn(f"has no byte order mark, and is read as {stated}")
        if not stated and head.count(0) * 20 > len(head):
            raise InputError(f"{self.path} is not text: it holds NUL bytes. If it is text, give its --encoding.")
        if (line := self._first_bad_line(stated or "utf-8")) is None:
            return stated or "utf-8"
        if stated or not (word := self._western_word()):
            what = f"{stated} text" if stated else "utf-8 text, nor is the file all Windows-1252"
            raise InputError(f"{self.path}, line {line}: this is not {what}. {_ADVICE}.")
        self._warn(f"is not UTF-8, and is read as Windows-1252, which gives {word!r} on line {line}")
        return "cp1252"

    def _warn(self, guess: str) -> None:
        self.caution = f"{self.path.name} {guess}. If that is wrong, pass --encoding."

    def _chunks(self, size: int = 1 << 20) -> Iterator[bytes]:
        with open_bytes(self.path) as file:
            yield from iter(lambda: file.read(size), b"")

    def _first_bad_line(self, encoding: str) -> int | None:
        line = 1
        try:
            for text in codecs.iterdecode(self._chunks(), encoding):
                line += text.count("\n")
        except UnicodeDecodeError as error:
            return line + error.object.count(b"\n", 0, error.start)
        except UnicodeError:  # UTF-16 without the byte order mark that its name promises
            return line
        return None

    def _western_word(self) -> str | None:
        """Return the first non-ASCII word, if the whole file looks like Western European text in Windows-1252."""
        word, runs, odd_runs = None, 0, 0
        for chunk in filterfalse(bytes.isascii, self._chunks()):
            if _NOT_CP1252.search(chunk):
                return None
            text = chunk.decode("cp1252")
            word = word or next(re.finditer(r"\w{0,20}?[^\x00-\x7f]\w{0,19}", text))[0]
            runs += len(re.findall(r"[^\x00-\x7f]+", text))
            odd_runs += len(_NOT_WESTERN.findall(text))
        return word if odd_runs * 10 <= runs else None


def _utf16_without_bom(head: bytes) -> str | None:
    """Tell UTF-16 and its byte order by the NUL that ASCII characters leave in every other byte."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) * 20 < len(head) or min(even, odd) * 4 >= max(even, odd):
        return None
    return "utf-16-le" if odd > even else "utf-16-be"
