"""The slow start of a command: its recipe is checked first, and the wait for torch is announced."""

import gc
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import dualtrain
from dualtrain.cli.options import is_first_rank
from dualtrain.console import say
from dualtrain.system.collector import collection_paused

if TYPE_CHECKING:
    from dualtrain.recipe.schema import Recipe


def load_command(name: str) -> None:
    """Import the public function of this name, and torch with it."""
    if "torch" in sys.modules:
        return
    if is_first_rank():
        say(f"Loading torch for {name.replace('_', '-')}.")
    with collection_paused():
        getattr(dualtrain, name)
        gc.freeze()  # What was imported lasts as long as the process, so no later collection need search it.


def load_with_recipe(name: str, file: str | Path, overrides: Sequence[str] | None) -> "Recipe":
    """The command is handed the result, since a recipe from a pipe can be read only once."""
    recipe = dualtrain.load_recipe(file, overrides or ())
    load_command(name)
    return recipe
