"""The options of `pseudo-label` and `average`."""

from typing import Annotated, Any

import typer

import dualtrain
from dualtrain.cli.comparing import Run
from dualtrain.cli.inference import Backend, Flips, MicroBatch, Precision, fail_for_unreadable
from dualtrain.cli.loading import load_command
from dualtrain.cli.options import PluginFiles, is_first_rank


def pseudo_label(
    run: Run,
    input: Annotated[str, typer.Option(help="Shards of unlabelled images.")],
    out: Annotated[str, typer.Option(help="The recipe to write. The labels go beside it, as a Parquet file.")],
    flips: Flips = "none",
    plugins: PluginFiles = None,
    backend: Backend = "auto",
    precision: Precision = "auto",
    micro_batch: MicroBatch = None,
) -> None:
    """Label new images with a run, fold by fold, and write a recipe that also trains on them."""
    options: dict[str, Any] = {name: value for name, value in locals().items() if value is not None}
    load_command("pseudo_label")
    result = dualtrain.pseudo_label(**options)
    if is_first_rank():
        print(f"Wrote pseudo-labels of {result.samples:,} samples to {result.labels}.")
        print(f"Next: dualtrain train {result.recipe}")
    fail_for_unreadable(result.unreadable, "They have no pseudo-label, and are not trained on.")


def average(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Finished runs, or a run of all folds.")],
    out: Annotated[str, typer.Option(help="The run folder to write.")],
    plugins: PluginFiles = None,
    backend: Backend = "auto",
    precision: Precision = "auto",
) -> None:
    """Average the weights of runs that share their start (a model soup)."""
    options: dict[str, Any] = {name: value for name, value in locals().items() if value is not None}
    load_command("average")
    dualtrain.average(**options)
