"""The `dualtrain` command. Each subcommand calls the function of the same name."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

import dualtrain
from dualtrain.cli.pack import pack
from dualtrain.errors import RunError, UserError
from dualtrain.reporting.console import say
from dualtrain.training.clock import command_start

_FIRST_RANK_SPEAKS_SECONDS = 10

app = typer.Typer(
    help="Train timm models on large images with one recipe, on CUDA and on TPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
RecipeFile = Annotated[Path, typer.Argument(help="A YAML recipe.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as train.lr=1e-3.")
]


@app.command()
def demo(out: Annotated[Path, typer.Option(help="The folder to work in.")] = Path("dualtrain-demo")) -> None:
    """Generate a small data set, pack it, train and predict, offline."""
    result = dualtrain.demo(out)
    print(f"Validation accuracy: {result.run.metrics['accuracy']:.3f}")
    print(f"Recipe: {result.recipe}\nRun: {result.run.dir}\nPredictions: {result.predictions.path}")


app.command()(pack)


@app.command()
def inspect(
    source: Annotated[str, typer.Argument(metavar="SHARDS|RECIPE", help="Packed data, or a YAML recipe.")],
    overrides: Overrides = None,
    group: Annotated[str | None, typer.Option(help="A column whose values must not cross the split.")] = None,
    sheet: Annotated[Path, typer.Option(help="The contact sheet to write.")] = Path("contact-sheet.jpg"),
    quick: Annotated[bool, typer.Option("--quick", help="Don't read every image.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print all findings as JSON.")] = False,
) -> None:
    """Count, check and show packed data. Exits with 1 if any of it is damaged."""
    from dualtrain.cli.inspect_text import inspect_text

    result = dualtrain.inspect(source, overrides or (), group=group, sheet=sheet, quick=quick)
    print(json.dumps(vars(result), indent=2, default=str) if as_json else inspect_text(result))
    raise typer.Exit(int(bool(result.unreadable or result.changed_shards)))


@app.command()
def plan(
    recipe: RecipeFile,
    overrides: Overrides = None,
    target: Annotated[str | None, typer.Option(help="Plan for other hardware, such as t4 or tpu-v5e-8.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
    measure: Annotated[bool, typer.Option("--measure", help="Also time real steps here.")] = False,
    classes: Annotated[int | None, typer.Option(help="For data that is not packed yet.")] = None,
    samples: Annotated[int | None, typer.Option(help="Training images, for data that is not packed yet.")] = None,
) -> None:
    """Show how a recipe fits a device's memory, without using the device."""
    from dualtrain.cli.plan_text import plan_text

    result = dualtrain.plan(recipe, overrides or (), target=target, measure=measure, classes=classes, samples=samples)
    if _is_first_rank():
        print(json.dumps(result.to_json(), indent=2) if as_json else plan_text(result))


@app.command()
def train(recipe: RecipeFile, overrides: Overrides = None) -> None:
    """Train a recipe. The same command again resumes it."""
    dualtrain.train(recipe, overrides or (), started=command_start())


@app.command()
def predict(
    run: Annotated[str, typer.Argument(help="A finished run's folder.")],
    input: Annotated[str, typer.Option(help="Shards, a folder of images, one image, or a table of them.")],
    out: Annotated[Path, typer.Option(help="The CSV file to write.")],
    images: Annotated[Path | None, typer.Option(help="The table's image folder.")] = None,
    image_column: Annotated[str | None, typer.Option(help="The column that names the files.")] = None,
    roi_masks: Annotated[Path | None, typer.Option(help="These images' masks, if the run used masks.")] = None,
    roi_run: Annotated[str | None, typer.Option(help="The run that finds the regions, if it has moved.")] = None,
    backend: Annotated[str, typer.Option(metavar="auto|cuda|cpu|xla")] = "auto",
    precision: Annotated[str, typer.Option(metavar="auto|bf16|fp16|fp32")] = "auto",
    micro_batch: Annotated[int | None, typer.Option(help="Images per forward pass.")] = None,
) -> None:
    """Write a run's predictions for new images."""
    raw: dict[str, Any] = {"images": images, "image_column": image_column, "roi_masks": roi_masks, "roi_run": roi_run}
    result = dualtrain.predict(run, input, out, backend=backend, precision=precision, micro_batch=micro_batch, **raw)
    if _is_first_rank():
        fallback = f" {len(result.unreadable)} unreadable got the class shares." if result.unreadable else ""
        print(f"Wrote {result.samples} rows to {result.path}.{fallback}")


def _is_first_rank() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def main() -> None:
    try:
        app(prog_name="dualtrain")
    except (UserError, RunError) as error:
        if isinstance(error, UserError) and not _is_first_rank():
            # A mistake that all ranks find is told once: the launcher ends this wait when rank 0 exits.
            time.sleep(_FIRST_RANK_SPEAKS_SECONDS)
        say(f"Error: {error}")
        sys.exit(2 if isinstance(error, UserError) else 1)
