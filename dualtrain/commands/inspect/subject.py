"""What `inspect` is asked to look at. This needs no torch, so the command line can check it at once."""

from dualtrain.recipe.loading import Overrides, RecipeLike, is_recipe, load_recipe
from dualtrain.recipe.schema import Recipe

NO_MODEL = "unused"


def inspected_recipe(source: RecipeLike, overrides: Overrides) -> Recipe:
    """Shards stand for a recipe that holds nothing out."""
    bare = {"data": {"path": str(source), "validation": None}, "model": {"name": NO_MODEL}}
    return load_recipe(source if is_recipe(source) else bare, overrides)
