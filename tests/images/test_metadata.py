import io

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from tests.images.test_survey import RGB, saved
from tests.support.stored import through

SECRET = b"Ada Owner"


def segment(marker, body):
    return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2, "big") + body


def exif(orientation=1):
    tags = Image.Exif()
    tags[0x013B], tags[0x0112], tags[0x8825] = SECRET.decode(), orientation, {27: SECRET.decode()}
    return tags


def jpeg(orientation=1, **options):
    """With EXIF, XMP, IPTC, comments before the first and the last scan, and a second image after its end."""
    data = saved(RGB, "JPEG", exif=exif(orientation), comment=SECRET, **options)
    extra = segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0" + SECRET) + segment(0xED, b"Photoshop 3.0\0" + SECRET)
    last = data.rindex(b"\xff\xda")
    return data[:2] + extra + data[2:last] + segment(0xFE, SECRET) + data[last:] + data


def png():
    text = PngImagePlugin.PngInfo()
    text.add_text("Author", SECRET.decode())
    text.add_itxt("XML:com.adobe.xmp", SECRET.decode())
    return saved(RGB, "PNG", pnginfo=text, exif=exif()) + SECRET


FILES = {
    "a.jpg": (jpeg(), saved(RGB, "JPEG")),
    "progressive.jpg": (jpeg(progressive=True), saved(RGB, "JPEG", progressive=True)),
    "restarts.jpg": (jpeg(restart_marker_blocks=1), saved(RGB, "JPEG", restart_marker_blocks=1)),
    "adobe.jpg": (jpeg(keep_rgb=True), saved(RGB, "JPEG", keep_rgb=True)),
    "a.png": (png(), saved(RGB, "PNG")),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_stored_as_if_it_had_been_saved_without_metadata(tmp_path, name):
    given, bare = FILES[name]
    assert through("folder", {name: given}, tmp_path).read(0) == bare


@pytest.mark.parametrize("container", ["zip", "parquet"])
def test_nothing_of_them_reaches_the_shards_and_the_image_is_still_turned(tmp_path, container):
    source = through(container, {"a.jpg": jpeg(6), "b.webp": saved(RGB, "WEBP", exif=exif()), "c.png": png()}, tmp_path)
    assert not any(SECRET in path.read_bytes() for path in (tmp_path / "shards").iterdir())
    assert np.asarray(Image.open(io.BytesIO(source.read(0)))).shape == (32, 24, 3)
