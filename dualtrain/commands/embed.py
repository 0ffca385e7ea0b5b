"""`dualtrain.embed`."""

from functools import partial
from pathlib import Path

import numpy as np

from dualtrain.backends.exchange import on_writer
from dualtrain.backends.protocol import Backend
from dualtrain.backends.selection import choose_launcher
from dualtrain.console import tell
from dualtrain.data.dataset import Dataset
from dualtrain.dataframes import Frame
from dualtrain.errors import UserError
from dualtrain.inference.features import KIND, Features, read_features, write_features
from dualtrain.inference.inputs import RawOptions, identities_of
from dualtrain.inference.job import InferenceJob, scoring_hardware
from dualtrain.inference.trained import Backbone, Member, TrainedRun
from dualtrain.plugin_guard import naming_plugin_lines, with_plugins
from dualtrain.plugins import Plugins, load_plugins
from dualtrain.recipe.loading import Overrides, RecipeLike, is_recipe, load_recipe
from dualtrain.recipe.schema import Hardware
from dualtrain.resolving.resolver import resolve
from dualtrain.runs.lineage_file import lineage_of
from dualtrain.system.addresses import check_paths, check_tables
from dualtrain.system.outputs import check_output


@naming_plugin_lines()
def embed(
    model: RecipeLike,
    out: str | Path,
    overrides: Overrides = (),
    *,
    input: str | Path | Frame | None = None,
    images: str | Path | None = None,
    image_column: str | None = None,
    roi_masks: str | Path | None = None,
    roi_run: str | Path | None = None,
    table: str | Path | Frame | None = None,
    flips: str = "none",
    plugins: Plugins = (),
    backend: str = "auto",
    precision: str = "auto",
    micro_batch: int | None = None,
) -> Features:
    """Write the features of a finished run, or of a recipe's untrained backbone, as Parquet.

    `input` is as in `predict`. By default it is the data of the run or recipe.
    """
    check_paths(model=None if is_recipe(model) else model, out=out, images=images)
    check_tables(input=input, table=table)
    hardware, files = scoring_hardware(backend, precision, micro_batch, "embed"), load_plugins(plugins)
    path = check_output(out, KIND, inputs=[input, table])
    member: Member
    if is_recipe(model):
        resolved = resolve(load_recipe(model, overrides), learns=False)
        resolved.announce()
        recipe, own = resolved.recipe, resolved.dataset
        tell(own.notes)
        member = Backbone.of("The recipe", recipe, own.packing, own.shapes)
        lineage = resolved.ancestors()
    elif overrides:
        raise UserError("Overrides apply to a recipe, not to a finished run.")
    else:
        member = TrainedRun(str(model))
        lineage = lineage_of(str(model))
    given = (
        input if input is not None else own if is_recipe(model) else Dataset(member.recipe.data, packing=member.packing)
    )
    launcher = choose_launcher(hardware)
    inference_job = InferenceJob.on([member], given, RawOptions(images, image_column, roi_masks, roi_run, table), flips)
    source = inference_job.source
    trained_on = identities_of(source).trained_by_any(lineage) if lineage else np.zeros(len(source.ids), bool)
    launcher.launch(partial(with_plugins, files, partial(_embed_on, inference_job, trained_on, hardware, path)))
    return read_features(path)


def _embed_on(
    inference_job: InferenceJob, trained_on: np.ndarray, hardware: Hardware, path: Path, backend: Backend
) -> None:
    outputs = inference_job.outputs(hardware, backend, features=True)
    values = np.where(outputs.readable[:, None], outputs.values[0], np.nan)
    on_writer(backend, partial(write_features, path, inference_job.source.ids, values, outputs.readable, trained_on))
