"""Images as cameras, scanners and browsers write them, and files that are none."""

import base64
import io
import struct
import subprocess
import sys
import zlib
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from seamline.engine.conversation import files
from seamline.engine.images.decoding import FORMATS, MAX_IMAGE_BYTES, decode_image, image_url_of
from seamline.errors import OptionError

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
RED, WHITE = [255, 0, 0], [255, 255, 255]


def saved(image, kind="PNG", **keywords):
    file = io.BytesIO()
    image.save(file, kind, **keywords)
    return file.getvalue()


def url_of(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def decoded(image, kind="PNG", **keywords):
    result = decode_image(url_of(saved(image, kind, **keywords)))
    assert result.mode == "RGB"
    return np.asarray(result)


def png_header(width, height):
    chunks = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_is_known_by_its_bytes(kind):
    assert np.allclose(decoded(Image.new("RGB", (16, 8), (200, 100, 50)), kind), [200, 100, 50], atol=4)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "upright"), [(2, PIXELS[:, ::-1]), (6, np.rot90(PIXELS, -1)), (8, np.rot90(PIXELS))]
)
def test_a_photograph_is_turned_upright(kind, orientation, upright):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert np.array_equal(decoded(Image.fromarray(PIXELS), kind, exif=exif, lossless=True), upright)


def test_damaged_exif_leaves_the_picture():
    assert np.array_equal(decoded(Image.fromarray(PIXELS), exif=b"Exif\0\0no TIFF header"), PIXELS)


def palette():
    image = Image.fromarray(np.uint8([[0, 1]])).convert("P")
    image.putpalette([*RED, 0, 0, 0])
    return image


@pytest.mark.parametrize(
    ("image", "kind", "keywords", "expected"),
    [
        (Image.fromarray(np.uint8([[[*RED, 255], [0, 0, 0, 0], [0, 0, 0, 51]]])), "PNG", {}, [RED, WHITE, [204] * 3]),
        (Image.fromarray(np.uint8([[[9, 255], [9, 0]]])), "PNG", {}, [[9] * 3, WHITE]),
        (Image.fromarray(np.uint8([[RED, [1, 2, 3]]])), "PNG", {"transparency": (1, 2, 3)}, [RED, WHITE]),
        (palette(), "PNG", {"transparency": 1}, [RED, WHITE]),
        (palette(), "GIF", {"transparency": 1}, [RED, WHITE]),
        (palette(), "GIF", {"save_all": True, "append_images": [Image.new("RGB", (2, 1), "blue")]}, [RED, [0] * 3]),
        (Image.new("1", (1, 1), 1), "PNG", {}, [WHITE]),
        (Image.new("CMYK", (1, 1), (0, 255, 255, 0)), "JPEG", {"quality": 100}, [RED]),
        (Image.fromarray(np.uint16([[200, 257 * 100, 65535]])), "PNG", {}, [[1] * 3, [100] * 3, WHITE]),
        (Image.fromarray(np.uint16([[257, 7]])), "PNG", {"transparency": 7}, [[1] * 3, WHITE]),
        (Image.fromarray(np.array([[257 * 100]], ">u2")), "TIFF", {}, [[100] * 3]),
        (Image.fromarray(np.float32([[0.2, np.nan, -1]])), "TIFF", {}, [[51] * 3, [0] * 3, [0] * 3]),
    ],
)
def test_every_kind_of_pixel_becomes_rgb_on_white(image, kind, keywords, expected):
    assert decoded(image, kind, **keywords).tolist() == [expected]


def test_base64_may_be_wrapped_unpadded_or_made_for_urls():
    data = saved(Image.fromarray(PIXELS)) + b"\xfb\xff\xbf" * 2
    for encoded in (base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")):
        assert np.array_equal(decode_image(f"DATA:;charset=utf-8;Base64,{encoded.decode()}"), PIXELS)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("url", "fault"),
    [
        ("https://example.invalid/cat.png", "only data: URLs.*base64"),
        ("cat.png", "only data: URLs"),
        ("data:image/svg+xml,<svg/>", "not in base64"),
        ("data:image/png;base64,é!", "not valid base64"),
        (url_of(b""), "empty"),
        (url_of(saved(Image.new("RGB", (2, 2)), "EPS")), "another format than PNG"),
        (url_of(saved(Image.fromarray(PIXELS))[:70]), "damaged or cut short"),
        (url_of(png_header(9000, 9000)), "9000 × 9000 pixels, and the limit"),
        (url_of(png_header(90000, 90000)), "more than 67,108,864 pixels"),
        (url_of(png_header(1, 201)), "at most 200 times"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_no_usable_image_is_refused(url, fault):
    with pytest.raises(OptionError, match=fault):
        decode_image(url)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(FORMATS), st.integers(0, 400), st.binary(max_size=4), st.booleans())
def test_a_damaged_file_is_decoded_or_refused(kind, at, junk, is_cut):
    data = saved(Image.fromarray(PIXELS), kind)
    at %= len(data)
    with suppress(OptionError):
        assert decode_image(url_of(data[:at] + junk + (b"" if is_cut else data[at + len(junk) :]))).mode == "RGB"


def test_a_file_is_checked_and_named(tmp_path):
    (path := tmp_path / "cat.png").write_bytes(saved(Image.fromarray(PIXELS), "BMP"))
    assert image_url_of(path).startswith("data:image/bmp;base64,")
    assert np.array_equal(decode_image(image_url_of(path)), PIXELS)
    for content, fault in [
        (b"text", "cat.png is damaged"),
        (bytes(MAX_IMAGE_BYTES + 1), "cat.png has more than 32 MiB"),
    ]:
        path.write_bytes(content)
        with pytest.raises(OptionError, match=fault):
            image_url_of(path)
    with pytest.raises(OptionError, match="Cannot read the image"):
        image_url_of(tmp_path)


def test_a_saved_conversation_keeps_its_images_or_is_not_written(tmp_path, monkeypatch):
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": url_of(saved(palette()))}]}]
    files.save_conversation(path := str(tmp_path / "chat.json"), messages)
    monkeypatch.setattr(files, "MAX_BYTES", 1000)
    with pytest.raises(OptionError, match="could not read it"):
        files.save_conversation(path, messages * 9)
    assert files.load_conversation(path) == messages


def test_pillow_is_imported_only_for_an_image():
    code = "import sys, seamline.engine.images.decoding, seamline.text.chat.turn; sys.exit('PIL' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
