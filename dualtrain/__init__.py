"""Train timm models on large images with one recipe, on CUDA and on TPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dualtrain.collector import collection_paused

if TYPE_CHECKING:
    from dualtrain.data.packing.pack import PackResult as PackResult
    from dualtrain.data.packing.pack import pack as pack
    from dualtrain.data.regions.settings import Roi as Roi
    from dualtrain.diagnosis.checkup import doctor as doctor
    from dualtrain.diagnosis.findings import Finding as Finding
    from dualtrain.errors import RunError as RunError
    from dualtrain.errors import UserError as UserError
    from dualtrain.inference.embedding import Features as Features
    from dualtrain.inference.embedding import embed as embed
    from dualtrain.inference.prediction import PredictResult as PredictResult
    from dualtrain.inference.prediction import predict as predict
    from dualtrain.inference.probing import ProbeResult as ProbeResult
    from dualtrain.inference.probing import probe as probe
    from dualtrain.inspection.inspection import InspectResult as InspectResult
    from dualtrain.inspection.inspection import inspect as inspect
    from dualtrain.plugins import register as register
    from dualtrain.quickstart import DemoResult as DemoResult
    from dualtrain.quickstart import demo as demo
    from dualtrain.recipe.loading import load_recipe as load_recipe
    from dualtrain.recipe.schema import Recipe as Recipe
    from dualtrain.starting import init as init
    from dualtrain.training.planning import PlanResult as PlanResult
    from dualtrain.training.planning import plan as plan
    from dualtrain.training.rate_finder import RateResult as RateResult
    from dualtrain.training.rate_finder import find_lr as find_lr
    from dualtrain.training.report import report as report
    from dualtrain.training.run import RunResult as RunResult
    from dualtrain.training.run import train as train

# Imported on first use, because torch takes seconds and `--help` needs none of it.
_EXPORTS = {
    "data.packing.pack": ("pack", "PackResult"),
    "data.regions.settings": ("Roi",),
    "errors": ("RunError", "UserError"),
    "inference.prediction": ("predict", "PredictResult"),
    "inspection.inspection": ("inspect", "InspectResult"),
    "quickstart": ("demo", "DemoResult"),
    "recipe.loading": ("load_recipe",),
    "recipe.schema": ("Recipe",),
    "training.planning": ("plan", "PlanResult"),
    "inference.embedding": ("embed", "Features"),
    "inference.probing": ("probe", "ProbeResult"),
    "plugins": ("register",),
    "training.rate_finder": ("find_lr", "RateResult"),
    "training.report": ("report",),
    "diagnosis.checkup": ("doctor",),
    "diagnosis.findings": ("Finding",),
    "starting": ("init",),
    "training.run": ("train", "RunResult"),
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'dualtrain' has no attribute {name!r}")
    with collection_paused():
        return getattr(import_module(f"dualtrain.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
