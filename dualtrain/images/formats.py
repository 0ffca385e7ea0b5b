"""Which files are images, by name and by content, and how large one may be."""

import posixpath
import zlib
from importlib.util import find_spec
from typing import IO

from PIL import Image, PngImagePlugin

from dualtrain.images.shapes import UnreadableImage

MAX_PIXELS = 250_000_000
_OF_DICOM = (".dcm", ".dicom", ".ima")
JPEG_EXTENSIONS = (".jpg", ".jpeg", ".jpe", ".jfif")
USUAL_EXTENSIONS = (*JPEG_EXTENSIONS, ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif", *_OF_DICOM)
EXTENSIONS = (*USUAL_EXTENSIONS, ".avif", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm")
"""Where a name could mean several files, one of the usual extensions goes first."""
NIFTI_EXTENSIONS = (".nii", ".nii.gz")
ARRAY_EXTENSIONS = (".npy", *NIFTI_EXTENSIONS)
SCANNERS_EXTENSIONS = (".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".vmu", ".svslide", ".czi")
SLIDE_EXTENSIONS = (*SCANNERS_EXTENSIONS, ".btf", ".qptiff")
ARRAY_START = b"\x93NUMPY"
GZIP_START = b"\x1f\x8b"
_NIFTI_HEADER_BYTES = 348
FORMAT_NAMES = "JPEG, PNG, TIFF, WebP, AVIF, JPEG 2000, BMP, GIF, PPM, PGM or DICOM"
# Named, because some of Pillow's other readers hand the file to an outside program.
PILLOW_FORMATS = (
    "JPEG",
    "PNG",
    "WEBP",
    "BMP",
    "GIF",
    "PPM",
    "JPEG2000",
    *["AVIF"] * bool(find_spec("PIL.AvifImagePlugin")),
)
PILLOWS_USUAL_CHUNK_BYTES = 2**20
DICOM_PREAMBLE_BYTES = 128

# Pillow's own limits exist only as globals. They would turn away a phone's photo, and a slide scanner's colour profile.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 64 * 2**20)


def is_dicom(file: IO[bytes]) -> bool:
    """Whether a file is a DICOM by its content, since scanners often give no extension. It rewinds the file."""
    start = _start(file)
    # Without the preamble, a file begins with a tag of group 2 or 8.
    bare = start.startswith((b"DICM\2\0", b"\x08\0", b"\0\x08\0")) or (start[:2] == b"\2\0" and start[3:4] == b"\0")
    return bare or start[DICOM_PREAMBLE_BYTES:] == b"DICM"


def is_tiff(file: IO[bytes]) -> bool:
    return _start(file).startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"))


def is_array(file: IO[bytes]) -> bool:
    return _start(file).startswith(ARRAY_START)


def nifti_version(file: IO[bytes]) -> int | None:
    """1 or 2 for a NIfTI file, which may be compressed, and otherwise None. It rewinds the file."""
    start = file.read(4096)
    file.seek(0)
    if start.startswith(GZIP_START):
        try:
            start = zlib.decompressobj(wbits=31).decompress(start, _NIFTI_HEADER_BYTES)
        except zlib.error:
            return None
    if start[:4] in (b"\x5c\1\0\0", b"\0\0\1\x5c") and start[344:348] == b"n+1\0":
        return 1
    return 2 if start[4:12] == b"n+2\0\r\n\x1a\n" else None


def split_extension(name: str) -> tuple[str, str]:
    """As `posixpath.splitext`, with .nii.gz as one extension."""
    length = len(".nii.gz")
    return (name[:-length], name[-length:]) if name.lower().endswith(".nii.gz") else posixpath.splitext(name)


def is_jpeg_2000(file: IO[bytes]) -> bool:
    return _start(file).startswith((b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"))


def is_lossless_jpeg(data: bytes) -> bool:
    """Whether its frame is coded by prediction, as some medical exports are, and not by cosines."""
    frame = jpeg_frame(data)
    return bool(frame) and frame[0] & 3 == 3


def jpeg_frame(data: bytes) -> bytes:
    """Find a JPEG's frame header: its marker, length, depth, height, width and components. Empty if there is none."""
    position = 2 if data.startswith(b"\xff\xd8") else len(data)
    while 0 <= (position := data.find(b"\xff", position)) < len(data) - 1:
        marker = data[position + 1]
        if 0xC0 <= marker <= 0xCF and marker not in (0xC4, 0xC8, 0xCC):
            return data[position + 1 : position + 10]
        position += 1 if marker in (0x00, 0xFF) else 2 + int.from_bytes(data[position + 2 : position + 4], "big")
    return b""


def is_lossy(file: IO[bytes]) -> bool:
    """Whether it is a JPEG, an AVIF or a lossy WebP. It leaves the file at its start."""
    start = _start(file)
    if start[8:12] != b"WEBP":
        return start.startswith(b"\xff\xd8") or start[4:8] == b"ftyp"
    file.seek(12)
    while len(chunk := file.read(8)) == 8 and chunk[:4] not in (b"VP8 ", b"VP8L"):
        size = int.from_bytes(chunk[4:], "little")
        file.seek(16 if chunk[:4] == b"ANMF" else size + size % 2, 1)  # A frame's own chunks follow its 16 bytes.
    file.seek(0)
    return chunk[:4] != b"VP8L"


def is_of_the_web(file: IO[bytes]) -> bool:
    """Whether it is a PNG, a GIF or a WebP."""
    start = _start(file)
    return start.startswith((b"\x89PNG", b"GIF8")) or start[8:12] == b"WEBP"


def looks_like_image(file: IO[bytes]) -> bool:
    return _start(file).startswith((b"\xff\xd8\xff", b"\x89PNG")) or is_tiff(file) or is_dicom(file)


def check_pixel_limit(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise UnreadableImage(
            f"{height}x{width} px is above the limit of {MAX_PIXELS // 10**6} megapixels; a slide takes --mpp"
        )


def _start(file: IO[bytes]) -> bytes:
    start = file.read(DICOM_PREAMBLE_BYTES + 4)
    file.seek(0)
    return start
