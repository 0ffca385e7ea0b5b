"""`dualtrain.explain`."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

from dualtrain.backends.eager.apart import backend_apart
from dualtrain.backends.eager.tf32 import exact_as
from dualtrain.console import say, tell
from dualtrain.data.dataset import Dataset
from dualtrain.dataframes import Frame, Tabular
from dualtrain.errors import RunError, UserError, quoted, suggest
from dualtrain.inference.attention import Attention
from dualtrain.inference.ensemble import Ensemble
from dualtrain.inference.heat_maps import drawings, is_slide_or_scan
from dualtrain.inference.inputs import RawOptions
from dualtrain.inference.job import InferenceJob
from dualtrain.notebook_display import picture_html
from dualtrain.plugin_guard import naming_plugin_lines
from dualtrain.plugins import Plugins, load_plugins
from dualtrain.reporting.heat import coloured
from dualtrain.runs.blend_file import is_blend
from dualtrain.runs.image_rows import by_row, image_rows
from dualtrain.runs.predictions import write_table
from dualtrain.runs.review import MISTAKES
from dualtrain.runs.validated import own_data, stored_validation
from dualtrain.system.addresses import check_paths, check_tables
from dualtrain.system.outputs import Written, check_output

_INDEX, _COLUMNS = "heat-maps.csv", ("id", "image", "label", "score", "peak_x", "peak_y", "strength", "file")
_TABLE, _PICTURE = "a table of heat maps", "a heat map"
_ATTENTION, _KEPT_SIDE = "attention.csv", 256


@dataclass(frozen=True)
class HeatMap:
    """The saliency map of one image."""

    id: str
    """The sample's."""
    image: str
    """Differs from `id` where a sample has several files."""
    label: str
    """The class, label or column that is explained."""
    score: float
    peak: tuple[int, int]
    """x and y, in the pixels of the upright image."""
    heat: np.ndarray
    """float32, stretched over the whole image, and at most 256 a side. A sample's strongest place is 1."""
    path: Path


@dataclass(frozen=True)
class ExplainResult(Tabular):
    """The heat maps that `explain` drew."""

    path: Path
    maps: list[HeatMap]
    unreadable: list[str] = field(default_factory=list)
    """The ids of the samples that could not be read, and have no map."""
    attention: pa.Table | None = None
    """The rows of attention.csv: each tile's or slice's weight in the pooling. None if no attention was drawn."""

    def _repr_html_(self) -> str:
        shown = [each for each in self.maps[:MISTAKES] if each.path.exists()]
        pictures = (
            picture_html(m.path.read_bytes(), "image/jpeg", f"{m.image}: {m.label} {m.score:.3g}") for m in shown
        )
        return "".join(pictures) + super()._repr_html_()

    def to_arrow(self) -> pa.Table:
        rows = [(m.id, m.image, m.label, m.score, *m.peak, float(m.heat.max()), m.path.name) for m in self.maps]
        return pa.table(dict(zip(_COLUMNS, zip(*rows, strict=True), strict=True)))


@naming_plugin_lines()
def explain(
    run: str | Path,
    input: str | Path | Frame | None = None,
    out: str | Path = "heat-maps",
    *,
    label: str | None = None,
    limit: int | None = None,
    images: str | Path | None = None,
    image_column: str | None = None,
    roi_masks: str | Path | None = None,
    roi_run: str | Path | None = None,
    table: str | Path | Frame | None = None,
    plugins: Plugins = (),
    device: str = "auto",
) -> ExplainResult:
    """Draw saliency maps, as Grad-CAM does, on the images of `input` or on a run's worst validation samples."""
    check_paths(run=run, out=out, images=images, roi_masks=roi_masks, roi_run=roi_run)
    check_tables(input=input, table=table)
    if limit is not None and (type(limit) is not int or limit < 1):
        raise UserError(f"--limit is {limit!r}: expected a count from 1.")
    if is_blend(str(run)):
        raise UserError(f"{run} is a file. explain takes one run's folder, also for a blend: name one of its runs.")
    folder = _folder(out, input, images, table)
    load_plugins(plugins)
    ensemble, backend = Ensemble.open(run), backend_apart(device, "fp32")
    if is_slide_or_scan(ensemble.runs[0]):
        check_output(f"{out}/{_ATTENTION}", _PICTURE, inputs=[input, table])
    if ensemble.settings.has_masks:
        raise UserError(f"{run} predicts masks, which need no heat map. Its report.html draws the worst of them.")
    names = ensemble.task.names
    if label is not None and str(label) not in names:
        raise UserError(f"--label: {run} predicts {quoted(names)}, not {label!r}.{suggest(str(label), names)}")
    if input is not None:
        inference_job = ensemble.on(input, RawOptions(images, image_column, roi_masks, roi_run, table))
        ensembles, ranks = [replace(inference_job, samples=inference_job.samples[:limit])], {}
    elif images or image_column or roi_masks or roi_run or table is not None:
        raise UserError("--images, --image-column, --table and the --roi options go with --input.")
    else:
        ranks = {sample: (rank, fold) for rank, (sample, fold) in enumerate(_worst(str(run), limit or MISTAKES))}
        ensembles = list(_by_fold(ensemble, ranks))
    count, models = sum(len(each.samples) for each in ensembles), len(ensembles[0].members)
    by_folds = f", each by {models} folds. One fold's folder as the run is quicker" if models > 1 else ""
    say(f"Explaining {count:,} sample(s){by_folds}.")
    written, maps, drawn = Written(folder), list[tuple[int, HeatMap]](), list[int]()
    attention: list[pa.Table] = []
    try:
        with exact_as("fp32"):
            for inference_job in ensembles:
                for each in drawings(inference_job, None if label is None else names.index(str(label)), backend):
                    rank, sample = (
                        ranks.get(each.sample, (each.sample,))[0],
                        inference_job.source.ids[each.sample].as_py(),
                    )
                    if isinstance(each, Attention):
                        attention.append(_saved_attention(each, ensemble, written, folder, rank + 1, sample))
                        continue
                    for earlier in () if maps else written.files(_PICTURE):
                        written.remove(earlier, _PICTURE)
                    path = _free_name(folder, rank + 1, each.image)
                    with written.replacing(path, _PICTURE) as partial:
                        coloured(each.picture, each.heat).save(partial, "JPEG", quality=90)
                    found = HeatMap(sample, each.image, names[each.name], each.score, each.peak, _kept(each.heat), path)
                    maps.append((rank, found))
                    drawn.append(each.sample)
    except RuntimeError as error:
        if not backend.is_out_of_memory(error):
            raise
        raise RunError(
            "A heat map takes a backward pass in fp32, which does not fit here. Try --device cpu."
        ) from error
    if not maps:
        raise UserError("None of the images is readable, so nothing was drawn.")
    unreadable = [
        name for inference_job in ensembles for name in inference_job.unreadable(np.isin(inference_job.samples, drawn))
    ]
    result = ExplainResult(folder, [each for _, each in sorted(maps, key=lambda pair: pair[0])], unreadable)
    write_table(folder / _INDEX, result.to_arrow(), _TABLE)
    if attention:
        result = replace(result, attention=pa.concat_tables(attention))
        write_table(folder / _ATTENTION, result.attention, _PICTURE)  # So the next call removes it with the pictures.
    if ensemble.runs[0].packing.roi and isinstance(ensembles[0].source, Dataset):
        tell([], ["Shards hold only the regions, so the maps are drawn on those. Raw images get them on the whole."])
    return result


def _saved_attention(
    attention: Attention, ensemble: Ensemble, written: Written, folder: Path, number: int, sample: str
) -> pa.Table:
    """Write its pictures, and return its rows."""
    for picture in attention.pictures:
        with written.replacing(_free_name(folder, number, sample, "attention"), _PICTURE) as partial:
            picture.save(partial, "JPEG", quality=90)
    rows = image_rows(ensemble.runs[0].packing, [sample], [attention.files])
    return rows.append_column(
        "attention", pa.array(by_row([attention.files], attention.weights[None]), from_pandas=True)
    )


def _worst(address: str, count: int) -> list[tuple[int, int]]:
    """Each one's place in the data, and its fold."""
    scored = stored_validation(address)
    scored = scored.take(np.flatnonzero(scored.readable))
    evaluator, scores = scored.evaluator(), scored.final_scores
    losses = evaluator.losses(scores, np.full(len(scores), evaluator.threshold(scores) or 0))
    rows = np.argsort(-losses, kind="stable")[:count]
    return list(zip(scored.cases.samples[rows].tolist(), scored.cases.folds[rows].tolist(), strict=True))


def _by_fold(ensemble: Ensemble, ranks: dict[int, tuple[int, int]]) -> Iterator[InferenceJob]:
    """A sample is explained by the model that did not train on it."""
    dataset = own_data(ensemble.runs[0].folder, "explain without --input")
    for number, run in enumerate(ensemble.runs):
        if samples := [sample for sample, (_, fold) in ranks.items() if fold == number]:
            inference_job = InferenceJob.on([run], dataset, RawOptions(), "none")
            yield replace(inference_job, samples=np.array(samples))


def _folder(out: str | Path, input: str | Path | Frame | None, images: str | Path | None, table: object) -> Path:
    folder = Path(out).expanduser()
    if folder.is_file():
        raise UserError(f"--out {out} is a file: name a folder.")
    for source in (Path(each).expanduser().resolve() for each in (input, images) if isinstance(each, str | Path)):
        if folder.resolve().is_relative_to(source):
            raise UserError(f"--out {out} lies within --input, where the pictures would count as images: name another.")
        if source.parent == folder.resolve() and Written(source.parent).kind_of(source):
            raise UserError(f"--out {out} holds the input, which the new pictures would replace: name another.")
    check_output(f"{out}/{_INDEX}", _TABLE, inputs=[input, table])
    return folder


def _free_name(folder: Path, number: int, image: str, kind: str = "heat") -> Path:
    stem = f"{number:04d}-" + re.sub(r"[^\w.-]+", "_", image.removesuffix(Path(image).suffix))[-50:]
    names = (folder / f"{stem}{f'-{repeat}' * (repeat > 1)}.{kind}.jpg" for repeat in range(1, 10**9))
    return next(path for path in names if not os.path.lexists(path))


def _kept(heat: np.ndarray) -> np.ndarray:
    """Small, since there may be thousands. Its strongest place keeps its value."""
    small = Image.fromarray(heat)
    small.thumbnail((_KEPT_SIDE, _KEPT_SIDE), Image.Resampling.BOX, None)
    return np.asarray(small) * (heat.max() / (np.asarray(small).max() or 1))
