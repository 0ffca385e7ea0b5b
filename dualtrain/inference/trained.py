"""A model that is ready to score: a finished run's, or a recipe's backbone as it comes."""

import ast
import textwrap
from dataclasses import dataclass

from torch import nn

from dualtrain.backends.exchange import on_writer
from dualtrain.backends.protocol import Backend
from dualtrain.errors import UserError
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import ImageShapes
from dualtrain.models.build import build_model, check_model, resize_model
from dualtrain.models.network import Network, place_model
from dualtrain.plugins import code_of
from dualtrain.recipe.schema import Recipe, Views
from dualtrain.recipe.task import TaskSection
from dualtrain.recipe.values import ImageSizeLike, parse_image_size
from dualtrain.runs.initial_weights import load_initial_weights
from dualtrain.runs.trained_weights import check_buildable, trained_run
from dualtrain.tasks.encoding import Encoding
from dualtrain.transforms.preprocessor import set_normalisation


class TrainedRun:
    def __init__(self, address: str, image_size: ImageSizeLike | None = None) -> None:
        """`image_size` takes the place of the one that it was trained at."""
        self._weights = trained_run(address)
        self.folder, self.weights_file = self._weights.folder, self._weights.path
        self.address, self.card = address, self.folder.card()
        self.recipe, self.encoding = self.folder.standalone_recipe().stage_recipes()[-1], self.card.encoding
        check_buildable(self.folder, self.recipe)
        self.packing = Packing.from_json(self.card.packing)
        if self.packing.makes_bags and self.recipe.data.views is None:  # A new file may give many more images.
            data = self.recipe.data.model_copy(update={"views": Views(count=self.card.views, score="all")})
            self.recipe = self.recipe.model_copy(update={"data": data})
        self._trained_size = self.recipe.train.image_size
        if image_size is not None:
            train = self.recipe.train.model_copy(update={"image_size": parse_image_size(image_size)})
            self.recipe = self.recipe.model_copy(update={"train": train})
        code = code_of([("model", self.recipe.model.name), ("task", self.recipe.task.kind)])  # What makes the scores.
        if (saved := self.folder.code()) and (edited := [name for name in code if _is_edited(code[name], saved)]):
            raise UserError(
                f"The plugin {edited[0]} differs from the copy with which {address} was trained, so its model may give "
                f"other scores. Restore it from {self.folder.plugins_file.name} there."
            )

    def model(self) -> nn.Module:
        """Build the trained model on the CPU, with torch's own kernels."""
        model = build_model(self.recipe.model, self.encoding, [self._trained_size], views=self.card.views)
        try:
            model.load_state_dict(self._weights.read())
        except RuntimeError as error:
            raise UserError(f"{self.weights_file} is damaged or not this run's: {error}") from None
        if self.card.normalisation:
            set_normalisation(model, self.card.normalisation)
        if self.recipe.train.image_size != self._trained_size:
            resize_model(model, self.recipe.model.name, self.recipe.train.image_size, self.encoding.channels)
        return model.eval()

    def network(self, backend: Backend) -> Network:
        return Network(place_model(self.model(), backend), self.recipe, backend).eval()


def _is_edited(text: str, saved: dict[str, str]) -> bool:
    """Whether a plugin's statements have changed. It may have gained or lost whole ones, such as another model."""
    now = _statements(text)
    return not any(now <= then or then <= now for then in map(_statements, saved.values()))


def _statements(code: str) -> set[str]:
    try:
        return set(map(ast.dump, ast.parse(textwrap.dedent(code)).body))
    except (SyntaxError, ValueError, RecursionError):
        return {code}


@dataclass(frozen=True)
class Backbone:
    """A recipe's backbone as it comes, without the parts of the head that only training would give a meaning."""

    address: str
    recipe: Recipe
    encoding: Encoding
    packing: Packing
    views: int

    @classmethod
    def of(cls, address: str, recipe: Recipe, packing: Packing, shapes: ImageShapes) -> "Backbone":
        check_model(recipe.model)
        pool = "max" if recipe.model.view_pool == "max" else "mean"
        model = recipe.model.model_copy(update={"embedding": None, "arcface": None, "view_pool": pool})
        plain = recipe.stage_recipes()[-1].model_copy(update={"model": model})
        encoding = Encoding(
            Encoding.assumed(plain.model_copy(update={"task": TaskSection()}), 2).tasks, scales=shapes.scales
        )
        return cls(address, plain, encoding, packing, shapes.views)

    def network(self, backend: Backend) -> Network:
        settings, size = self.recipe.model, self.recipe.train.image_size
        pretrained = settings.pretrained and not settings.init_from and backend.rank == 0
        model = build_model(settings, self.encoding, [size], pretrained=pretrained, views=self.views)
        if start := settings.init_from:
            stated = bool(settings.mean or settings.std or self.encoding.scales)
            on_writer(backend, lambda: load_initial_weights(model, start, [], settings.init_ema, stated))
        model = place_model(model, backend)
        backend.broadcast(list(model.state_dict().values()))
        return Network(model, self.recipe, backend).eval()


Member = TrainedRun | Backbone
