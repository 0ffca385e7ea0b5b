"""Train timm models on large images with one recipe, on CUDA and on TPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dualtrain.system.collector import collection_paused

if TYPE_CHECKING:
    from dualtrain.commands.average import average as average
    from dualtrain.commands.batches import Batches as Batches
    from dualtrain.commands.batches import batches as batches
    from dualtrain.commands.demo import DemoResult as DemoResult
    from dualtrain.commands.demo import demo as demo
    from dualtrain.commands.doctor.checkup import doctor as doctor
    from dualtrain.commands.doctor.findings import Finding as Finding
    from dualtrain.commands.embed import embed as embed
    from dualtrain.commands.evaluate import evaluate as evaluate
    from dualtrain.commands.explain import ExplainResult as ExplainResult
    from dualtrain.commands.explain import HeatMap as HeatMap
    from dualtrain.commands.explain import explain as explain
    from dualtrain.commands.export import ExportResult as ExportResult
    from dualtrain.commands.export import export as export
    from dualtrain.commands.find_lr import RateResult as RateResult
    from dualtrain.commands.find_lr import find_lr as find_lr
    from dualtrain.commands.fit_memory import MemoryPlan as MemoryPlan
    from dualtrain.commands.fit_memory import fit_memory as fit_memory
    from dualtrain.commands.init.recipe_file import init as init
    from dualtrain.commands.inspect.summary import InspectResult as InspectResult
    from dualtrain.commands.inspect.summary import inspect as inspect
    from dualtrain.commands.load import Predictor as Predictor
    from dualtrain.commands.load import Segmenter as Segmenter
    from dualtrain.commands.load import TaskPredictor as TaskPredictor
    from dualtrain.commands.load import load as load
    from dualtrain.commands.pack import PackResult as PackResult
    from dualtrain.commands.pack import pack as pack
    from dualtrain.commands.plan import PlanResult as PlanResult
    from dualtrain.commands.plan import plan as plan
    from dualtrain.commands.predict import PredictResult as PredictResult
    from dualtrain.commands.predict import predict as predict
    from dualtrain.commands.probe import ProbeResult as ProbeResult
    from dualtrain.commands.probe import probe as probe
    from dualtrain.commands.pseudo_label import PseudoLabelResult as PseudoLabelResult
    from dualtrain.commands.pseudo_label import pseudo_label as pseudo_label
    from dualtrain.commands.report import report as report
    from dualtrain.commands.sweep import SweepResult as SweepResult
    from dualtrain.commands.sweep import sweep as sweep
    from dualtrain.commands.train import RunResult as RunResult
    from dualtrain.commands.train import train as train
    from dualtrain.errors import RunError as RunError
    from dualtrain.errors import UserError as UserError
    from dualtrain.evaluation.bootstrap import Interval as Interval
    from dualtrain.evaluation.findings import Evaluation as Evaluation
    from dualtrain.evaluation.metric import Metric as Metric
    from dualtrain.images.roi import Roi as Roi
    from dualtrain.inference.features import Features as Features
    from dualtrain.models.heads import FeatureInfo as FeatureInfo
    from dualtrain.plugins import register as register
    from dualtrain.recipe.loading import load_recipe as load_recipe
    from dualtrain.recipe.schema import Recipe as Recipe
    from dualtrain.tasks.base import Options as Options
    from dualtrain.tasks.base import Task as Task
    from dualtrain.tasks.classification.exclusive import Multiclass as Multiclass
    from dualtrain.tasks.classification.yes_or_no import Binary as Binary
    from dualtrain.tasks.classification.yes_or_no import Multilabel as Multilabel
    from dualtrain.tasks.micro_batch import MicroBatch as MicroBatch
    from dualtrain.tasks.regression.task import Regression as Regression
    from dualtrain.tasks.segmentation.task import Segmentation as Segmentation
    from dualtrain.tasks.targets import Boxes as Boxes
    from dualtrain.tasks.targets import Masks as Masks
    from dualtrain.tasks.targets import Points as Points
    from dualtrain.tasks.targets import Values as Values
    from dualtrain.tasks.teacher import Teacher as Teacher

# Imported on first use, because torch takes seconds and `--help` needs none of it.
_EXPORTS = {
    "commands.pack": ("pack", "PackResult"),
    "images.roi": ("Roi",),
    "errors": ("RunError", "UserError"),
    "commands.predict": ("predict", "PredictResult"),
    "commands.inspect.summary": ("inspect", "InspectResult"),
    "commands.demo": ("demo", "DemoResult"),
    "recipe.loading": ("load_recipe",),
    "recipe.schema": ("Recipe",),
    "commands.plan": ("plan", "PlanResult"),
    "commands.embed": ("embed",),
    "inference.features": ("Features",),
    "commands.probe": ("probe", "ProbeResult"),
    "plugins": ("register",),
    "commands.find_lr": ("find_lr", "RateResult"),
    "commands.average": ("average",),
    "commands.pseudo_label": ("pseudo_label", "PseudoLabelResult"),
    "commands.report": ("report",),
    "commands.doctor.checkup": ("doctor",),
    "commands.doctor.findings": ("Finding",),
    "commands.fit_memory": ("fit_memory", "MemoryPlan"),
    "commands.batches": ("batches", "Batches"),
    "commands.evaluate": ("evaluate",),
    "evaluation.findings": ("Evaluation",),
    "evaluation.bootstrap": ("Interval",),
    "commands.sweep": ("sweep", "SweepResult"),
    "commands.explain": ("explain", "ExplainResult", "HeatMap"),
    "commands.load": ("load", "Predictor", "Segmenter", "TaskPredictor"),
    "commands.export": ("export", "ExportResult"),
    "commands.init.recipe_file": ("init",),
    "commands.train": ("train", "RunResult"),
    "tasks.base": ("Task", "Options"),
    "tasks.targets": ("Values", "Points", "Boxes", "Masks"),
    "tasks.micro_batch": ("MicroBatch",),
    "tasks.teacher": ("Teacher",),
    "evaluation.metric": ("Metric",),
    "models.heads": ("FeatureInfo",),
    "tasks.classification.exclusive": ("Multiclass",),
    "tasks.classification.yes_or_no": ("Binary", "Multilabel"),
    "tasks.regression.task": ("Regression",),
    "tasks.segmentation.task": ("Segmentation",),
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
