import os
import threading
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import dualtrain
from dualtrain.data.shards import ShardSet
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.loader import Loader
from dualtrain.loading.requests import scoring_requests
from dualtrain.loading.sampler import Share
from dualtrain.recipe.augment import Augment
from dualtrain.transforms.resample import resample
from tests.support.tiny import pack_tiny, tiny_pixels

CROPPING = Cropping((16, 16), "stretch", Augment())


def loader_of(source, workers=2, prefetch=2, warn=pytest.fail):
    def allocate(shape, dtype):
        return torch.full(shape, 77, dtype=dtype)

    return Loader(source, CROPPING, workers=workers, prefetch=prefetch, allocate=allocate, warn=warn)


def requests(source, samples, micro_batch=4):
    return scoring_requests(np.array(samples), CROPPING, source.shapes.sizes, Share(0, 1, micro_batch))


def seen(source, samples, **options):
    """What the model would be given, [N, H, W, C] up to 255, and the loss weights."""
    with closing(loader_of(source, **options)) as loader:
        batches = list(loader.batches(requests(source, samples)))
    assert len({batch.pixels.shape for batch in batches}) == 1
    images = torch.cat([resample(batch, CROPPING.size, torch.float32) for batch in batches])
    return images.permute(0, 2, 3, 1).numpy() * 255, torch.cat([batch.weights for batch in batches]).tolist()


def pack_images(folder, images):
    (folder / "images").mkdir()
    for name, image in images.items():
        image.save(folder / "images" / name, quality=98, subsampling=0)
    return ShardSet(dualtrain.pack(folder / "images", folder / "shards").path)


@pytest.mark.parametrize(("shard_size", "workers", "prefetch"), [(None, 1, 0), (None, 4, 3), (3, 4, 50)])
def test_shards_workers_and_prefetch_change_nothing(tmp_path, shard_size, workers, prefetch):
    samples = [9, 2, 7, 0, 0, 5, 3, 8, 1, 4]
    source = ShardSet(pack_tiny(tmp_path, 10, 0, shard_size=shard_size))
    images, weights = seen(source, samples, workers=workers, prefetch=prefetch)
    assert np.array_equal(images[:10].round(), [tiny_pixels(sample) for sample in samples])
    assert weights == [1] * 10 + [0] * 2
    assert not images[10:].any()


def test_grey_colour_and_16_bit_images_share_a_batch(tmp_path):
    colour, ramp = tiny_pixels(0), np.linspace(0, 65535, 256).astype(np.uint16).reshape(16, 16)
    grey, flat = colour[..., 0], np.full((16, 16), 200, np.uint8)
    arrays = {"a.png": colour, "b.png": grey, "c.png": ramp, "d.jpg": flat}
    images, _ = seen(pack_images(tmp_path, {name: Image.fromarray(a) for name, a in arrays.items()}), range(4))
    for image, expected in zip(images, (colour, grey, ramp / 257, flat), strict=True):
        assert np.abs(image - np.atleast_3d(expected)).max() < 1e-3


@pytest.mark.parametrize("extension", ["jpg", "png"])
def test_a_far_larger_image_shrinks_while_decoding_and_shows_the_same(tmp_path, extension):
    pattern = Image.fromarray(tiny_pixels(0, side=3))
    sizes = [(16, 16), (33, 35), (71, 67), (131, 139), (400, 403)]
    originals = [pattern.resize(size, Image.Resampling.BICUBIC) for size in sizes]
    source = pack_images(tmp_path, {f"{index}.{extension}": image for index, image in enumerate(originals)})
    assert loader_of(source).canvas.height == 56
    for image, original in zip(seen(source, range(5))[0], originals, strict=False):
        assert np.abs(image - np.asarray(original.resize((16, 16), Image.Resampling.BILINEAR))).mean() < 1.5


def test_a_damaged_sample_is_black_weighs_nothing_and_is_named_once(tmp_path):
    shards = pack_tiny(tmp_path, 4, 0)
    tar, image = shards / "shard-000000.tar", (tmp_path / "images/0002.png").read_bytes()
    tar.write_bytes(tar.read_bytes().replace(image, bytes(len(image))))
    warnings = []
    images, weights = seen(ShardSet(shards), [0, 1, 2, 3] * 2, workers=1, warn=warnings.append)
    assert weights == [1, 1, 0, 1] * 2
    assert not images[2].any()
    assert [warning.split()[0] for warning in warnings] == ["0002.png"]


def test_only_the_prefetched_samples_are_read(tiny_shards, monkeypatch):
    source, reads, read = ShardSet(tiny_shards), [], ShardSet.read
    monkeypatch.setattr(ShardSet, "read", lambda self, index: reads.append(index) or read(self, index))
    with closing(loader_of(source, prefetch=2)) as loader:
        next(loader.batches(requests(source, range(80))))
    assert set(range(4)) <= set(reads) <= set(range(12))


def test_loading_needs_no_process_or_shared_memory_and_leaves_nothing_open(tiny_shards):
    def usage():
        shared = [line for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm" in line]
        return {child.pid for child in psutil.Process().children()}, shared

    source = ShardSet(tiny_shards)
    before, files, threads = usage(), len(os.listdir("/proc/self/fd")), set(threading.enumerate())
    with closing(loader_of(source, workers=4)) as loader:
        for _ in range(3):
            batches = list(islice(loader.batches(requests(source, range(80))), 10))
            assert usage() == before
            assert not any(tensor.is_shared() for batch in batches for tensor in batch.tensors())
    assert len(os.listdir("/proc/self/fd")) <= files
    assert set(threading.enumerate()) <= threads
