"""The options of `evaluate`, `sweep`, `explain` and `export`."""

import json
from typing import Annotated, Any

import typer

import dualtrain
from dualtrain.cli.evaluate_text import aligned_rows, evaluate_text
from dualtrain.cli.inference import (
    Backend,
    ImageColumn,
    Images,
    ImageSize,
    MicroBatch,
    Precision,
    RoiMasks,
    RoiRun,
    SavedFlips,
    Table,
    fail_for_unreadable,
)
from dualtrain.cli.loading import load_command, load_with_recipe
from dualtrain.cli.options import PluginFiles, RecipeFile, StoppedStatus, exit_if_cut_short, is_first_rank
from dualtrain.redaction import redacted
from dualtrain.system.clock import command_start

Run = Annotated[str, typer.Argument(help="A finished run, or a run of all folds.")]


def evaluate(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Finished runs. Several are compared.")],
    input: Annotated[str | None, typer.Option(help="Labelled data, as for predict. Default: the validation.")] = None,
    metrics: Annotated[
        list[str] | None,
        typer.Option("--metrics", "--metric", metavar="A,B", help="The first ranks. Default: the run's."),
    ] = None,
    by: Annotated[str | None, typer.Option(metavar="COLUMN", help="Add a row for each of its values.")] = None,
    group: Annotated[str | None, typer.Option(metavar="COLUMN", help="Resample by this. Default: the split's.")] = None,
    out: Annotated[str | None, typer.Option(help="A CSV file for the samples, the worst first.")] = None,
    save: Annotated[str | None, typer.Option(help="A JSON file for the blend, which predict takes.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    label: Annotated[str | None, typer.Option(metavar="A,B", help="The input's labels. Default: data.label.")] = None,
    include_trained: Annotated[
        bool, typer.Option("--include-trained", help="Also count the input's samples that a run was trained on.")
    ] = False,
    flips: SavedFlips = None,
    image_size: ImageSize = None,
    images: Images = None,
    image_column: ImageColumn = None,
    roi_masks: RoiMasks = None,
    roi_run: RoiRun = None,
    table: Table = None,
    plugins: PluginFiles = None,
    backend: Backend = "auto",
    precision: Precision = "auto",
    micro_batch: MicroBatch = None,
) -> None:
    """Score runs with 95% intervals, compare them, and find their best blend."""
    options: dict[str, Any] = {name: value for name, value in locals().items() if value is not None}
    del options["as_json"]
    options["metrics"] = ",".join(metrics or ())
    result = dualtrain.evaluate(**options)
    if is_first_rank():
        print(redacted(json.dumps(result.to_json(), indent=2) if as_json else evaluate_text(result, by)))
    if input is not None:
        fail_for_unreadable(result.unreadable, "The figures leave them out.")


def sweep(
    recipe: RecipeFile,
    keys: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=A,B]...", help="Values to try, as in train.lr=1e-3,3e-3. One alone is an override."
        ),
    ] = None,
    seeds: Annotated[int, typer.Option(help="Runs of each setting.")] = 3,
    halve: Annotated[bool, typer.Option("--halve", help="Stop the worse half after half the epochs.")] = False,
    plugins: PluginFiles = None,
    stopped_status: StoppedStatus = 0,
) -> None:
    """Train several settings with several seeds, and say which differ. The same command again resumes."""
    from dualtrain.recipe.grid import split_values

    varied = [key for key in keys or () if len(split_values(key)) > 1]
    checked = load_with_recipe("sweep", recipe, [key for key in keys or () if key not in varied])
    result = dualtrain.sweep(checked, varied, seeds=seeds, halve=halve, started=command_start(), plugins=plugins or ())
    if is_first_rank():
        print("\n".join(aligned_rows(result.cells)), result.conclusion, sep="\n\n")
        print(f"Wrote sweep.csv and report.html in {redacted(result.address)}.")
        if result.stop_reason == "other_tasks":
            then = "Once all have ended, submit the array again" if halve else "The last one completes the table"
            print(f"Other tasks of the job array have runs left. {then}.")
        elif result.status != "finished":
            print("The sweep has stopped before its end. To go on, run the same command again.")
    exit_if_cut_short(result.stop_reason, stopped_status)


def explain(
    run: Run,
    input: Annotated[str | None, typer.Option(help="As for predict. Default: the worst validation samples.")] = None,
    out: Annotated[str, typer.Option(help="The folder for the pictures.")] = "heat-maps",
    label: Annotated[str | None, typer.Option(help="The class to explain. Default: the predicted one.")] = None,
    limit: Annotated[int | None, typer.Option(help="Draw only this many samples.")] = None,
    images: Images = None,
    image_column: ImageColumn = None,
    roi_masks: RoiMasks = None,
    roi_run: RoiRun = None,
    table: Table = None,
    plugins: PluginFiles = None,
    device: Annotated[str, typer.Option(metavar="auto|cpu|cuda:N")] = "auto",
) -> None:
    """Draw heat maps (saliency, as with Grad-CAM) of what drives a prediction."""
    options: dict[str, Any] = {name: value for name, value in locals().items() if value is not None}
    load_command("explain")
    result = dualtrain.explain(**options)
    print(f"Wrote {len(result.maps)} heat maps and heat-maps.csv to {result.path}.")
    fail_for_unreadable(result.unreadable, "They have no heat map.")


def export(
    run: Annotated[str, typer.Argument(help="A finished run, a run of all folds, or a saved blend.")],
    out: Annotated[str, typer.Argument(help="A file such as model.onnx or model.pt2, or a folder for timm.")],
    format: Annotated[str | None, typer.Option(metavar="onnx|torch|timm", help="Default: by OUT's extension.")] = None,
    flips: SavedFlips = None,
    image_size: ImageSize = None,
    plugins: PluginFiles = None,
) -> None:
    """Write a model that works without dualtrain, and check it against predict."""
    options: dict[str, Any] = {name: value for name, value in locals().items() if value is not None}
    load_command("export")
    result = dualtrain.export(**options)
    print(f"Wrote {result.path}. On generated images its scores are within {result.difference:.1g} of predict's.")
    for name, form in result.inputs.items():
        print(f"Input: {name}, {form}")
    if result.steps:
        print("Left to the caller:", *result.steps, sep="\n  ")
