"""An image of a row: known by a digest of its content, and decoded only while its pixels are needed."""

import hashlib
import io
import os
import stat
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from truestep.data.rows import RowError
from truestep.errors import library, one_line

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGE_BYTES = 256_000_000
# Pillow would also hand PostScript to another program, which a row's data must not be able to ask for.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO")
_ORIENTATION, _ON_ITS_SIDE = 0x0112, (5, 6, 7, 8)

Size = tuple[int, int]


@dataclass(frozen=True)
class Picture:
    digest: str
    source: Any = field(repr=False, compare=False)
    """The path of a file, the bytes of one, or, until it is `checked`, an image in memory."""

    @staticmethod
    def of_file(path: str) -> "Picture":
        return Picture(digest_of(_read(path)), path)

    @staticmethod
    def of_bytes(data: bytes) -> "Picture":
        return Picture(digest_of(data), data)

    @staticmethod
    def of_pixels(given: Any) -> "Picture":
        """Take a PIL image, or an array with its channels first or last."""
        try:
            if file := _file_if_unread(given):  # which is smaller, and leaves the caller's image unloaded
                given = _opened(file)
            image = _upright_rgb(given if hasattr(given, "getexif") else _from_array(np.asarray(given)))
        except Exception as error:  # Pillow reads an opened file only now, and its decoders raise many kinds
            raise RowError(f"an image cannot be read: {one_line(error):.200}") from None
        return Picture(digest_of(repr(image.size).encode() + image.tobytes()), file or image)

    def __reduce__(self) -> tuple[object, ...]:
        return Picture, (self.digest, bytes(it) if isinstance(it := self.source, memoryview) else it)

    def checked(self) -> tuple["Picture", Size]:
        """Decode it, or raise a `RowError`. Returns it in a form that can be stored, and its upright size."""
        if hasattr(self.source, "getexif"):
            self.source.save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=None, exif=b"")
            return replace(self, source=file.getvalue()), self.source.size
        return self, self._decoded(only_size=True)

    def pixels(self) -> "Image":
        """Decode it as upright RGB, or raise a `RowError`."""
        return self.source if hasattr(self.source, "getexif") else self._decoded(only_size=False)

    def _decoded(self, *, only_size: bool) -> Any:
        pillow, data, name = _pillow(), self.source, "an image"
        if isinstance(path := self.source, str):
            data, name = _read(path), f"the image {path}"
            if digest_of(data) != self.digest:
                raise RowError(f"{name} has changed since the rows were read")
        try:
            image = _opened(data)
            if not only_size:
                return _upright_rgb(image)
            width, height = image.size
            is_on_its_side = image.getexif().get(_ORIENTATION) in _ON_ITS_SIDE
            if image.format not in ("JPEG", "MPO"):
                return _upright_rgb(image).size
            image.draft(None, (1, 1))  # which reads all of the file, and computes only an eighth of each side
            image.load()
        except pillow.UnidentifiedImageError:
            raise RowError(f"{name} is damaged, or is no JPEG, PNG or other usual kind of image") from None
        except Exception as error:
            raise RowError(f"{name} cannot be decoded: {one_line(error):.200}") from None
        return (height, width) if is_on_its_side else (width, height)


class PlacedImage(NamedTuple):
    """An image whose tokens are those from `start` up to `end` of a sequence."""

    start: int
    end: int
    picture: Picture
    key: str
    """Equal for two images exactly when the model is given the same for both, which depends on the processor too."""


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def stamp_of(path: str) -> list[int] | None:
    """Return what changes whenever a file does, or None if there is none."""
    try:
        facts = os.stat(path)
    except (OSError, ValueError):
        return None
    return [facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns]


def blank(size: Size) -> "Image":
    return _pillow().new("RGB", size, "white")


def _read(path: str) -> bytes:
    try:
        facts = os.stat(path)
        if not stat.S_ISREG(facts.st_mode):  # a pipe or a device may never end
            raise RowError(f"the image {path} is not a file")
        if facts.st_size > MAX_IMAGE_BYTES:
            raise RowError(f"the image {path} is larger than the limit of {MAX_IMAGE_BYTES:,} bytes")
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        raise RowError(f"the image {path:.300} is missing") from None
    except (OSError, ValueError) as error:
        raise RowError(f"the image {path!r:.200} cannot be read: {getattr(error, 'strerror', error)}") from None


def _opened(data: bytes | memoryview) -> Any:
    (pillow := _pillow()).init()
    return pillow.open(io.BytesIO(data), formats=[it for it in _FORMATS if it in pillow.OPEN])


def _file_if_unread(image: Any) -> bytes | None:
    """Return the bytes behind an image that has only been opened. One that has been loaded may have been drawn on."""
    is_unread = (
        getattr(image, "tile", None) and getattr(image, "fp", None) and not (image.tell() or image.decoderconfig)
    )
    if not is_unread or image.format not in _FORMATS:
        return None
    place = image.fp.tell()
    image.fp.seek(0)
    data = image.fp.read()
    image.fp.seek(place)
    return data


def _from_array(array: Any) -> "Image":
    if array.ndim == 3 and array.shape[0] in (1, 3) and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.dtype.kind == "f" and array.max() <= 1:
        array = array * 255
    if array.ndim not in (2, 3) or not 0 <= array.min() <= array.max() <= 255:
        raise ValueError("it must have rows of pixels, with values from 0 to 255 or from 0 to 1")
    array = np.rint(array) if array.dtype.kind == "f" else array
    return _pillow().fromarray((array[..., 0] if array.shape[2:] == (1,) else array).astype(np.uint8))


def _upright_rgb(image: "Image") -> "Image":
    """Turn an image as its EXIF says, and put what is transparent on white, as a viewer shows it."""
    image = library("PIL.ImageOps", "Reading images", "pillow").exif_transpose(image)
    if image.mode[0] in "IF":  # grey in more than 8 bits, which `convert` would clip to white or round to black
        values = np.asarray(image)
        is_of_16_bits = image.mode.startswith("I;16") or (image.mode == "I" and values.max() > 255)
        image = _from_array(values >> 8 if is_of_16_bits else values)
    if "A" in image.mode.removeprefix("LAB").upper() or "transparency" in image.info:
        image = _pillow().alpha_composite(blank(image.size).convert("RGBA"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _pillow() -> Any:
    return library("PIL.Image", "Reading images", "pillow")
