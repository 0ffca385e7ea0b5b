"""Whether the stored images are whole, and which of them are the same."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

import numpy as np
from rich.console import Console
from rich.progress import track

from dualtrain.data.dataset import Dataset
from dualtrain.data.shards import ShardSet
from dualtrain.data.source import ImageSource
from dualtrain.images.shapes import UnreadableImage
from dualtrain.loading.decoding import read_decoded
from dualtrain.recipe.schema import Hardware
from dualtrain.system.cgroups import usable_cores
from dualtrain.system.host_budget import concurrent_reads
from dualtrain.system.transfer import open_stream

_IMAGES_AT_ONCE = 1024
_REDUCTION = 8  # A JPEG at an eighth of its size is still read to its end.


def unreadable_images(dataset: Dataset) -> dict[str, str]:
    """Each image that fails its checksum or does not decode, by id, with the reason."""

    def stored() -> Iterator[tuple[int, ImageSource, int]]:
        """Each image with where it is read, and a slide with each of its tiles."""
        for image in range(len(dataset.image_ids)):
            source, at = dataset.locate(image)
            if source.tiles:
                yield from ((image, source.tiles, tile) for tile in range(*source.tiles.firsts[at : at + 2]))
            else:
                yield image, source, at

    def fault(place: tuple[int, ImageSource, int]) -> tuple[int, str | None]:
        image, source, position = place
        try:
            read_decoded(source, position, _REDUCTION)
        except UnreadableImage as error:
            return image, str(error)
        return image, None

    count = int(dataset.view_counts.sum())
    threads = max(usable_cores(), concurrent_reads(Hardware(), dataset.is_distant))
    with ThreadPoolExecutor(threads) as pool:
        places = stored()
        runs = (islice(places, _IMAGES_AT_ONCE) for _ in range(0, count, _IMAGES_AT_ONCE))
        faults = (each for run in runs for each in pool.map(fault, run))
        shown = track(faults, "Checking images", count, console=Console(stderr=True), transient=True)
        return {dataset.image_ids[image].as_py(): reason for image, reason in shown if reason}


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
    """Sets of images with equal bytes, and of slides with an equal tile. Only the index's candidates are read."""
    _, inverse, counts = np.unique(dataset.content_keys, return_inverse=True, return_counts=True)
    alike = defaultdict[bytes | int, list[int]](list)
    for slide in np.flatnonzero(dataset.shared_tiles >= 0).tolist():
        alike[dataset.shared_tiles[slide]].append(slide)
    for image in np.flatnonzero((counts[inverse] > 1) & ~dataset.is_slide).tolist():
        with suppress(UnreadableImage):
            alike[hashlib.sha256(dataset.read_image(image)).digest()].append(image)
    return [images for images in alike.values() if len(images) > 1]
