"""Images from `data:` URLs. Nothing here fetches a URL, and only `image_url_of` reads a file."""

import base64
import io
import os
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import numpy as np

from ...errors import OptionError, SeamlineError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGE_BYTES = 32 << 20
MAX_PIXELS = 1 << 26
MAX_ASPECT_RATIO = 200
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""Pillow decodes these itself. For some others, such as EPS, it would start a program."""
_HOW = "Send the file's bytes in base64, as in data:image/png;base64,iVBOR…"
_LONGEST_HEAD = 256
_PLAIN_BASE64 = str.maketrans("-_", "+/", " \t\r\n")


def decode_image(url: str) -> "Image":
    """In RGB, upright and on white. Of an animation, the first frame."""
    from PIL import ImageOps

    image = _opened(_bytes_of(url), "The image")
    with _as_damage("The image"):
        image.load()
        with suppress(Exception):  # viewers show a picture whose EXIF is damaged
            ImageOps.exif_transpose(image, in_place=True)
        return _on_white(_in_8_bits(image))


def image_url_of(path: str | os.PathLike[str]) -> str:
    """A file as a `data:` URL. Its header is checked, so that a wrong file is refused by its name."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)  # a pipe may never end
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        remedy = "Download it, and name the file." if "://" in str(path) else "Check its path."
        raise OptionError(f"Cannot read the image {path}: {reason}. {remedy}") from None
    kind = _opened(data, f"The image {path}").format or ""
    return f"data:image/{'jpeg' if kind == 'MPO' else kind.lower()};base64,{base64.b64encode(data).decode()}"


def _bytes_of(url: str) -> bytes:
    """The URL's media type is not read: clients often get it wrong, and the bytes tell."""
    head, comma, _ = url[:_LONGEST_HEAD].lower().partition(",")
    if not head.startswith("data:"):
        raise OptionError(
            f"The image's URL is {reprlib.repr(url)}, and only data: URLs are taken; nothing is fetched or read "
            f"from a path. {_HOW}"
        )
    if not comma or not head.endswith(";base64"):
        raise OptionError(f"The image's data: URL is not in base64. {_HOW}")
    if len(url) > 3 * MAX_IMAGE_BYTES // 2:  # more than base64 takes, with its line breaks
        raise _too_many_bytes("The image")
    encoded = url.partition(",")[2].translate(_PLAIN_BASE64)
    for escape, character in (("%2B", "+"), ("%2F", "/"), ("%3D", "=")):
        encoded = encoded.replace(escape, character)
    encoded = encoded.rstrip("=")
    try:
        return base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        raise OptionError(f"The image's data: URL is not valid base64. {_HOW}") from None


def _opened(data: bytes, name: str) -> "Image":
    """Only the header has been read, and is within the limits."""
    from PIL import Image, UnidentifiedImageError

    if len(data) > MAX_IMAGE_BYTES:
        raise _too_many_bytes(name)
    Image.init()
    with _as_damage(name):
        try:
            image = Image.open(io.BytesIO(data), formats=[each for each in FORMATS if each in Image.OPEN])
        except UnidentifiedImageError:
            raise OptionError(
                f"{name} is {'damaged, or in another format than' if data else 'empty, and so none of'} "
                f"{', '.join(FORMATS)}. Save it as PNG or JPEG."
            ) from None
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise OptionError(f"{name} has more than {MAX_PIXELS:,} pixels, which is the limit. Shrink it.") from None
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise OptionError(f"{name} has {width} × {height} pixels, and the limit is {MAX_PIXELS:,}. Shrink it.")
    if not 0 < max(image.size) <= MAX_ASPECT_RATIO * min(image.size):
        raise OptionError(
            f"{name} has {width} × {height} pixels, and one side may be at most {MAX_ASPECT_RATIO} times the other. "
            "Crop it, or cut it into parts."
        )
    return image


def _in_8_bits(image: "Image") -> "Image":
    """Pillow would clip deep greys, and leave nearly all of them white."""
    from PIL import Image

    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    grey = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    # Floats and 32-bit integers have no fixed white, so it is the least usual one that clips nothing.
    brightest = float(grey.max())
    usual = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    grey *= 255 / next((white for white in usual if brightest <= white), brightest)
    grey = np.rint(grey.clip(0, 255, out=grey), out=grey)
    if isinstance(transparent := image.info.get("transparency"), int):
        grey[values == transparent] = 255
    return Image.fromarray(grey.astype(np.uint8))


def _on_white(image: "Image") -> "Image":
    from PIL import Image

    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


@contextmanager
def _as_damage(name: str) -> Iterator[None]:
    """Pillow's readers raise errors of many kinds on damaged files."""
    try:
        yield
    except (SeamlineError, MemoryError):
        raise
    except Exception as error:
        raise OptionError(f"{name} is damaged or cut short ({error}). Save it again, as PNG or JPEG.") from None


def _too_many_bytes(name: str) -> OptionError:
    return OptionError(
        f"{name} has more than {MAX_IMAGE_BYTES >> 20} MiB, which is the limit. Shrink it, or save it as JPEG."
    )
