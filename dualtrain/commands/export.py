"""`dualtrain.export`."""

import copy
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from dualtrain.commands.load import Predictor, Segmenter
from dualtrain.errors import RunError, UserError, one_line
from dualtrain.images.instruments import Bands
from dualtrain.images.settings import Packing
from dualtrain.inference.ensemble import Ensemble, Runs
from dualtrain.inference.exporting import graphs, timm_folder
from dualtrain.inference.exporting.masks import PortableMasks
from dualtrain.inference.exporting.portable import Portable
from dualtrain.inference.exporting.trials import Trial, trials
from dualtrain.inference.given import SAMPLE
from dualtrain.inference.inputs import RawOptions
from dualtrain.inference.trained import TrainedRun
from dualtrain.loading.cropping import Cropping
from dualtrain.notebook_display import Shown
from dualtrain.plugin_guard import naming_plugin_lines
from dualtrain.plugins import Plugins, load_plugins
from dualtrain.recipe.schema import Hardware, Views
from dualtrain.recipe.values import ImageSizeLike
from dualtrain.runs.validated import own_data
from dualtrain.system.addresses import check_paths
from dualtrain.system.atomic import writing
from dualtrain.system.outputs import check_output, replacing
from dualtrain.tasks.vector import vector_task

FORMAT, VERSION = "dualtrain-export", 1
TOLERANCE = 1e-4
_KIND = "an export"
_BY_EXTENSION = {".onnx": "onnx", ".pt2": "torch", ".pt": "torch", "": "timm"}


@dataclass(frozen=True)
class ExportResult(Shown):
    """What `export` wrote, and what its caller must do to an image first."""

    path: Path
    format: str
    classes: list[str]
    inputs: dict[str, str]
    """Each one's type and axes."""
    steps: list[str]
    """What was done in packing, and is the caller's to repeat."""
    difference: float
    """The largest from `predict`'s scores, on the images that it was checked with. For masks, a share of pixels."""


@naming_plugin_lines()
def export(
    run: Runs,
    out: str | Path,
    *,
    format: Literal["onnx", "torch", "timm"] | None = None,
    flips: str | None = None,
    image_size: ImageSizeLike | None = None,
    plugins: Plugins = (),
) -> ExportResult:
    """Write a run, the mean of several runs or folds, or a saved blend, as one model that works without dualtrain.

    By default the extension of `out` tells the format.
    """
    check_paths(out=out)
    path = Path(out).expanduser()
    kind = format or _BY_EXTENSION.get(path.suffix.lower())
    if kind not in ("onnx", "torch", "timm"):
        raise UserError("Give --format onnx, torch or timm.")
    if kind == "onnx":
        graphs.check_onnx()
    path = _checked_destination(out, kind)
    load_plugins(plugins)
    given = Ensemble.open(run, flips, image_size)
    if kind == "timm" and (len(given.runs) > 1 or given.flips != "none" or given.saved):
        raise UserError(
            f"--format timm holds one bare model: name one, such as {given.runs[0].address}, without --flips."
        )
    ensemble, bits = replace(given, runs=list(map(_after_cutting, given.runs))), _bits(given.runs[0])
    _check_one_input(given.runs)
    _check_heads(given.runs)
    steps = list(dict.fromkeys(step for each in given.runs for step in _caller_steps(each, bits, kind)))
    masks = ensemble.settings.has_masks
    module: Any = (PortableMasks if masks else Portable)(ensemble, bits)
    first = ensemble.runs[0]
    numbers = list(module.numbers.values())
    tried = list(
        trials(
            first.recipe.train.image_size,
            bits,
            first.encoding.scales,
            first.card.views,
            numbers,
            module.category_columns,
        )
    )
    inputs = {name: _described(name, values, "sizes" in tried[0].inputs) for name, values in tried[0].inputs.items()}
    predictor = (Segmenter if masks else Predictor)(
        ensemble, Hardware(precision="fp32", micro_batch=1), "cpu", RawOptions()
    )
    if kind == "timm":
        with (
            writing(path),
            tempfile.TemporaryDirectory(dir=path if path.is_dir() else path.parent, prefix=".") as scratch,
        ):
            module.models[0] = timm_folder.write_timm(Path(scratch), given.runs[0], steps)
            difference = _checked(predictor, ensemble, tried, lambda each: graphs.run_module(module, each))
            path.mkdir(exist_ok=True)
            for name in timm_folder.FILES:
                with replacing(path / name, _KIND) as partial:
                    (Path(scratch) / name).replace(partial)
        inputs = {}
    else:
        about = {"format": FORMAT, "version": VERSION, "task": ensemble.task.kind, "inputs": inputs, "steps": steps}
        about |= {"numbers": list(module.numbers), "categories": module.category_columns, "flips": given.flips}
        tuned = all((each.folder.finished_summary() or {}).get("metrics", {}).get("threshold") for each in given.runs)
        about["threshold"] = ensemble.threshold("saved") if tuned else None
        with replacing(path, _KIND) as partial:
            runner = _written(kind, partial, module, tried[0], {"classes": predictor.classes, "dualtrain": about})
            difference = _checked(predictor, ensemble, tried, runner)
    return ExportResult(path, kind, predictor.classes, inputs, steps, difference)


def _checked_destination(out: str | Path, kind: str) -> Path:
    if kind != "timm" or not Path(out).expanduser().exists():
        return check_output(out, _KIND, "OUT")
    if (folder := Path(out).expanduser()).is_file():
        raise UserError(f"OUT {out} is a file, and --format timm writes a folder: choose another name.")
    for name in timm_folder.FILES:
        check_output(folder / name, _KIND, "OUT")
    return folder


def _check_one_input(runs: list[TrainedRun]) -> None:
    """The runs may shrink and normalise the caller's images each in its own way, but must take the same ones."""

    def taken(run: TrainedRun) -> object:
        packing, views = run.packing, run.recipe.data.views
        return (
            packing.roi,
            packing.levels_mean,
            packing.frames,
            views,
            run.card.views,
            run.encoding.channels,
            _bits(run),
        )

    if others := [run.address for run in runs[1:] if taken(run) != taken(runs[0])]:
        raise UserError(
            f"{runs[0].address} and {others[0]} take other regions, views, channels or depths, so no one input serves "
            "both. Export each by itself."
        )


def _check_heads(runs: list[TrainedRun]) -> None:
    for run in runs:
        pool, views = run.recipe.model.view_pool, run.recipe.data.views
        if run.card.views == 1:
            continue
        if run.encoding.image_task:
            fault = "scores for each image of a bag, which an export does not give"
        elif pool == "gru":
            fault = "a GRU, whose loop can't be exported for bags of any length"
        elif pool == "transformer" and run.packing.tiling:
            fault = "a transformer that needs each tile's coordinates, which an export does not take"
        elif pool == "transformer" and views and views.keeps_all and not views.scores_all:
            fault = "a transformer that is scored on a part of each bag, whose positions an export does not take"
        else:
            continue
        raise UserError(f"{run.address} has {fault}. Use `dualtrain.load` or `predict` instead.")


def _after_cutting(run: TrainedRun) -> TrainedRun:
    """The run as it takes the caller's crops and patches, with nothing lost to JPEG."""
    plain, roi = copy.copy(run), run.packing.roi
    plain.packing = Packing((roi.patch_size,) * 2 if roi and roi.patches else run.packing.size, "png")
    if run.recipe.data.fit == "tile":
        plain.packing = replace(plain.packing, size=None)
    if run.packing.bands:
        plain.packing = replace(plain.packing, format=None, bands=Bands(count=run.encoding.channels))
    views = Views.model_construct(by=[SAMPLE], count=run.card.views) if run.card.views > 1 else None
    plain.recipe = run.recipe.model_copy(update={"data": run.recipe.data.model_copy(update={"views": views})})
    return plain


def _bits(run: TrainedRun) -> int:
    return (
        run.card.bits or own_data(run.folder, "To tell its images' depth, which it did not record, export").shapes.bits
    )


def _caller_steps(run: TrainedRun, bits: int, kind: str) -> Iterator[str]:
    packing, roi, views = run.packing, run.packing.roi, run.recipe.data.views
    if roi and roi.finds:
        option = next(f"--roi-{name}" for name in ("foreground", "boxes", "masks", "run") if getattr(roi, name))
        yield (
            f"Cut out up to {roi.patches} patches of {roi.patch_size} px from the region, as `pack {option}` did."
            if roi.patches
            else f"Cut out the region, with a margin of {roi.margin:.0%}, as `pack {option}` did."
        )
    if roi and roi.mirror:
        yield f"Mirror each image whose foreground does not lie on the {roi.mirror}, as `pack --mirror` did."
    if (bands := packing.bands) and bands.options != Bands().options:
        yield f"Choose the channels, and map their values to {bits} bits, as `pack {bands.options}` did."
    if packing.tiling:
        yield f"Cut tiles of {packing.tiling.size} px at {packing.tiling.mpp:g} micrometres a pixel from the tissue."
    if packing.frames:
        yield "Give a file's frames as one sample."
    if views and views.by:
        most = "all" if views.scores_all else f"up to {views.count}"
        yield f"Give {most} views of one {' and '.join(views.by)} as one sample."
    if run.recipe.model.view_pool == "transformer":
        yield "Give a sample's images in their order, and any padding last."
    if packing.bits == 8 and not (bands and bands.windows):
        yield "Scale images of 16 bits to 8, by dividing by 257."
    if (kind == "timm" or run.recipe.data.fit == "tile") and packing.size:
        yield f"Shrink larger images to fit {packing.size[0]}x{packing.size[1]} px, with a bicubic filter."
    if kind == "timm" and bits == 16:
        yield "Divide images of 16 bits by 65535" + ("." if bands else ", and repeat their one channel three times.")
    if bands or run.recipe.data.fit == "tile":
        return
    if (
        bits == 8
        and packing.format != "png"
        and not packing.lossless
        and (roi or packing.size or packing.format or packing.makes_bags)
    ):
        which = "the images" if roi or packing.format or packing.makes_bags else "the images that it shrank"
        yield f"`pack` stored {which} as JPEG of quality {packing.quality}. Without that, their scores differ a little."
    twice = np.multiply(run.recipe.train.image_size, 2 / np.sqrt(run.recipe.augment.crop_scale[0]))
    box = (roi.patch_size,) * 2 if roi and roi.patches else packing.size
    if packing.format != "png" and (box is None or Cropping.of(run.recipe).reductions(np.array([box]))[0] > 1):
        yield (
            f"`predict` decodes a JPEG from about {twice[0]:.0f}x{twice[1]:.0f} px straight to a smaller size. Decoded "
            "whole, its scores differ a little."
        )


def _described(name: str, values: np.ndarray, bags: bool) -> str:
    return f"{values.dtype} [{', '.join([*graphs.free_axes(name, bags), str(values.shape[-1])])}]"


def _written(kind: str, path: Path, module: Portable, trial: Trial, metadata: dict[str, Any]) -> graphs.Runner:
    try:
        return (graphs.write_onnx if kind == "onnx" else graphs.write_torch)(path, module, trial.inputs, metadata)
    except (UserError, OSError):
        raise
    except Exception as error:
        other = " Try --format torch." if kind == "onnx" else ""
        cause = error.__cause__ or error  # The exporter's own message only says where to report it.
        raise RunError(f"torch {torch.__version__} can't export this model ({one_line(cause)}).{other}") from error


def _share_of_other_pixels(scores: np.ndarray, masks: np.ndarray) -> float:
    """Pixels whose scores all but tie may go either way."""
    if masks.ndim == 4:
        return float((np.where(masks.transpose(0, 2, 3, 1), 0.5 - scores, scores - 0.5) > TOLERANCE).mean())
    return float((scores.max(3) - np.take_along_axis(scores, masks[..., None], 3)[..., 0] > TOLERANCE).mean())


def _checked(predictor: Predictor, ensemble: Ensemble, tried: list[Trial], runner: graphs.Runner) -> float:
    """A regression's values are compared in units of their spread, where that is above 1."""
    differences = []
    for trial in tried:
        try:
            scores = runner(trial.inputs)
        except Exception as error:
            raise RunError(
                f"The export fails on images of {trial.inputs['images'].shape}, so it was not kept ({one_line(error)})."
            ) from error
        if isinstance(predictor, Segmenter):
            differences.append(_share_of_other_pixels(scores, np.stack(predictor(trial.images))))
            continue
        gaps = np.abs(scores - predictor(trial.images, trial.table))
        differences.append((gaps / np.maximum(1, vector_task(ensemble.task, "export").score_scale)).max())
    if not (difference := float(np.max(differences))) <= TOLERANCE:
        raise RunError(f"The export's scores differ from predict's by {difference:.2g}, so it was not kept.")
    return difference
