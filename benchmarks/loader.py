"""Images per CPU-second on the host, for 1024x1024 JPEGs: dualtrain's loader, timm's, and decoding alone.

    python benchmarks/loader.py DATA [--images 256] [--grain 8]

DATA is a folder with photos of at least 1024 px a side; each gives square crops. Noise of `--grain` grey levels
makes them as slow to decode as detailed photos. The time is that of all threads.
dualtrain leaves crop, flip and normalisation to the device, so its figure excludes them; timm's includes the
first two, and hands over 8-bit batches as it does for a GPU.
"""

import argparse
import io
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import simplejpeg
from PIL import Image
from timm.data import ImageDataset, create_transform
from timm.data.loader import fast_collate
from torch.utils.data import DataLoader

import dualtrain
from dualtrain.backends.protocol import Backend
from dualtrain.backends.selection import choose_launcher
from dualtrain.data.shards import ShardSet
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.loader import Loader
from dualtrain.loading.requests import TrainingRequests
from dualtrain.loading.sampler import SampleOrder, Share
from dualtrain.recipe.augment import Augment
from dualtrain.recipe.schema import Hardware

SIZE, QUALITY, BATCH, WORKERS = 1024, 90, 8, 2
EPOCHS, TIMM_IMAGES = 3, 160
"""Each loader gets some seconds a turn, so that making its first buffers counts for little."""
TURNS, MIN_IMAGES_PER_CPU_SECOND, MIN_TIMES_TIMM = 5, 70, 4


def write_squares(data: Path, folder: Path, count: int, grain: float) -> list[Path]:
    photos = [Image.open(path) for path in sorted(data.rglob("*.jpg"))[:count]]
    photos = [photo for photo in photos if min(photo.size) >= SIZE]
    if not photos:
        sys.exit(f"{data} holds no .jpg file of at least {SIZE} px a side.")
    folder.mkdir()
    random = np.random.default_rng(0)
    noise = grain * random.standard_normal((SIZE, SIZE, 1), np.float32)
    for index, photo in enumerate(islice(cycle(photos), count)):
        left, top = (int(random.integers(side - SIZE + 1)) for side in photo.size)
        pixels = np.asarray(photo.crop((left, top, left + SIZE, top + SIZE)).convert("RGB")) + noise
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{index:05d}.jpg", quality=QUALITY)
    return sorted(folder.iterdir())


def rates(contestants: dict[str, Callable[[], Iterable[int]]]) -> dict[str, np.ndarray]:
    """Turn by turn, after one that warms the file cache."""
    found: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(1 + TURNS):
        for name, counts in contestants.items():
            started = time.process_time()
            found[name].append(sum(counts()) / (time.process_time() - started))
    return {name: np.array(turns[1:]) for name, turns in found.items()}


def spread(values: np.ndarray) -> str:
    return f"{np.median(values):.1f} ({values.min():.1f} to {values.max():.1f})"


def with_dualtrain(shards: ShardSet, backend: Backend) -> list[int]:
    cropping = Cropping((SIZE, SIZE), "crop", Augment(crop_scale=(0.6, 1), flip="horizontal"))
    order = SampleOrder(np.arange(len(shards)), BATCH, seed=0)
    requests = TrainingRequests(order, cropping, shards.shapes.sizes, {}, seed=0)
    with closing(Loader(shards, cropping, workers=WORKERS, prefetch=2, allocate=backend.staging, warn=print)) as loader:
        batches = loader.batches(requests.between(0, EPOCHS * order.steps_per_epoch, Share(0, 1, BATCH)))
        return [int(batch.weights.sum()) for batch in batches]


def with_timm(folder: Path, **augmentation: object) -> list[int]:
    transform = create_transform(SIZE, is_training=True, use_prefetcher=True, **augmentation)
    batches = DataLoader(ImageDataset(str(folder), transform=transform), BATCH, collate_fn=fast_collate)
    return [len(images) for images, _ in islice(batches, TIMM_IMAGES // BATCH)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=256)
    parser.add_argument("--grain", type=float, default=8)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name) / "photos"
        files = [path.read_bytes() for path in write_squares(arguments.data, folder, arguments.images, arguments.grain)]
        shards = ShardSet(dualtrain.pack(folder, Path(name) / "shards").path)
        print(f"Images per CPU-second, for files of {np.mean([len(file) for file in files]) / 1e3:.0f} kB:")
        launcher = choose_launcher(Hardware(backend="cpu"))
        found = rates(
            {
                "dualtrain": partial(launcher.launch, partial(with_dualtrain, shards)),
                "timm, crop and flip only": partial(with_timm, folder, scale=(0.6, 1), color_jitter=None),
                "timm, default transform": partial(with_timm, folder),
                "decoding, Pillow": lambda: (np.asarray(Image.open(io.BytesIO(file))).size > 0 for file in files),
                "decoding, simplejpeg": lambda: (simplejpeg.decode_jpeg(file).size > 0 for file in files),
            }
        )
    for name, turns in found.items():
        print(f"{name}: {spread(turns)}")
    ratios = found["dualtrain"] / found["timm, crop and flip only"]
    print(f"dualtrain over timm with crop and flip only: {spread(ratios)}")
    if np.median(found["dualtrain"]) < MIN_IMAGES_PER_CPU_SECOND or np.median(ratios) < MIN_TIMES_TIMM:
        sys.exit(f"A target is missed: {MIN_IMAGES_PER_CPU_SECOND} images, and {MIN_TIMES_TIMM} times timm's.")


if __name__ == "__main__":
    main()
