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
    stage: int | None
    """Its place in `stages`, if the recipe has them."""
    title: str


def phases(recipe: Recipe) -> list[Phase]:
    """Thawing begins with the last stage that freezes anything."""
    stages, found, start = recipe.stage_recipes(), [], 0
    thawing = max((index for index, stage in enumerate(stages) if stage.train.freeze), default=None)
    for index, stage in enumerate(stages):
        whole, thaw = range(start, start + stage.train.epochs), recipe.train.unfreeze_epochs * (index == thawing)
        cuts = whole[1 : thaw + 1]
        for first, stop in pairwise([start, *cuts, whole.stop]):
            share = max(0, 1 - (first - start) / thaw) if thaw else 1
            title = f"Stage {index + 1} of {len(stages)}" + (f", from epoch {first + 1}" if cuts else "")
            found.append(Phase(stage, range(first, stop), whole, share, index if recipe.stages else None, title))
        start = whole.stop
    return found
