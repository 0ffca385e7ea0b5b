"""The `dualtrain` command. Each subcommand calls the function of the same name."""

import atexit
import gc
import json
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

import dualtrain
from dualtrain.cli.comparing import evaluate, explain, export, sweep
from dualtrain.cli.improving import average, pseudo_label
from dualtrain.cli.inference import embed, predict, probe
from dualtrain.cli.loading import load_command, load_with_recipe
from dualtrain.cli.options import Overrides, PluginFiles, RecipeFile, StoppedStatus, exit_if_cut_short, is_first_rank
from dualtrain.cli.pack import pack
from dualtrain.commands.doctor.findings import as_table
from dualtrain.console import mark_as_the_command, say
from dualtrain.errors import RunError, UserError
from dualtrain.redaction import redacted
from dualtrain.system.clock import command_start
from dualtrain.units import format_bytes

_FIRST_RANK_SPEAKS_SECONDS = 10

app = typer.Typer(
    help="Train timm models on large images with one recipe, on CUDA and on TPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def demo(out: Annotated[Path, typer.Option(help="The folder to work in.")] = Path("dualtrain-demo")) -> None:
    """Generate 1024 px images, pack them, train with activation checkpointing, and predict, offline."""
    load_command("demo")
    result = dualtrain.demo(out)
    plain, budget = format_bytes(result.plain_bytes), format_bytes(result.budget_bytes)
    print(f"Memory: a plain step needs {plain}, and this run had a budget of {budget}.")
    print(f"Activation checkpointing made it fit, for about {result.extra_compute:.0%} more work.")
    print(f"Validation accuracy: {result.run.metrics['accuracy']:.3f}")
    print(f"Recipe: {result.recipe}\nRun: {result.run.dir}\nPredictions: {result.predictions.path}")


@app.command()
def doctor(
    overrides: Overrides = None,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds that a device gets to answer.")] = 90,
    full: Annotated[bool, typer.Option("--full", help="Also train, to check results, memory and speed here.")] = False,
) -> None:
    """Check the installation and the machine, and say how to mend them. Exits with 1 after an error."""
    say("Trying torch and each device.")
    findings = dualtrain.doctor(timeout, full=full, overrides=overrides or ())
    print(as_table(findings) if full else "\n".join(map(str, findings)))
    raise typer.Exit(int(any(finding.level == "error" for finding in findings)))


app.command()(pack)


@app.command()
def init(
    source: Annotated[str, typer.Argument(metavar="SHARDS|NAME", help="Packed data, or a shipped recipe's name.")],
    out: Annotated[str, typer.Option(help="The recipe to write.")] = "recipe.yaml",
    label: Annotated[str | None, typer.Option(help="The column to learn.")] = None,
    hours: Annotated[float | None, typer.Option(help="Choose the model, size and epochs to fit this time.")] = None,
    target: Annotated[
        str | None, typer.Option(help="The hardware for --hours, such as t4. By default, this machine is timed.")
    ] = None,
) -> None:
    """Write a commented recipe to start from."""
    print(f"Wrote {dualtrain.init(source, out, label=label, hours=hours, target=target)}.")


@app.command()
def inspect(
    source: Annotated[str, typer.Argument(metavar="SHARDS|RECIPE", help="Packed data, or a YAML recipe.")],
    overrides: Overrides = None,
    group: Annotated[str | None, typer.Option(help="A column whose values must not cross the split.")] = None,
    sheet: Annotated[str, typer.Option(help="The contact sheet to write.")] = "contact-sheet.jpg",
    quick: Annotated[bool, typer.Option("--quick", help="Don't read every image.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print all findings as JSON.")] = False,
    plugins: PluginFiles = None,
) -> None:
    """Count, check and show packed data. Exits with 1 if any of it is damaged."""
    from dualtrain.commands.inspect.subject import inspected_recipe

    inspected_recipe(source, overrides or ())
    load_command("inspect")
    from dualtrain.cli.inspect_text import inspect_text

    result = dualtrain.inspect(source, overrides or (), group=group, sheet=sheet, quick=quick, plugins=plugins or ())
    print(redacted(json.dumps(vars(result), indent=2, default=str) if as_json else inspect_text(result)))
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
    plugins: PluginFiles = None,
) -> None:
    """Show how a recipe fits a device's memory, without using the device."""
    checked = load_with_recipe("plan", recipe, overrides)
    from dualtrain.cli.plan_text import plan_text

    result = dualtrain.plan(
        checked, target=target, measure=measure, classes=classes, samples=samples, plugins=plugins or ()
    )
    if is_first_rank():
        print(json.dumps(result.to_json(), indent=2) if as_json else plan_text(result))


@app.command()
def train(
    recipe: RecipeFile, overrides: Overrides = None, plugins: PluginFiles = None, stopped_status: StoppedStatus = 0
) -> None:
    """Train a recipe. The same command again resumes it."""
    from dualtrain.commands.doctor.checkup import warn_of_faults

    warn_of_faults()  # Before torch is imported, which is what a mismatch breaks.
    checked = load_with_recipe("train", recipe, overrides)
    result = dualtrain.train(checked, started=command_start(), plugins=plugins or ())
    exit_if_cut_short(result.summary["stop_reason"], stopped_status)


@app.command()
def find_lr(
    recipe: RecipeFile,
    overrides: Overrides = None,
    out: Annotated[str, typer.Option(help="The plot to write, as PNG.")] = "find-lr.png",
    steps: Annotated[int, typer.Option(help="Steps from the lowest learning rate to the highest.")] = 100,
    low: float = 1e-6,
    high: float = 1.0,
    plugins: PluginFiles = None,
) -> None:
    """Try learning rates in a short run, and suggest one."""
    checked = load_with_recipe("find_lr", recipe, overrides)
    result = dualtrain.find_lr(checked, out=out, steps=steps, low=low, high=high, plugins=plugins or ())
    if is_first_rank():
        fault = "The loss did not fall clearly, so there is no suggestion: try more --steps"
        print(f"{f'Suggested: train.lr={result.suggestion:g}' if result.suggestion else fault}\nPlot: {result.plot}")


app.command()(sweep)
app.command()(evaluate)
app.command()(pseudo_label)
app.command()(average)
app.command()(predict)
app.command()(explain)
app.command()(export)
app.command()(embed)
app.command()(probe)


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders.")],
    out: Annotated[str, typer.Option(help="The page to write.")] = "report.html",
) -> None:
    """Show a run, or compare several, on one offline page."""
    print(f"Wrote {dualtrain.report(runs, out)}.")


def main() -> None:
    mark_as_the_command()
    atexit.register(gc.freeze)  # Or the interpreter searches all of torch for garbage as it ends, for about a second.
    try:
        app(prog_name="dualtrain")
    except (UserError, RunError) as error:
        if isinstance(error, UserError) and not is_first_rank():
            # A mistake that all ranks find is told once: the launcher ends this wait when rank 0 exits.
            time.sleep(_FIRST_RANK_SPEAKS_SECONDS)
        say(f"Error: {error}")
        sys.exit(2 if isinstance(error, UserError) else 1)
