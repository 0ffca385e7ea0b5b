"""Arguments that several commands share."""

import os
from pathlib import Path
from typing import Annotated

import typer

RecipeFile = Annotated[Path, typer.Argument(help="A YAML recipe.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as train.lr=1e-3.")
]
PluginFiles = Annotated[
    list[Path] | None, typer.Option("--plugin", help="A Python file with your own models, losses and so on.")
]
StoppedStatus = Annotated[
    int,
    typer.Option(
        min=0, max=255, help="The exit status if the time limit or a signal stops it, so a script can requeue."
    ),
]


def exit_if_cut_short(stop_reason: str | None, status: int) -> None:
    if status and stop_reason in ("time_limit", "signal"):
        raise typer.Exit(status)


def is_first_rank() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"
