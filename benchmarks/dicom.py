"""Every installed DICOM decoder on a mammogram-sized 12-bit image, for each transfer syntax.

pip install pylibjpeg pylibjpeg-openjpeg pylibjpeg-libjpeg pylibjpeg-rle python-gdcm pyjpegls dicomsdl
python benchmarks/dicom.py [--repeats 3]

`pack` decodes in threads, so a decoder that holds the GIL uses one core however many there are.
"""

import argparse
import importlib.util
import logging
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate, get_frame
from pydicom.pixels import get_decoder, pixel_array

from dualtrain.images.codecs import pack_image
from dualtrain.images.settings import Packing

HEIGHT, WIDTH, BITS = 5000, 4000, 12
MAX_SLOWDOWN = 1.15
"""Of imagecodecs against the fastest. The JPEG 2000 decoders share one library, and differ by less."""


def mammogram() -> np.ndarray:
    """Half an ellipse of noisy tissue on black."""
    random = np.random.default_rng(0)
    coarse = Image.fromarray(random.uniform(1200, 3000, (HEIGHT // 40, WIDTH // 40)).astype(np.float32))
    tissue = np.asarray(coarse.resize((WIDTH, HEIGHT))) + 20 * random.standard_normal((HEIGHT, WIDTH), np.float32)
    y, x = np.ogrid[-1 : 1 : HEIGHT * 1j, 0 : 1 : WIDTH * 1j]
    return (tissue * ((y / 0.85) ** 2 + (x / 0.6) ** 2 < 1)).astype(np.uint16)


def write_files(folder: Path, pixels: np.ndarray) -> Iterator[tuple[str, Path]]:
    encoders = {
        "JPEG 2000": (uid.JPEG2000Lossless, partial(imagecodecs.jpeg2k_encode, codecformat="j2k", bitspersample=BITS)),
        "Lossless JPEG": (uid.JPEGLosslessSV1, partial(imagecodecs.jpeg8_encode, lossless=True, bitspersample=BITS)),
        "JPEG-LS": (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        "12-bit JPEG": (uid.JPEGExtended12Bit, partial(imagecodecs.jpeg8_encode, level=95, bitspersample=BITS)),
        "RLE": (uid.RLELossless, None),
    }
    for name, (syntax, encode) in encoders.items():
        dataset = pydicom.Dataset()
        dataset.SOPClassUID = uid.DigitalMammographyXRayImageStorageForPresentation
        dataset.set_pixel_data(pixels, "MONOCHROME2", BITS)
        dataset.WindowCenter, dataset.WindowWidth = 2048, 3000
        if encode is None:
            dataset.compress(syntax)
        else:
            dataset.PixelData = encapsulate([bytes(encode(pixels))])
            dataset["PixelData"].VR = "OB"
            dataset.file_meta.TransferSyntaxUID = syntax
        dataset.save_as(folder / f"{name}.dcm", enforce_file_format=True)
        yield name, folder / f"{name}.dcm"


def with_imagecodecs(path: Path) -> np.ndarray:
    dataset = pydicom.dcmread(path)
    frame, syntax = get_frame(dataset.PixelData, 0), dataset.file_meta.TransferSyntaxUID
    if syntax == uid.RLELossless:
        return np.frombuffer(imagecodecs.dicomrle_decode(frame, "<u2"), "<u2").reshape(HEIGHT, WIDTH)
    codecs = {uid.JPEG2000Lossless: imagecodecs.jpeg2k_decode, uid.JPEGLSLossless: imagecodecs.jpegls_decode}
    return codecs.get(syntax, imagecodecs.jpeg8_decode)(frame)


def with_dicomsdl(path: Path) -> np.ndarray:
    return importlib.import_module("dicomsdl").open(str(path)).pixelData(storedvalue=True)


def decoders(path: Path) -> dict[str, Callable[[Path], np.ndarray]]:
    syntax = pydicom.dcmread(path, stop_before_pixels=True).file_meta.TransferSyntaxUID
    found = {name: partial(pixel_array, decoding_plugin=name) for name in get_decoder(syntax).available_plugins}
    found |= {"dicomsdl": with_dicomsdl} if importlib.util.find_spec("dicomsdl") else {}
    return found | {"imagecodecs": with_imagecodecs}


def measure(name: str, work: Callable[[], object], repeats: int, note: str = "") -> float:
    """Returns the least CPU time. It also prints the longest share of a call for which another thread could not run."""
    runs = []
    for _ in range(repeats):
        done, ticks = threading.Event(), [time.perf_counter()]
        ticker = threading.Thread(target=tick, args=(done, ticks))
        start = time.process_time()
        ticker.start()
        work()
        done.set()
        ticker.join()
        stall = max(later - earlier for earlier, later in pairwise(ticks))
        runs.append((time.process_time() - start, stall / (ticks[-1] - ticks[0])))
    cpu_seconds, held = np.min(runs, axis=0)
    print(f"  {name:18} {cpu_seconds:6.2f} CPU-s, GIL held {held:4.0%}{note}", flush=True)
    return cpu_seconds


def tick(done: threading.Event, ticks: list[float]) -> None:
    while not done.wait(0.005):
        ticks.append(time.perf_counter())
    ticks.append(time.perf_counter())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats, pixels = parser.parse_args().repeats, mammogram()
    logging.disable()
    missed = []
    with tempfile.TemporaryDirectory() as folder:
        for syntax, path in write_files(Path(folder), pixels):
            print(f"{syntax}, {path.stat().st_size / 1e6:.1f} MB", flush=True)
            seconds = {}
            for name, decode in decoders(path).items():
                try:
                    error = np.abs(decode(path).astype(np.int32) - pixels).max()
                except Exception as failure:
                    print(f"  {name:18} fails: {' '.join(str(failure).split())[-80:]}")
                    continue
                seconds[name] = measure(name, partial(decode, path), repeats, f", largest error {error}")
            measure("pack, to 1024 px", partial(pack_image, path, Packing((1024, 1024), "png")), repeats)
            if seconds["imagecodecs"] > MAX_SLOWDOWN * min(seconds.values()):
                missed.append(syntax)
    if missed:
        sys.exit(f"Another decoder is faster than imagecodecs, which pack uses, for {' and '.join(missed)}.")


if __name__ == "__main__":
    main()
