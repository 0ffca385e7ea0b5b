"""A recipe's model as shapes alone: checked, and ready to be built for real or for a trace."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from dualtrain.backends.protocol import Traits
from dualtrain.data.decoding import Canvas
from dualtrain.errors import UserError
from dualtrain.memory.layout import Layout
from dualtrain.models.build import build_model, check_model
from dualtrain.models.freezing import freeze_parameters, frozen_names
from dualtrain.models.network import run_model
from dualtrain.models.norm import live_norms, regroup_norms
from dualtrain.models.optimizers import check_optimizer
from dualtrain.recipe.schema import Recipe


@dataclass(frozen=True)
class Workload:
    recipe: Recipe
    classes: int
    canvas: Canvas
    samples: int | None = None
    """In the training split, if that is known."""
    frozen: tuple[str, ...] = ()
    """What `train.freeze` names, and the parameters that the loss never reaches."""
    uses_batch_statistics: bool = False

    @classmethod
    def examine(cls, recipe: Recipe, classes: int, canvas: Canvas, samples: int | None = None) -> "Workload":
        """Run the model on shapes, so that whatever it refuses is refused before any work."""
        check_model(recipe.model)
        check_optimizer(recipe.train)
        draft = cls(recipe, classes, canvas, samples)
        with torch.device("meta"):
            model = draft.build(Traits("fp32"))
        frozen = frozen_names(model, recipe.train.freeze)
        reached = _reached(_logits(model.eval(), recipe, recipe.train.norm_group, canvas.views))
        unused = [name for name, parameter in model.named_parameters() if id(parameter) not in reached]
        draft = replace(draft, frozen=tuple(dict.fromkeys(frozen + unused)))
        if draft.frozen:
            with torch.device("meta"):
                model = draft.build(Traits("fp32"))
        if recipe.train.norm_group == 1:
            _logits(model.train(), recipe, 1, canvas.views)
        return replace(draft, uses_batch_statistics=bool(live_norms(model)))

    def build(self, traits: Traits, pretrained: bool = False) -> nn.Module:
        recipe = self.recipe
        model = build_model(
            recipe.model,
            self.classes,
            recipe.train.image_size,
            seed=recipe.run.seed,
            pretrained=pretrained,
            pooled=self.canvas.views > 1,
        )
        freeze_parameters(model, self.frozen)
        regroup_norms(model, traits)
        return model

    def layout(self, replicas: int) -> Layout:
        train = self.recipe.train
        return Layout(train.batch_size, replicas, train.norm_group if self.uses_batch_statistics else None)


def _logits(model: nn.Module, recipe: Recipe, count: int, views: int) -> Tensor:
    try:
        with torch.enable_grad():
            images = torch.empty(count * views, 3, *recipe.train.image_size, device="meta")
            return run_model(model, images, torch.empty(count, views, dtype=torch.bool, device="meta"))
    except Exception as error:
        raise UserError(
            f"{recipe.model.name} can't take train.image_size {list(recipe.train.image_size)} with "
            f"train.norm_batch {count}: {type(error).__name__}: {error}. Change one of them."
        ) from error


def _reached(output: Tensor) -> set[int]:
    """The ids of the leaf tensors that a backward pass from `output` would reach."""
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
