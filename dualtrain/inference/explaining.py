"""A model's evidence, carried back from its frame through regions, patches and views to the images as they came."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from dualtrain.backends.protocol import Backend
from dualtrain.data.dataset import Dataset
from dualtrain.evaluation.scores import in_units
from dualtrain.evaluation.scoring import to_scores
from dualtrain.images.codecs import read_pixels
from dualtrain.images.held import HeldFile
from dualtrain.inference.ensemble import Ensemble, loader_for
from dualtrain.inference.raw import RawSamples
from dualtrain.loading.order import Share
from dualtrain.loading.requests import scoring_requests
from dualtrain.models.evidence import find_evidence
from dualtrain.packing.regions.maps import Place, thumbnail
from dualtrain.recipe.schema import Hardware
from dualtrain.reporting.heat import laid_over

_SIDE = 1024


@dataclass(frozen=True)
class Drawing:
    """One image of a sample."""

    sample: int
    image: str
    name: int
    score: float
    picture: Image.Image
    heat: np.ndarray
    """Of the picture's size. The peak of all the sample's images is 1."""
    peak: tuple[int, int]
    """x and y, in the pixels of the image as it came."""


def drawings(ensemble: Ensemble, name: int | None, backend: Backend) -> Iterator[Drawing]:
    """The mean of the members, which are folds of one run. Unreadable samples are left out, with a warning."""
    (group,), members, samples = ensemble.groups, list(ensemble.members), ensemble.samples
    networks, target = [member.network(backend) for member in members], members[0].encoding.main
    with closing(loader_for(group.source, members, Hardware(), backend, 1)) as loader:
        requests = scoring_requests(samples, loader.framing, group.source.shapes.sizes, Share(0, 1, 1), group.inputs)
        for sample, batch in zip(samples.tolist(), loader.batches(requests), strict=True):
            if not batch.weights[0]:
                continue
            windows, batch = (batch.windows[0] / batch.sizes[0].tile(2)).numpy(), backend.place(batch)
            inputs = (
                batch.inputs.split([member.encoding.input_width for member in members], 1)
                if group.inputs is not None
                else None
            )
            own = [batch._replace(inputs=inputs[place]) if inputs else batch for place in range(len(members))]
            chosen = name
            if chosen is None and len(members) > 1 and target.kind not in ("binary", "regression"):
                with torch.no_grad():
                    tables = [to_scores(target, network(each)) for network, each in zip(networks, own, strict=True)]
                chosen = int(torch.cat(tables).mean(0).argmax())
            found = [find_evidence(network, each, target, chosen) for network, each in zip(networks, own, strict=True)]
            tables = [
                to_scores(member.encoding.main, each.logits, target)
                for member, each in zip(members, found, strict=True)
            ]
            score = in_units(target, torch.stack(tables).mean(0).cpu().numpy())[0, found[0].name]
            views = iter(zip(np.mean([each.maps for each in found], 0), windows, strict=False))
            drawn = [(image, *_drawn(pixels, places, views)) for image, pixels, places in _images(group.source, sample)]
            peak = max(heat.max() for _, _, heat, _ in drawn) or 1
            for image, picture, heat, place in drawn:
                yield Drawing(sample, image, found[0].name, float(score), picture, heat / peak, place)


def _images(source: Dataset | RawSamples, sample: int) -> Iterator[tuple[str, np.ndarray, list[Place]]]:
    """Shards don't hold the originals, so there each stored crop or patch stands for itself."""
    if isinstance(source, RawSamples):
        yield from source.originals(sample)
        return
    for image in [sample] if source.views is None else source.views.images[sample].tolist():
        if image >= 0:
            pixels = read_pixels(HeldFile("", source.read_image(image)))
            yield source.image_ids[image].as_py(), pixels, [Place(slice(0, len(pixels)), slice(0, pixels.shape[1]))]


def _drawn(
    pixels: np.ndarray, places: list[Place], views: Iterator[tuple[np.ndarray, np.ndarray]]
) -> tuple[Image.Image, np.ndarray, tuple[int, int]]:
    """The peak is found at each place's own scale, where the picture may be too coarse to show it."""
    small = thumbnail(pixels, _SIDE) * (255 / np.iinfo(pixels.dtype).max)
    heat, peaks = np.zeros(small.shape[:2], np.float32), []
    for place, (evidence, window) in zip(places, views, strict=False):
        spans = np.array([[each.start, each.stop] for each in place[:2]])
        edges = spans * np.divide(heat.shape, pixels.shape[:2])[:, None]
        part = heat[tuple(slice(int(start), max(int(start) + 1, round(stop))) for start, stop in edges)]
        fine, coarse = (
            laid_over(evidence, window, size)[:, :: 1 - 2 * place.mirrored] for size in ((256, 256), part.shape)
        )
        np.maximum(part, coarse, out=part)
        y, x = spans[:, 0] + (np.array(np.unravel_index(fine.argmax(), fine.shape)) + 0.5) / 256 * np.diff(spans)[:, 0]
        peaks.append((fine.max(), (int(x), int(y))))
    picture = Image.fromarray(np.broadcast_to(small, (*heat.shape, 3)).round().astype(np.uint8))
    return picture, heat, max(peaks)[1]
