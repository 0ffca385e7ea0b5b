"""Putting files into each kind of container, and reading back the images that training would get."""

import io
import struct
import tarfile
import zipfile
from itertools import groupby

import google_crc32c
import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import dualtrain
from dualtrain.data.opening import open_source
from dualtrain.recipe.schema import Hardware, Source

CONTAINERS = ("folder", "zip", "tar", "parquet", "tar in place", "tfrecord")


def samples_of(source):
    """Each sample as [frames, height, width, channels], decoded by libraries and not by the loader."""

    def decoded(index):
        data = source.read(index)
        return np.atleast_3d(np.load(io.BytesIO(data)) if data[1:6] == b"NUMPY" else imagecodecs.imread(data))

    ids = source.ids.to_pylist()
    return [np.stack(list(map(decoded, rows))) for _, rows in groupby(range(len(ids)), ids.__getitem__)]


def through(container, files, folder, **options):
    """The opened source, for `files` by their names in this kind of container."""
    path = folder / {"folder": "in", "tar in place": "in.tar"}.get(container, f"in.{container}")
    if container == "folder":
        for name, data in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(data)
    elif container == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in files.items():
                archive.writestr(name, data)
    elif container == "parquet":
        pq.write_table(pa.table({"image": list(files.values())}), path)
    elif container == "tfrecord":
        path.write_bytes(b"".join(map(_record, files.values())))
    else:
        with tarfile.open(path, "w") as archive:
            for name, data in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    if container not in ("tar in place", "tfrecord"):
        path = dualtrain.pack(path, folder / "shards", **{"workers": 1} | options).path
    is_array = container == "tar in place" and next(iter(files)).endswith(".npy")
    source = Source(path=str(path), image_feature="npy" if is_array else None)
    return open_source(source, Hardware(cache_dir=str(folder / "cache")))


def _record(image):
    """A tf.train.Example with one feature of bytes."""

    def field(number, body):
        length, digits = len(body), bytearray()
        while length > 127:
            length, digits = length >> 7, digits + bytes([length & 127 | 128])
        return bytes([number << 3 | 2, *digits, length]) + body

    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)

    example = field(1, field(1, field(1, b"image") + field(2, field(1, field(1, image)))))
    return checked(struct.pack("<Q", len(example))) + checked(example)
