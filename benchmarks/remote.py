"""The loader's speed from an S3 server and an HTTP server that answer 50 ms late, against its speed from a disk.

    python -m benchmarks.remote DATA [--images 128] [--turns 7]

DATA is a folder with photos of at least 1024 px a side, as for benchmarks/loader.py. The servers are those of the
tests: `make .venv-s3/bin/minio` installs MinIO. The loader gets one core and the servers the others, since a real
server takes none of the host's. Nothing is cached, and the loader has the settings that a run would choose.
`S3, unsigned` reads through the S3 client alone, to show what signed URLs gain.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import torch

import dualtrain
from benchmarks.loader import BATCH, SIZE, write_squares
from dualtrain.data.dataset import Dataset
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.decoding import Canvas
from dualtrain.loading.loader import Loader
from dualtrain.loading.requests import TrainingRequests
from dualtrain.loading.sampler import SampleOrder, Share
from dualtrain.recipe.augment import Augment
from dualtrain.recipe.schema import Data, Hardware
from dualtrain.system.host_budget import plan_loader
from tests.support import servers

LATENCY_SECONDS, GRAIN = 0.05, 8
WARMUP_STEPS, TIMED_STEPS = 8, 32
MIN_SHARE_OF_LOCAL = 0.8


@contextmanager
def served(shards: Path) -> Iterator[dict[str, str]]:
    """The shards' address on each server, behind a proxy that delays every request."""
    scratch = shards.parent
    os.environ.update(servers.CREDENTIALS, AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1")
    with ExitStack() as stack:
        ports = [stack.enter_context(server(scratch)) for server in (servers.s3_server, servers.http_server)]
        s3, http = (stack.enter_context(servers.proxy(port, scratch / "log", LATENCY_SECONDS)) for port in ports)
        fsspec.config.conf["s3"] = {"endpoint_url": f"http://127.0.0.1:{s3}"}
        fsspec.filesystem("s3").mkdir("bucket")
        fsspec.filesystem("s3").put(str(shards), "bucket/shards", recursive=True)
        yield {"S3": "s3://bucket/shards", "HTTP": f"http://127.0.0.1:{http}/{shards.name}"}


def pin_to(cores: list[int]) -> None:
    """All threads of this process, and the processes that it starts from now on."""
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), cores)


def rates(dataset: Dataset) -> tuple[float, float]:
    """Images per second, and per CPU-second of this process."""
    cropping = Cropping((SIZE, SIZE), "crop", Augment())
    sizes = {"image_bytes": Canvas.holding(dataset.shapes, cropping).image_bytes, "taken_bytes": 0}
    plan = plan_loader(Hardware(), replicas=1, micro_batch=BATCH, accumulation=4, distant=dataset.is_distant, **sizes)
    order = SampleOrder(np.arange(len(dataset)), BATCH, seed=0)
    requests = TrainingRequests(order, cropping, dataset.shapes.sizes, {}, seed=0)
    options = {"workers": plan.workers, "prefetch": plan.prefetch, "reads": plan.reads, "warn": sys.exit}
    loader = Loader(dataset, cropping, allocate=lambda shape, dtype: torch.empty(shape, dtype=dtype), **options)
    with closing(loader), closing(loader.batches(requests.between(0, sys.maxsize, Share(0, 1, BATCH)))) as batches:
        for _ in islice(batches, WARMUP_STEPS):
            pass
        wall, cpu = time.perf_counter(), time.process_time()
        images = sum(int(batch.weights.sum()) for batch in islice(batches, TIMED_STEPS))
        return images / (time.perf_counter() - wall), images / (time.process_time() - cpu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=128)
    parser.add_argument("--turns", type=int, default=7)
    arguments = parser.parse_args()
    own_core, *other_cores = sorted(os.sched_getaffinity(0))
    if not other_cores or not servers.MINIO.exists():
        sys.exit("This needs two cores, and MinIO: run `make .venv-s3/bin/minio`.")
    with tempfile.TemporaryDirectory() as name:
        files = write_squares(arguments.data, Path(name) / "photos", arguments.images, GRAIN)
        print(f"JPEGs of {SIZE} px and {np.mean([file.stat().st_size for file in files]) / 1e3:.0f} kB")
        shards = dualtrain.pack(Path(name) / "photos", Path(name) / "shards", shard_size=64).path
        pin_to(other_cores)
        with served(shards) as addresses:
            pin_to([own_core])
            datasets = {kind: Dataset(Data(path=path)) for kind, path in ({"local": str(shards)} | addresses).items()}
            datasets["S3, unsigned"] = Dataset(Data(path=addresses["S3"]))
            with mock.patch("dualtrain.system.transfer.SignedReader", return_value=None):
                rates(datasets["S3, unsigned"])  # It keeps the readers that it makes now.
            turns = [{kind: rates(dataset) for kind, dataset in datasets.items()} for _ in range(arguments.turns)]
    missed = []
    for kind in datasets:
        per_second, per_cpu_second = np.median([turn[kind] for turn in turns], axis=0)
        shares = [turn[kind][0] / turn["local"][0] for turn in turns]
        print(
            f"{kind:14}{per_second:6.1f} images/s, {per_cpu_second:6.1f} per CPU-second; "
            f"{statistics.median(shares):.0%} of local ({min(shares):.0%} to {max(shares):.0%})"
        )
        missed += [kind] * (statistics.median(shares) < MIN_SHARE_OF_LOCAL and "unsigned" not in kind)
    gains = [turn["S3"][0] / turn["S3, unsigned"][0] - 1 for turn in turns]
    print(f"Signed URLs gain {statistics.median(gains):.1%} ({min(gains):.0%} to {max(gains):.0%})")
    if missed:
        sys.exit(f"The target of {MIN_SHARE_OF_LOCAL:.0%} is missed for {' and '.join(missed)}.")


if __name__ == "__main__":
    main()
