"""The options of `predict`, `embed` and `probe`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import dualtrain
from dualtrain.cli.loading import load_command
from dualtrain.cli.options import Overrides, PluginFiles, RecipeFile, is_first_rank
from dualtrain.errors import RunError, quoted
from dualtrain.units import format_metrics

Images = Annotated[Path | None, typer.Option(help="The table's image folder.")]
ImageColumn = Annotated[str | None, typer.Option(help="The column that names the files.")]
RoiMasks = Annotated[Path | None, typer.Option(help="These images' masks, if the run used masks.")]
RoiRun = Annotated[str | None, typer.Option(help="The run that finds the regions, if it has moved.")]
Table = Annotated[str | None, typer.Option(help="More columns for shards, joined by id.")]
_FLIPS_HELP = "Test-time augmentation: average over mirrored images."
Flips = Annotated[str, typer.Option(metavar="none|horizontal|vertical|both", help=_FLIPS_HELP)]
SavedFlips = Annotated[str | None, typer.Option("--flips", metavar="none|horizontal|vertical|both", help=_FLIPS_HELP)]
ImageSize = Annotated[str | None, typer.Option(metavar="N|HxW", help="In place of the run's train.image_size.")]
Backend = Annotated[str, typer.Option(metavar="auto|cuda|cpu|xla")]
Precision = Annotated[str, typer.Option(metavar="auto|bf16|fp16|fp32")]
MicroBatch = Annotated[int | None, typer.Option(help="Images per forward pass.")]


def fail_for_unreadable(ids: list[str], consequence: str) -> None:
    """End with status 1, once all else is written, so that a script notices the gap."""
    if ids and is_first_rank():
        raise RunError(f"{len(ids):,} sample(s) are unreadable: {quoted(ids, 3)}. {consequence}")


def predict(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Finished runs to average, or a saved blend.")],
    input: Annotated[str, typer.Option(help="Shards, a folder of images, one image, or a table of them.")],
    out: Annotated[str, typer.Option(help="The CSV file to write, or a folder for masks.")],
    images: Images = None,
    image_column: ImageColumn = None,
    roi_masks: RoiMasks = None,
    roi_run: RoiRun = None,
    table: Table = None,
    flips: SavedFlips = None,
    image_size: ImageSize = None,
    pool_by: Annotated[str | None, typer.Option(metavar="A,B", help="One row for each group by these columns.")] = None,
    pool: Annotated[str | None, typer.Option(metavar="mean|max", help="Default: the run's task.pool.")] = None,
    threshold: Annotated[str | None, typer.Option(metavar="saved|X", help="Where a score means yes.")] = None,
    like: Annotated[str | None, typer.Option(help="A sample submission, whose rows and columns to write.")] = None,
    gallery: Annotated[str | None, typer.Option(help="Labelled shards to match against, for retrieval.")] = None,
    fill_unreadable: Annotated[
        bool, typer.Option("--fill-unreadable", help="Give an unreadable image the training set's mean scores.")
    ] = False,
    plugins: PluginFiles = None,
    backend: Backend = "auto",
    precision: Precision = "auto",
    micro_batch: MicroBatch = None,
) -> None:
    """Write predictions for new images. Exits with 1 if one can't be read."""
    options: dict[str, Any] = {name: value for name, value in locals().items() if value is not None}
    load_command("predict")
    result = dualtrain.predict(options.pop("runs"), **options)
    if is_first_rank():
        filled = (
            f" {len(result.unreadable)} unreadable got the filler." if result.unreadable and fill_unreadable else ""
        )
        what = "masks" if result.path and result.path.is_dir() else "rows"
        print(f"Wrote {result.samples} {what} to {result.path}.{filled}")
        if result.images is not None:
            print(f"Wrote {len(result.images)} rows, one for each image, to {result.images_path}.")
    if not fill_unreadable:
        remedy = "" if result.of_masks else " If every row needs one, add --fill-unreadable."
        fail_for_unreadable(result.unreadable, f"They have no prediction.{remedy}")


def embed(
    model: Annotated[str, typer.Argument(metavar="RUN|RECIPE", help="A finished run, or a recipe's bare backbone.")],
    out: Annotated[str, typer.Option(help="The Parquet file to write.")],
    overrides: Overrides = None,
    input: Annotated[str | None, typer.Option(help="As for predict. Default: the recipe's data.")] = None,
    images: Images = None,
    image_column: ImageColumn = None,
    roi_masks: RoiMasks = None,
    roi_run: RoiRun = None,
    table: Table = None,
    flips: Flips = "none",
    plugins: PluginFiles = None,
    backend: Backend = "auto",
    precision: Precision = "auto",
    micro_batch: MicroBatch = None,
) -> None:
    """Write each image's features."""
    options: dict[str, Any] = {name: value for name, value in locals().items() if value is not None}
    from dualtrain.recipe.loading import is_recipe

    if is_recipe(model):
        options["model"] = dualtrain.load_recipe(model, options.pop("overrides", ()))
    load_command("embed")
    result = dualtrain.embed(**options)
    if is_first_rank():
        print(f"Wrote {result.values.shape[1]} features of {len(result.ids)} samples to {result.path}.")
    fail_for_unreadable(result.unreadable, "Their features are NaN.")


def probe(
    recipe: RecipeFile,
    features: Annotated[Path, typer.Option(help="The file that embed wrote for the recipe's data.")],
    out: Annotated[str, typer.Option(help="The CSV file for the out-of-fold predictions.")],
    overrides: Overrides = None,
    model: Annotated[str, typer.Option(metavar="svm|linear")] = "svm",
    c: Annotated[float, typer.Option(help="A smaller value regularises more.")] = 1.0,
    test: Annotated[Path | None, typer.Option(help="The features of new images.")] = None,
    test_out: Annotated[str | None, typer.Option(help="The CSV file for their predictions.")] = None,
    plugins: PluginFiles = None,
) -> None:
    """Fit an SVM or a linear model to features, over the recipe's folds."""
    options: dict[str, Any] = {name: value for name, value in locals().items() if value is not None}
    options["recipe"] = dualtrain.load_recipe(recipe, options.pop("overrides", None) or ())
    result = dualtrain.probe(**options)
    print(f"Out of fold: {format_metrics(result.metrics)}")
    print(f"Wrote {result.path}" + (f" and {result.test_path}." if result.test_path else "."))
    fail_for_unreadable(result.unreadable, "They have no features, and so no prediction.")
