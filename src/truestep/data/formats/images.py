"""Finds a row's images, in its `image` or `images` column and in its messages' parts."""

import base64
import binascii
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, Literal
from urllib.parse import unquote, urlparse

from truestep.config.roles import columns_flag, ignored_columns, normal
from truestep.data.formats.columns import OnFormat, Read, Recogniser
from truestep.data.formats.content import IMAGE, SOURCES, Completions, Content, turns_of
from truestep.data.formats.fields import Fields, is_empty, unpacked, without_nulls, wrong_shape
from truestep.data.formats.other_columns import OtherColumns
from truestep.data.formats.parts import is_an_image
from truestep.data.images import MAX_IMAGE_BYTES, Picture, stamp_of
from truestep.data.reading.files import DataFile
from truestep.data.reading.tables import Part, Table
from truestep.data.reading.unpacking import Location, open_bytes
from truestep.data.rows import RowError
from truestep.errors import InputError, library, one_line
from truestep.urls import without_passwords

Treatment = Literal["read", "unread", "refused"]
"""What becomes of images. `unread` leaves their column unused, for a model that takes none."""

_COLUMNS = ("image", "images")
_KEYS = ("bytes", "image", "image_url", "url", "path", "source", "inline_data", "inlineData", "data", "base64")
_IN_BASE64 = ("data", "base64")
_URL = re.compile(r"\s*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_OF_A_STREAM = re.compile(r"((zip|tar|gzip)://[^:]*::)*hf://[^:]*|((zip|tar|gzip)://[^:]*::)+(file://)?/[^:]*")
"""How a stream of `datasets` names a file of its own: on the hub, or in an archive there or here."""
_DEEPEST = 5


@dataclass(frozen=True)
class RecogniserOfImages(Recogniser):
    """Gives each row's content its images. Their places in its messages are marked with `IMAGE`."""

    treatment: Treatment = "unread"
    stamps: dict[str, list[int] | None] = field(default_factory=dict)
    """How each image file was found, also one that is missing, so that cached tokens can tell when they are stale."""

    def rows(self, table: Table, on_format: OnFormat = lambda *_: None) -> Iterator[Read]:
        def noted(name: str, others: OtherColumns) -> None:
            for column in filter(self._is_of_images, [*others.unused, *others.doubts]):
                others.unused = [it for it in others.unused if it != column]
                others.doubts.pop(column, None)
                if self.treatment == "unread":
                    silence = columns_flag(self.chosen, ignore=column)
                    others.doubts[column] = (
                        f"{column!r} is not used: the model takes no images. {silence} silences this."
                    )
            on_format(name, others)

        parts, may_mix = iter(table.parts), None
        part = next(parts)
        for read in super().rows(table, noted):
            if may_mix is None:
                has_a_column = any(map(self._is_of_images, read.record.fields))
                may_mix = self.treatment == "read" and has_a_column and not self.formats[0].is_pair
            if may_mix and read.content is None and not (read.is_left_out or read.record.problem):
                read = self._in_its_own_format(read)
            if read.content is not None and self._has_any(read):
                while not read.record.origin.startswith(f"{part.name}, "):
                    part = next(parts)
                try:
                    read = read._replace(content=self._with_images(read, part))
                except RowError as problem:
                    read = read._replace(content=None, problem=str(problem))
                if table.is_stream:  # which is not cached, and may be endless
                    self.stamps.clear()
            yield read

    def _in_its_own_format(self, read: Read) -> Read:
        """Read a row on its own, since a set with images often mixes dialogues with captions or plain text."""
        given = {name: it for name, it in read.record.fields.items() if it is not None}
        with suppress(InputError):
            alone = next(super().rows(Table("", [Part("", [given])])), read)
            if alone.content is not None:
                remarks = [
                    *alone.remarks,
                    "the format is not that of the other rows, so each is read by its own fields",
                ]
                return alone._replace(number=read.number, record=read.record, remarks=remarks)
        return read

    def _is_of_images(self, column: object) -> bool:
        return is_of_images(column, self.chosen)

    def _has_any(self, read: Read) -> bool:
        assert read.content is not None
        if any(SOURCES in turn for turn in turns_of(read.content)):
            return True
        return self.treatment != "unread" and bool(_filled(read.record.fields, self.chosen))

    def _with_images(self, read: Read, part: Part) -> Content:
        content, fields = read.content, read.record.fields
        assert content is not None
        if self.treatment == "refused":
            way_out = "".join(
                f" {columns_flag(self.chosen, ignore=it)} trains the text alone." for it in _filled(fields, self.chosen)
            )
            raise InputError(
                f"{read.record.origin} has an image. Only SFT and DPO train on images, if the model can.{way_out}"
            )
        if self.treatment == "unread":
            name, image = next(it for turn in turns_of(content) for it in turn.get(SOURCES, ()))
            kind = image.get("type", "image")
            raise RowError(f"field {name!r} has a part of type {kind!r}, but the model takes no images")
        if isinstance(content, tuple):
            raise RowError("images need text or messages, not tokens. Pass your own data_collator for such rows")
        is_pair = isinstance(content, Completions) and len(content.completions) > 1
        asked = content.prompt if is_pair else turns_of(content)  # type: ignore[union-attr]
        if any(SOURCES in it and (it["role"] == "assistant" or it not in asked) for it in turns_of(content)):
            raise RowError("an answer has an image, and only text can be trained")
        places = [_source_in(it) for turn in turns_of(content) for _, it in turn.pop(SOURCES, ())]
        if len(places) != sum(turn["content"].count(IMAGE) for turn in turns_of(content)):
            raise RowError("the images in the messages cannot be told from their text. Use one `messages` column")
        given = [it for column in _filled(fields, self.chosen) for it in _listed(fields[column], column)]
        if places and len(given) != len(places):
            if len(given) != (empty := sum(it is None for it in places)):
                raise RowError(f"the row has {count_of(len(given))}, but its messages have places for {empty}")
            waiting = iter(given)
            given = [next(waiting) if it is None else it for it in places]
        try:
            return replace(content, images=tuple(self._picture(it, part) for it in given))
        except RowError as problem:
            # Until a file has been found, the column may well hold captions or ids.
            if places or any(self.stamps.values()) or not (columns := _filled(fields, self.chosen)):
                raise
            raise RowError(f"{problem}. {columns_flag(self.chosen, ignore=columns[0])} trains the text alone") from None

    def _picture(self, value: Any, part: Part) -> Picture:
        if isinstance(value, Mapping) and (inner := _source_in(value)) is not None:
            value = inner
        if isinstance(value, bytes | bytearray | memoryview):
            return Picture.of_bytes(bytes(value))
        if isinstance(value, str | os.PathLike):
            return self._named(os.fspath(value), part)
        if hasattr(value, "getexif") or hasattr(value, "__array__") or isinstance(value, list):
            return Picture.of_pixels(value)
        raise wrong_shape("image", "an image, its bytes or its path", value)

    def _named(self, name: str, part: Part) -> Picture:
        if name.startswith("data:"):
            return Picture.of_bytes(_from_base64(name.partition(",")[2]))
        if name.startswith("file:///"):
            name = unquote(urlparse(name).path)
        elif _URL.match(name):
            is_streamed = hasattr(part.source, "_token_per_repo_id") and "Image(" in repr(part.source.features)
            if is_streamed and _OF_A_STREAM.fullmatch(name):
                return _from_stream(name, part.source)
            way_out = "Pass dataset.decode(), to have `datasets` fetch it" if is_streamed else "Give a file's path"
            raise RowError(f"the image {without_passwords(name):.200} is a URL, and none is fetched. {way_out}")
        file = part.source.path if isinstance(part.source, DataFile) else None
        if file and file.member and not os.path.isabs(name) and (found := _in_archive(file, name)):
            return Picture.of_bytes(found)
        path = os.path.abspath(os.path.join(folder_of(part), os.path.expanduser(name)))
        self.stamps[path] = stamp_of(path)
        return Picture.of_file(path)


def pictures_in(fields: Fields) -> list[Picture]:
    """Read the images in the columns of one row that was passed in Python."""
    given = (it for column in _filled(fields, {}) for it in _listed(fields[column], column))
    return [RecogniserOfImages((), {})._picture(it, Part("", None)) for it in given]


def folder_of(part: Part) -> str:
    """Return the folder from which a part's relative paths start: its own, or, for rows in Python, the working one."""
    if isinstance(part.source, DataFile):
        return os.path.abspath(part.source.path.path.parent)
    is_stored = hasattr(part.source, "features") and Path(part.name).expanduser().is_dir()
    return os.path.abspath(os.path.expanduser(part.name) if is_stored else ".")


def is_of_images(column: object, chosen: Mapping[str, str]) -> bool:
    if not isinstance(column, str) or normal(column) not in _COLUMNS:
        return False
    return normal(column) not in map(normal, (*chosen.values(), *ignored_columns(chosen)))


def has_images(fields: Fields, chosen: Mapping[str, str]) -> bool:
    """Tell whether a row has an image, without knowing its format."""
    turns = (
        turn for value in fields.values() if isinstance(value, list) for turn in value if isinstance(turn, Mapping)
    )
    contents = (it for turn in turns if isinstance(it := turn.get("content"), list))
    return bool(_filled(fields, chosen)) or any(is_an_image(part) for content in contents for part in content)


def count_of(images: int) -> str:
    return "1 image" if images == 1 else f"{images:,} images"


def _filled(fields: Fields, chosen: Mapping[str, str]) -> list[str]:
    return [name for name, it in fields.items() if is_of_images(name, chosen) and not _is_nothing(it)]


def _is_nothing(value: Any) -> bool:
    if isinstance(value, list | tuple | Mapping):
        return all(map(_is_nothing, value.values() if isinstance(value, Mapping) else value))
    return is_empty(value) or (isinstance(value, str) and value == "[]") or getattr(value, "size", None) == 0


def _listed(value: Any, column: str) -> list[Any]:
    if isinstance(value, str) and re.match(r"""\[\s*["'{]""", value):  # a list in a cell
        value = unpacked(value, column, "a list of images")
    is_list = isinstance(value, list | tuple) or getattr(value, "ndim", None) in (1, 4)
    is_pixels = normal(column) == "image" and isinstance(value, list) and isinstance(value[0], list)
    return [it for it in value if it is not None] if is_list and not is_pixels else [value]


def _source_in(part: Any, depth: int = 0) -> Any:
    """Take the image out of a part, as each API writes one, or of `{bytes, path}`. A mere place has none."""
    if not isinstance(part, Mapping) or depth > _DEEPEST:
        return part
    key = next((it for it in _KEYS if not is_empty(part.get(it))), None)
    if key in _IN_BASE64 and isinstance(part[key], str) and not part[key].startswith("data:"):
        return _from_base64(part[key])
    return key and _source_in(without_nulls(part[key]) if isinstance(part[key], Mapping) else part[key], depth + 1)


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except (binascii.Error, ValueError):
        raise RowError("an image's data is not valid base64") from None


def _from_stream(name: str, stream: Any) -> Picture:
    feature = library("datasets", "A stream of datasets").Image()
    try:
        image = feature.decode_example({"path": name, "bytes": None}, stream._token_per_repo_id)
    except Exception as error:  # each file system and decoder has its own
        raise RowError(f"the image {name:.200} cannot be read: {one_line(error):.200}") from None
    return Picture.of_pixels(image)


def _in_archive(file: Location, name: str) -> bytes | None:
    member = os.path.normpath(PurePosixPath(file.member or "").parent / name).replace(os.sep, "/")
    try:
        with open_bytes(Location(file.path, member), decompress=False) as opened:
            return opened.read(MAX_IMAGE_BYTES)
    except KeyError:  # so it may lie beside the archive
        return None
    except InputError as error:
        raise RowError(str(error).removesuffix(".")) from None
