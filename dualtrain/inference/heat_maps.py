"""Saliency maps, carried back from the model's input through regions, patches and views to the images as they came."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np
import torch
from PIL import Image

from dualtrain.backends.protocol import Backend
from dualtrain.images.false_colour import in_colour, stretched
from dualtrain.inference.attention import Attention, along_the_scan, over_slides
from dualtrain.inference.job import InferenceJob, loader_for
from dualtrain.inference.originals import PICTURE_SIDE, Original, stored_originals
from dualtrain.inference.raw import RawSamples
from dualtrain.inference.trained import Member
from dualtrain.loading.batch import Batch
from dualtrain.loading.loader import Loader, Request
from dualtrain.loading.requests import scoring_requests
from dualtrain.loading.sampler import Share
from dualtrain.models.saliency import find_saliency, logits_of
from dualtrain.packing.regions.maps import thumbnail
from dualtrain.recipe.schema import Hardware
from dualtrain.reporting.heat import laid_over
from dualtrain.tasks.vector import vector_task

_FEW_PIXELS = 12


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


def drawings(inference_job: InferenceJob, name: int | None, backend: Backend) -> Iterator[Drawing | Attention]:
    """The mean of the members, which are folds of one run. Unreadable samples are left out.

    A slide's or a scan's drawings are followed by its attention.
    """
    (group,), members = inference_job.groups, list(inference_job.members)
    task, source = vector_task(members[0].encoding.main, "explain"), group.source
    networks = [member.network(backend) for member in members]
    edges = np.cumsum([0, *(member.encoding.input_width for member in members)]).tolist()
    whole, is_data = bool(source.shapes.bag and source.shapes.bag.scores_all), members[0].packing.bands is not None
    with closing(loader_for(source, members, Hardware(), backend, 1)) as loader:

        def chunks(request: Request, member: int) -> Iterator[Batch]:
            for batch, _ in loader.chunks([request], whole):
                yield backend.place(batch._replace(inputs=batch.inputs[:, edges[member] : edges[member + 1]]))

        for request in scoring_requests(
            inference_job.samples, loader.cropping, source.shapes.sizes, Share(0, 1, 1), group.inputs
        ):
            sample, windows = int(request.samples[0]), _windows(loader, request, whole)
            if not windows:
                continue
            own, chosen = [partial(chunks, request, member) for member in range(len(members))], name
            if chosen is None and len(members) > 1 and task.explained_name is None:
                tables = [
                    members[0].encoding.activate(logits_of(network, each))
                    for network, each in zip(networks, own, strict=True)
                ]
                chosen = int(torch.cat(tables).mean(0).argmax())
            found = [find_saliency(network, each, task, chosen) for network, each in zip(networks, own, strict=True)]
            tables = [member.encoding.activate(each.logits, task) for member, each in zip(members, found, strict=True)]
            mean = torch.stack(tables).mean(0).cpu().numpy()
            # With a gallery, what is explained is the classifier that was trained.
            score = (mean if task.uses_gallery else task.scores([mean], []))[0, found[0].name]
            seen = dict(zip(windows, zip(windows.values(), *(each.maps for each in found), strict=True), strict=True))
            views = map(seen.get, count())
            slides: list[Original] = []
            originals = source.originals(sample) if isinstance(source, RawSamples) else stored_originals(source, sample)
            if members[0].packing.tiling:
                originals = iter(slides := list(originals))
            drawn = [(each.name, *done) for each in originals if (done := _drawn(each, views, is_data))]
            peak = max(heat.max() for _, _, heat, _ in drawn) or 1
            for image, picture, heat, place in drawn:
                yield Drawing(sample, image, found[0].name, float(score), picture, heat / peak, place)
            if found[0].attention is not None and is_slide_or_scan(members[0]):
                files = source.files_of(sample)
                weights = np.full(sum(file.images for file in files), np.nan, np.float32)
                weights[list(windows)] = np.mean([each.attention for each in found if each.attention is not None], 0)
                pictures = list(over_slides(slides, weights)) or [along_the_scan(weights)]
                yield Attention(sample, files, weights, pictures)


def is_slide_or_scan(member: Member) -> bool:
    packing, recipe = member.packing, member.recipe
    return bool(packing.makes_bags or packing.series or recipe.model.reads_order or recipe.data.image_label)


def _windows(loader: Loader, request: Request, whole: bool) -> dict[int, np.ndarray]:
    """By the views that the model sees: the input's place in each, as shares. Empty if the sample is unreadable."""
    windows: dict[int, np.ndarray] = {}
    with closing(loader.chunks([request], whole)) as chunks:
        for batch, chunk in chunks:
            if not batch.weights[0]:
                return {}
            views = range(batch.sizes.shape[1]) if chunk.views is None else chunk.views[0].tolist()
            shares = (batch.windows[0] / batch.sizes[0].tile(2)).numpy()
            windows |= {view: shares[at] for at, view in enumerate(views) if batch.sizes[0, at, 0]}
    return windows


def _drawn(
    original: Original, views: Iterator[tuple[np.ndarray, ...] | None], is_data: bool
) -> tuple[Image.Image, np.ndarray, tuple[int, int]] | None:
    """Each view is its window and the members' maps. None if the model saw nothing of this picture.

    The peak is found at each place's own scale, where the picture may be too coarse to show it.
    """
    seen = [(place, view) for place, view in zip(original.places, views, strict=False) if view]
    if not seen:
        return None
    small = thumbnail(original.pixels, PICTURE_SIDE) / np.iinfo(original.pixels.dtype).max
    heat, peaks = np.zeros(small.shape[:2], np.float32), []
    for place, (window, *maps) in seen:
        saliency, spans = np.mean(maps, 0), np.array([[each.start, each.stop] for each in place[:2]])
        edges = spans * np.divide(heat.shape, original.size)[:, None]
        region = heat[tuple(slice(int(start), max(int(start) + 1, round(stop))) for start, stop in edges)]
        fine, coarse = (
            laid_over(saliency, window, size)[:, :: 1 - 2 * place.mirrored] for size in ((256, 256), region.shape)
        )
        # In so few pixels, the peak could be missed.
        np.maximum(region, fine.max() if max(region.shape) < _FEW_PIXELS else coarse, out=region)
        y, x = spans[:, 0] + (np.array(np.unravel_index(fine.argmax(), fine.shape)) + 0.5) / 256 * np.diff(spans)[:, 0]
        peaks.append((fine.max(), (int(x), int(y))))
    return Image.fromarray(in_colour(stretched(small) if is_data else small)), heat, max(peaks)[1]
