"""Masks as shapes, which pycocotools draws: COCO's JSON, and GeoJSON in pixels or in a GeoTIFF's coordinates."""

import json
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dualtrain.errors import UserError, one_line
from dualtrain.images.files import File
from dualtrain.images.formats import is_tiff
from dualtrain.images.rasters import Rectangle
from dualtrain.packing.masks.source import FOREGROUND, Mask, MaskSource, Size, of_shapes, places_of
from dualtrain.packing.samples import Samples

_CLASS_KEYS = ("classification", "class", "class_name", "label", "category")
_FAULTS = (KeyError, TypeError, ValueError, IndexError, AttributeError)


class _Polygon(NamedTuple):
    label: str
    rings: list[np.ndarray]
    """[points, 2] of x and y: the outline, and then any holes."""


def coco_masks(path: Path, samples: Samples, size_of: Callable[[int], Size | None]) -> MaskSource:
    """An image that the file lists without an annotation has an empty mask."""
    content, shapes = read_json(path), defaultdict(list)
    try:
        names = {each["id"]: str(each["name"]) for each in content["categories"]}
        places = places_of([each["file_name"] for each in content["images"]], samples, path)
        images = {each["id"]: each for each in content["images"] if each["file_name"] in places}
        sizes = {places[each["file_name"]]: (int(each["height"]), int(each["width"])) for each in images.values()}
        for each in (each for each in content["annotations"] if each["image_id"] in images):
            if not each["segmentation"]:
                raise ValueError(f"annotation {each.get('id')} has only a box")
            index = places[images[each["image_id"]]["file_name"]]
            shapes[index].append((names[each["category_id"]], each["segmentation"]))
    except _FAULTS as error:
        raise UserError(
            f"{path} is not COCO's JSON with segmentations ({type(error).__name__}: {one_line(error)}). For GeoJSON, "
            "give a folder with a file for each image."
        ) from None
    classes = [name for name in dict.fromkeys(names.values()) if any(name == a for s in shapes.values() for a, _ in s)]
    if not classes:
        raise UserError(f"{path} has no annotation for any of the images, such as {samples.ids[0]}.")

    def planes(index: int, size: Size) -> Mask:
        if sizes.get(index, size) != size:
            raise UserError(f"{path} has {samples.ids[index]} as {sizes[index]} px, and the upright image is {size}.")
        mask = np.zeros((len(classes), *size), np.uint8)
        for label, shape in shapes.get(index, ()):
            try:
                mask[classes.index(label)] |= _drawn(shape, size)
            except _FAULTS as error:
                raise UserError(f"{path} has a damaged shape for {samples.ids[index]}: {one_line(error)}.") from None
        return lambda rectangle: mask[(slice(None), *rectangle.slices)]

    return of_shapes(classes, np.isin(np.arange(len(samples)), list(sizes)), planes, size_of)


def geojson_masks(files: list[Path | None], samples: Samples, size_of: Callable[[int], Size | None]) -> MaskSource:
    classes = sorted({each.label for file in files if file for each in _polygons(file)})
    if not classes:
        raise UserError("The GeoJSON files hold no polygon, so there is nothing to learn.")

    def planes(index: int, size: Size) -> Mask:
        file = files[index]
        polygons = _in_pixels(list(_polygons(file)), samples.path(index), size, file) if file else []
        lows, highs = (
            np.array([end(each.rings[0], 0) for each in polygons]).reshape(-1, 2) for end in (np.min, np.max)
        )

        def read(rectangle: Rectangle) -> np.ndarray:
            mask, corner = np.zeros((len(classes), *rectangle[2:]), np.uint8), np.array(rectangle[1::-1])
            for at in np.flatnonzero(((highs >= corner) & (lows <= corner + rectangle[:1:-1])).all(1)):
                outline, *holes = (
                    _drawn([(ring - corner).ravel().tolist()], rectangle[2:]) for ring in polygons[at].rings
                )
                mask[classes.index(polygons[at].label)] |= outline & ~np.any(holes, 0)
            return mask

        return read

    return of_shapes(classes, np.array([each is not None for each in files]), planes, size_of)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Can't read {path} as JSON: {one_line(error)}.") from None


def _drawn(shape: Any, size: tuple[int, ...]) -> np.ndarray:
    """`shape` is COCO's `segmentation`: a list of polygons, or a run-length code."""
    try:
        from pycocotools import mask as coco
    except ImportError:
        raise UserError("Drawing polygons needs pycocotools. Run: pip install 'dualtrain[segmentation]'") from None
    if isinstance(shape, list):
        if not (shape := [each for each in shape if len(each) >= 6]):
            return np.zeros(size, np.uint8)
        shape = coco.merge(coco.frPyObjects(shape, *size))
    elif isinstance(shape["counts"], list):
        shape = coco.frPyObjects(shape, *size)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # pycocotools lags behind NumPy.
        return coco.decode(shape)


def _polygons(file: Path) -> Iterator[_Polygon]:
    content = read_json(file)
    try:
        for feature in content if isinstance(content, list) else content.get("features", [content]):
            geometry, properties = feature.get("geometry", feature) or {}, feature.get("properties") or {}
            label = next((properties[key] for key in _CLASS_KEYS if properties.get(key) is not None), FOREGROUND)
            if geometry and geometry["type"] not in ("Polygon", "MultiPolygon"):
                raise ValueError(f"a {geometry['type']} covers no area")
            several = (
                [geometry["coordinates"]] if geometry.get("type") == "Polygon" else geometry.get("coordinates", [])
            )
            for rings in filter(None, several):
                points = [np.array(ring, float)[:, :2] for ring in rings]
                yield _Polygon(str(label["name"] if isinstance(label, dict) else label), points)
    except _FAULTS as error:
        raise UserError(f"{file} is not GeoJSON of polygons ({type(error).__name__}: {one_line(error)}).") from None


def _in_pixels(polygons: list[_Polygon], image: File, size: Size, file: Path) -> list[_Polygon]:
    """Beside a GeoTIFF, the coordinates are those of its map. dualtrain does not convert between projections."""
    if (matrix := _pixels_to_map(image)) is not None:
        inverse = np.linalg.inv(matrix[:, :2])
        polygons = [
            each._replace(rings=[(ring - matrix[:, 2]) @ inverse.T for ring in each.rings]) for each in polygons
        ]
    inside = [
        ((each.rings[0].max(0) > 0) & (each.rings[0].min(0) < size[::-1])).all()
        and np.ptp(each.rings[0], axis=0).max() >= 1
        for each in polygons
    ]
    if polygons and not any(inside):
        units = "the pixels of the image" if matrix is None else "the GeoTIFF's own coordinate system"
        raise UserError(f"No polygon of {file} covers a pixel of {image.name}. Give its coordinates in {units}.")
    return [each for each, kept in zip(polygons, inside, strict=True) if kept]


def _pixels_to_map(image: File) -> np.ndarray | None:
    """[2, 3], from a pixel's corner as x, y and 1."""
    from tifffile import TiffFile

    with image.open("rb") as file:
        if not is_tiff(file):
            return None
        with TiffFile(file) as tiff:
            tags, keys = tiff.pages.first.tags, tiff.geotiff_metadata or {}
            whole, scale, tie = (tags.valueof(code) for code in (34264, 33550, 33922))
    if whole is not None:
        matrix = np.reshape(whole, (4, 4))[:2, [0, 1, 3]]
    elif scale is not None and tie is not None:
        matrix = np.array([[scale[0], 0, tie[3] - tie[0] * scale[0]], [0, -scale[1], tie[4] + tie[1] * scale[1]]])
    else:
        return None
    if keys.get("GTRasterTypeGeoKey") == 2:  # The coordinates are those of a pixel's centre.
        matrix[:, 2] -= matrix[:, :2].sum(1) / 2
    return matrix
