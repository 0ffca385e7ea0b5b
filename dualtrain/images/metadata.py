"""Removing what a JPEG or PNG says of its owner, place and time, without decoding it. No pixel changes."""

import numpy as np

_START_OF_SCAN, _END_OF_IMAGE, _COMMENT = 0xDA, 0xD9, 0xFE
_APPLICATION_MARKERS = range(0xE0, 0xF0)
_COLOUR_SEGMENTS = {0xE0: b"JFIF\0", 0xE2: b"ICC_PROFILE\0", 0xEE: b"Adobe"}
"""These say how the stored numbers become colours."""
_PIXEL_CHUNKS = {b"IHDR", b"PLTE", b"IDAT", b"IEND", b"tRNS", b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"cICP", b"sBIT"}
_PNG_SIGNATURE_BYTES = 8


def without_metadata(data: bytes) -> bytes:
    """A JPEG or PNG without EXIF, XMP, IPTC, text and comments, and without whatever follows its end.

    Phones append previews, depth maps and videos there, each with a position of its own.
    """
    cuts = _jpeg_cuts(data) if data.startswith(b"\xff\xd8") else _png_cuts(data)
    if not cuts:
        return data
    view, edges = memoryview(data), [0, *(edge for cut in cuts for edge in cut), len(data)]
    return b"".join(view[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True))


def _jpeg_cuts(data: bytes) -> list[tuple[int, int]]:
    cuts, position, markers = [], 2, None
    while 0 <= (position := data.find(b"\xff", position)) < len(data) - 1:
        marker = data[position + 1]
        if marker == _END_OF_IMAGE:
            if position + 2 < len(data):
                cuts.append((position + 2, len(data)))
            break
        if marker in (0x00, 0x01, 0xFF) or 0xD0 <= marker <= 0xD8:  # Padding, and markers without a length.
            position += 1
            continue
        end = min(len(data), position + 2 + int.from_bytes(data[position + 2 : position + 4], "big"))
        describes_colours = marker in _COLOUR_SEGMENTS and data.startswith(_COLOUR_SEGMENTS[marker], position + 4)
        if marker == _COMMENT or (marker in _APPLICATION_MARKERS and not describes_colours):
            cuts.append((position, end))
        position = end
        if marker == _START_OF_SCAN:
            markers = _marker_positions(data) if markers is None else markers
            position = int(markers[markers.searchsorted(position)])
    return cuts


def _marker_positions(data: bytes) -> np.ndarray:
    """Where a scan's compressed data can end, and last the file's length. NumPy lets other threads run meanwhile."""
    values = np.frombuffer(data, np.uint8)
    found = np.flatnonzero(values[:-1] == 0xFF)
    following = values[found + 1]
    return np.append(found[(following != 0) & (following & 0xF8 != 0xD0)], len(data))


def _png_cuts(data: bytes) -> list[tuple[int, int]]:
    cuts, position, kind = [], _PNG_SIGNATURE_BYTES, b""
    while position < len(data) and kind != b"IEND":
        kind = data[position + 4 : position + 8]
        end = min(len(data), position + 12 + int.from_bytes(data[position : position + 4], "big"))
        if kind not in _PIXEL_CHUNKS:
            cuts.append((position, end))
        position = end
    return [*cuts, (position, len(data))] if position < len(data) else cuts
