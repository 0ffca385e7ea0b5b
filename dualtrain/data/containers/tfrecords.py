"""The samples of a TFRecord file of `tf.train.Example` records, without TensorFlow.

Protocol buffers are taken apart here because a library would not tell where in the file an image lies.
"""

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from dualtrain.data.containers.found import Found, Malformed, Scan, StoredImage
from dualtrain.errors import suggest
from dualtrain.images.formats import ARRAY_START
from dualtrain.images.held import HeldFile
from dualtrain.images.survey import header_of
from dualtrain.recipe.schema import Source

_HEADER = struct.Struct("<QI")
_BYTES, _FLOATS, _INTEGERS = 1, 2, 3
_ID_NAMES = ("id", "image_id", "image_name", "image/id", "image/filename", "file_name", "filename")
_LONGEST_CELL_BYTES = 1000
"""Longer features, such as masks and embeddings, do not become columns."""


class _Feature(NamedTuple):
    kind: int
    spans: list[slice]
    """Of the record: each value, or each run of packed numbers."""


def is_tfrecord(start: bytes) -> bool:
    return len(start) >= _HEADER.size and _checksum(start[:8]) == _HEADER.unpack_from(start)[1]


def scan_tfrecords(file: BinaryIO, name: str, source: Source) -> Scan:
    """The first sound record settles which features hold the image and the id."""
    scan, image_feature, id_feature = Scan(), source.image_feature, source.id_feature
    for number, (offset, record) in enumerate(_records(file), 1):
        try:
            features, cells = _example(record, number)
            if not scan.samples:
                image_feature = source.image_feature or _only_image(record, features)
                id_feature = source.id_feature or next((key for key in _ID_NAMES if key in cells), None)
            _check_has(features, cells, image_feature, id_feature, number)
        except Malformed as fault:
            scan.faults.append(str(fault))
            continue
        span = features[str(image_feature)].spans[0]
        columns = {key: cell for key, cell in cells.items() if key != image_feature}
        image = StoredImage.of(offset + span.start, record[span])
        scan.samples.append(Found(cells[id_feature] if id_feature else f"{name}/{number}", image, columns))
    return scan


def _example(record: bytes, number: int) -> tuple[dict[str, _Feature], dict[str, str]]:
    try:
        features = dict(_features(record))
        return features, {
            key: cell for key, feature in features.items() if (cell := _cell(record, feature)) is not None
        }
    except (ValueError, IndexError) as error:
        raise Malformed(f"holds something other than a tf.train.Example in record {number}.") from error


def _check_has(
    features: dict[str, _Feature], cells: dict[str, str], image_feature: str | None, id_feature: str | None, number: int
) -> None:
    singles = [key for key, feature in features.items() if feature.kind == _BYTES and len(feature.spans) == 1]
    for key, wanted, known in (("image_feature", image_feature, singles), ("id_feature", id_feature, list(cells))):
        if wanted is not None and wanted not in known:
            raise Malformed(
                f"has no {wanted} in record {number} that could be its {key}.{suggest(wanted, known)} "
                f"That record has {', '.join(features)}."
            )


def _records(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while header := file.read(_HEADER.size):
        length = _HEADER.unpack(header)[0] if is_tfrecord(header) else 0
        record, ending = file.read(length), file.read(4)
        if not is_tfrecord(header) or ending != _checksum(record).to_bytes(4, "little"):
            raise Malformed(f"is truncated or damaged in the record at byte {offset:,}. Copy it again.")
        yield offset + _HEADER.size, record
        offset += _HEADER.size + length + 4


def _checksum(data: bytes) -> int:
    """CRC-32C, rotated and shifted as the format asks."""
    import google_crc32c

    value = google_crc32c.value(data)
    return (((value >> 15) | (value << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _only_image(record: bytes, features: dict[str, _Feature]) -> str:
    singles = {key: record[spans[0]] for key, (kind, spans) in features.items() if kind == _BYTES and len(spans) == 1}
    images = [key for key, data in singles.items() if header_of(HeldFile("", data))]
    if len(images) > 1:  # An array beside an image is a mask or an embedding.
        images = [key for key in images if not singles[key].startswith(ARRAY_START)] or images
    if len(images) != 1:
        raise Malformed(
            f"has {len(images) or 'no'} encoded images among its features, {', '.join(features)}. Name the one that "
            "holds a JPEG or PNG, as in data.path=[{path: ..., image_feature: image, id_feature: id}]."
        )
    return images[0]


def _features(record: bytes) -> Iterator[tuple[str, _Feature]]:
    """An Example holds Features, which maps names to Feature, which holds one of three lists."""
    for number, features in _fields(record, slice(0, len(record))):
        for _, entry in _fields(record, features) if number == 1 else ():
            parts = dict(_fields(record, entry))
            kind, values = next(_fields(record, parts.get(2, slice(0, 0))), (_BYTES, slice(0, 0)))
            spans = [span for _, span in _fields(record, values)]
            yield record[parts.get(1, slice(0, 0))].decode(), _Feature(kind, spans)


def _fields(data: bytes, message: slice) -> Iterator[tuple[int, slice]]:
    """Each field's number, and where its value lies."""
    position = message.start
    while position < message.stop:
        tag, start = _varint(data, position)
        if tag & 7 == 0:
            position = _varint(data, start)[1]
        elif tag & 7 == 2:
            length, start = _varint(data, start)
            position = start + length
        elif tag & 7 in (1, 5):
            position = start + (8 if tag & 7 == 1 else 4)
        else:
            raise ValueError("an unknown wire type")
        if position > message.stop:
            raise ValueError("a field that is longer than its message")
        yield tag >> 3, slice(start, position)


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        value |= (data[position + count] & 0x7F) << 7 * count
        if data[position + count] < 0x80:
            return value, position + count + 1
    raise ValueError("a number of more than 64 bits")


def _cell(record: bytes, feature: _Feature) -> str | None:
    """The values, separated by spaces. None for what is long or not text."""
    if sum(span.stop - span.start for span in feature.spans) > _LONGEST_CELL_BYTES:
        return None
    parts = [record[span] for span in feature.spans]
    if feature.kind == _FLOATS:
        return " ".join(str(value).removesuffix(".0") for value in np.frombuffer(b"".join(parts), "<f4"))
    if feature.kind == _INTEGERS:
        data, position, values = b"".join(parts), 0, []
        while position < len(data):
            value, position = _varint(data, position)
            values.append(value - (value >> 63 << 64))
        return " ".join(map(str, values))
    try:
        return b" ".join(parts).decode()
    except UnicodeDecodeError:
        return None
