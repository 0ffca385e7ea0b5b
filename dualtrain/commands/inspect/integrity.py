"""Whether the stored images are whole, and which of them are the same."""

import hashlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from rich.console import Console
from rich.progress import track

from dualtrain.data.dataset import Dataset
from dualtrain.data.shards import ShardSet
from dualtrain.images.shapes import UnreadableImage
from dualtrain.loading.decoding import decode_into
from dualtrain.recipe.schema import Hardware
from dualtrain.system.cgroups import usable_cores
from dualtrain.system.host_budget import concurrent_reads
from dualtrain.system.transfer import open_stream

_IMAGES_AT_ONCE = 1024
_REDUCTION = 8  # A JPEG at an eighth of its size is still read to its end.


def unreadable_images(dataset: Dataset) -> dict[str, str]:
    """Each image that fails its checksum or does not decode, by id, with the reason."""

    def fault(image: int) -> str | None:
        source, position = dataset.locate(image)
        size = source.shapes.sizes[position]
        canvas = np.empty((*-(-size // _REDUCTION), source.shapes.channels), f"u{source.shapes.bits // 8}")
        try:
            decode_into(canvas, source.read(position), size, _REDUCTION)
        except UnreadableImage as error:
            return str(error)
        return None

    count, threads = len(dataset.image_ids), max(usable_cores(), concurrent_reads(Hardware(), dataset.is_distant))
    with ThreadPoolExecutor(threads) as pool:
        runs = (range(count)[start : start + _IMAGES_AT_ONCE] for start in range(0, count, _IMAGES_AT_ONCE))
        faults = (each for run in runs for each in pool.map(fault, run))
        shown = track(faults, "Checking images", count, console=Console(stderr=True), transient=True)
        return {dataset.image_ids[image].as_py(): reason for image, reason in enumerate(shown) if reason}


def changed_shards(dataset: Dataset) -> list[str]:
    """The tars that differ from their manifest's checksum."""
    changed = []
    for source in dataset.sources:
        shards = source.manifest.shards if isinstance(source, ShardSet) else []
        for address, shard in zip(source.files, shards, strict=False):
            content = hashlib.sha256()
            with open_stream(address, shard.bytes) as file:
                while block := file.read(2**20):
                    content.update(block)
            if content.hexdigest() != shard.sha256:
                changed.append(address)
    return changed


def duplicate_images(dataset: Dataset) -> list[list[int]]:
    """Sets of images with equal bytes. The index names the candidates, so only those are read."""
    _, inverse, counts = np.unique(dataset.content_keys, return_inverse=True, return_counts=True)
    alike = defaultdict(list)
    for image in np.flatnonzero(counts[inverse] > 1).tolist():
        with suppress(UnreadableImage):
            alike[hashlib.sha256(dataset.read_image(image)).digest()].append(image)
    return [images for images in alike.values() if len(images) > 1]
