"""A recipe as stretches of epochs within which nothing changes."""

from dataclasses import dataclass
from itertools import pairwise

from dualtrain.recipe.schema import Recipe


@dataclass(frozen=True)
class Phase:
    """A stage, or the part of one between two steps of gradual unfreezing."""

    recipe: Recipe
    """The stage as a recipe of its own."""
    epochs: range
    stage_epochs: range
    frozen_share: float
    """How much of `train.freeze`, from its start, is still frozen."""


def phases(recipe: Recipe) -> list[Phase]:
    found, start, thaw = [], 0, recipe.train.unfreeze_epochs
    for stage in recipe.stage_recipes():
        whole = range(start, start + stage.train.epochs)
        cuts = [epoch for epoch in whole[1:] if epoch <= thaw and stage.train.freeze]
        for first, stop in pairwise([start, *cuts, whole.stop]):
            found.append(Phase(stage, range(first, stop), whole, max(0, 1 - first / thaw) if thaw else 1))
        start = whole.stop
    return found
