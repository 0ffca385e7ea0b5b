"""What a built model does with the recipe's keys."""

from collections.abc import Callable
from dataclasses import dataclass

from timm.optim import param_groups_layer_decay
from torch import nn

from dualtrain.models.heads import head_names
from dualtrain.models.int8 import finds_activations
from dualtrain.models.optimizers import lr_factors
from dualtrain.plugins import registered
from dualtrain.recipe.schema import Recipe
from dualtrain.transforms.preprocessor import normalisation_of


@dataclass(frozen=True)
class Survey:
    freezes: bool = True
    trains_backbone: bool = True
    drops_paths: bool = True
    drops_features: bool = True
    decays_layers: bool = True
    scales_rates: bool = True
    packs_activations: bool = True
    in_eval_mode: tuple[str, ...] = ()
    """Modules that its maker left so, although the rest is in training mode."""
    normalisation: dict[str, list[float]] | None = None


def modules_in_eval_mode(model: nn.Module) -> tuple[str, ...]:
    """Name the modules in eval mode that would act otherwise in training."""
    return tuple(
        name
        for name, module in model.named_modules()
        if model.training
        and not module.training
        and (isinstance(module, nn.Dropout) or getattr(module, "track_running_stats", False))
    )


def survey(
    model: nn.Module, recipe: Recipe, forward: Callable[[], object], freezes: bool, in_eval_mode: tuple[str, ...]
) -> Survey:
    """Survey a model that is frozen as in this phase. A plugin's may keep its dropout rates anywhere."""
    own, train = registered("model", recipe.model.name) is not None, recipe.train
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    groups = param_groups_layer_decay(model, layer_decay=train.layer_decay) if train.layer_decay else []
    rates = {
        name for module in model.modules() for name, value in vars(module).items() if type(value) is float and value > 0
    }
    trained = {name for name, _ in model.named_parameters()} - frozen
    return Survey(
        freezes=freezes,
        trains_backbone=bool(trained - head_names(model)),
        drops_paths=own or any(name == "drop_prob" or "drop_path" in name for name in rates),
        drops_features=own or any(name == "p" or "drop" in name for name in rates - {"drop_prob"}),
        decays_layers=any(group["lr_scale"] != 1 for group in groups),
        scales_rates=any(name in trained and each != 1 for name, each in lr_factors(model, train.lr_scale).items()),
        packs_activations=train.int8_activations and finds_activations(forward),
        in_eval_mode=tuple(name for name in in_eval_mode if f"{name}.weight" not in frozen),
        normalisation=normalisation_of(model),
    )
