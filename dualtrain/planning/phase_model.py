"""One phase's model as shapes alone: checked, and ready to be built for real or for a trace."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from dualtrain.backends.protocol import Traits
from dualtrain.data.image_cells import IMAGE_LABEL
from dualtrain.errors import UserError
from dualtrain.layers.blocks import is_users_code, reached_leaves
from dualtrain.layers.norm import live_norms, regroup_norms
from dualtrain.loading import draws
from dualtrain.loading.batch import Batch
from dualtrain.loading.decoding import Canvas
from dualtrain.loading.feature_loader import empty_feature_batch
from dualtrain.loading.loader import Allocate, empty_batch
from dualtrain.models.build import build_model, check_model
from dualtrain.models.freezing import frozen_names, set_frozen
from dualtrain.models.frozen_backbone import FrozenBackbone
from dualtrain.models.lora import add_lora
from dualtrain.models.network import run_backbone, run_model
from dualtrain.models.optimizers import check_optimizer
from dualtrain.models.survey import Survey, modules_in_eval_mode, survey
from dualtrain.planning.batch_dependence import depends_on_batch, refuse_custom_norms
from dualtrain.planning.layout import Layout
from dualtrain.plugins import bound, check_plugin
from dualtrain.recipe.phases import phases
from dualtrain.recipe.schema import SCHEDULES, Recipe
from dualtrain.tasks.base import LABEL
from dualtrain.tasks.encoding import Encoding
from dualtrain.transforms.augment import check_augment_plugins

_PASS_FEATURE_BYTES = 2**25


@dataclass(frozen=True)
class CachedFeatures:
    """What a phase reads from the feature cache."""

    backbone: FrozenBackbone
    orientations: tuple[int, ...]
    images: int
    """With each orientation counted. 0 if the data are not known."""
    views: int
    """The most of one sample that a step takes."""
    scored_views: int
    """Likewise in validation."""

    def sample_bytes(self, views: int) -> int:
        return 4 * views * math.prod(self.backbone.shape)

    def samples_a_pass(self, views: int) -> int:
        """More than this many would only take memory, on the host too."""
        return max(1, _PASS_FEATURE_BYTES // self.sample_bytes(views))


@dataclass(frozen=True)
class PhaseModel:
    recipe: Recipe
    """Without stages."""
    encoding: Encoding
    canvas: Canvas
    sizes: tuple[tuple[int, int], ...]
    """The image sizes of all phases. The model is built for the last."""
    frozen: tuple[str, ...] = ()
    """What `train.freeze` names, what the model's maker froze, and the parameters that the loss never reaches."""
    stateless: tuple[str, ...] = ()
    """Those of them that no earlier phase has trained, so that the optimizer holds nothing for them."""
    uses_batch_statistics: bool = False
    stage: int | None = None
    title: str = ""
    """These two are its phase's."""
    survey: Survey = field(default_factory=Survey)
    mixes_samples: bool = False
    """A user's model whose own code looks across the batch. Each pass then takes exactly `train.norm_batch` samples."""
    features: CachedFeatures | None = None
    """Set if its steps take cached features in place of pixels."""
    uncached_since: str | None = None
    """Why they don't, although the backbone is frozen."""

    @classmethod
    def examine(cls, recipe: Recipe, encoding: Encoding | int, canvas: Canvas) -> "PhaseModel":
        """Examine a recipe that has one phase. A number of classes may stand for the encoding."""
        encoding = Encoding.assumed(recipe, encoding) if isinstance(encoding, int) else encoding
        return examine_phases(recipe, encoding, lambda _: canvas)[0]

    def build(self, traits: Traits, pretrained: bool = False) -> nn.Module:
        model = build_model(
            self.recipe.model,
            self.encoding,
            self.sizes,
            seed=self.recipe.run.seed,
            pretrained=pretrained,
            views=self.canvas.views,
        )
        if lora := self.recipe.model.lora:
            add_lora(model, lora, self.recipe.run.seed)
        refuse_custom_norms(model)
        regroup_norms(model, traits)
        fixed = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
        set_frozen(model, [*self.frozen, *fixed])
        return model

    def layout(self, replicas: int) -> Layout:
        train = self.recipe.train
        norm_batch = train.norm_group if self.uses_batch_statistics else None
        return Layout(
            train.batch_size, replicas, norm_batch, paired=self.recipe.augment.mixes, whole=self.mixes_samples
        )

    def blank_batch(self, count: int, allocate: Allocate) -> Batch:
        targets, inputs = self.target_shapes((self.features or self.canvas).views), self.encoding.input_width
        if features := self.features:
            return empty_feature_batch(features.backbone.shape, count, features.views, allocate, targets, inputs)
        return empty_batch(self.canvas, count, allocate, targets, inputs, True)

    @property
    def takes_whole_bags(self) -> bool:
        """Whether a step takes more of a sample's images than a batch of pixels holds."""
        return self.features is not None and self.features.views > self.canvas.views

    @property
    def sample_bytes(self) -> int:
        """Of one sample in a batch."""
        return self.features.sample_bytes(self.features.views) if self.features else self.canvas.image_bytes

    def target_shapes(self, views: int) -> dict[str, tuple[int, ...]]:
        """Those of a sample of so many views."""
        task = self.encoding.image_task
        return self.encoding.target_shapes | ({IMAGE_LABEL: (views, *task.target_shapes[LABEL])} if task else {})


def examine_phases(recipe: Recipe, encoding: Encoding, canvas_of: Callable[[Recipe], Canvas]) -> list[PhaseModel]:
    """Run the model on shapes, so that whatever it refuses is refused before any work."""
    check_model(recipe.model)
    check_optimizer(recipe.train)
    if recipe.train.schedule not in SCHEDULES:
        check_plugin("schedule", recipe.train.schedule, SCHEDULES)
    sizes = tuple(stage.train.image_size for stage in recipe.stage_recipes())
    drafts = [
        PhaseModel(phase.recipe, encoding, canvas_of(phase.recipe), sizes, stage=phase.stage, title=phase.title)
        for phase in phases(recipe)
    ]
    with torch.device("meta"):
        model = drafts[0].build(Traits("fp32"))
    in_eval_mode = modules_in_eval_mode(model)
    reached = reached_leaves([_logits(model.eval(), drafts[0], 2)])
    unused = [name for name, parameter in model.named_parameters() if id(parameter) not in reached]
    mixes = is_users_code(model) and _mixes_samples(drafts[0])
    phase_models: list[PhaseModel] = []
    for draft, phase in zip(drafts, phases(recipe), strict=True):
        named = frozen_names(model, draft.recipe.train.freeze)
        frozen = tuple(dict.fromkeys(named[: round(phase.frozen_share * len(named))] + unused))
        if len(frozen) == len(list(model.parameters())):
            raise UserError(
                f"{recipe.model.name} has nothing left to train: its own code and train.freeze freeze all that the "
                "loss reaches."
            )
        set_frozen(model, frozen)
        if draft.recipe.train.norm_group == 1:
            _logits(model.train(), draft, 1)
        elif draft.recipe.train.image_size != sizes[0]:
            _logits(model.eval(), draft, 2)
        _check_augmentations(draft)
        stateless = tuple(set(frozen).intersection(phase_models[-1].stateless if phase_models else frozen))
        live = mixes or bool(live_norms(model))
        found = survey(model, draft.recipe, partial(_logits, model, draft, 2), len(frozen) > len(unused), in_eval_mode)
        phase_models.append(
            replace(
                draft, frozen=frozen, stateless=stateless, uses_batch_statistics=live, survey=found, mixes_samples=mixes
            )
        )
    return phase_models


def _mixes_samples(phase_model: PhaseModel) -> bool:
    build, size = partial(phase_model.build, Traits("fp32")), phase_model.recipe.train.image_size
    return depends_on_batch(build, run_backbone, phase_model.encoding.channels, size)


def _logits(model: nn.Module, phase_model: PhaseModel, count: int) -> Tensor:
    recipe, views, outputs = phase_model.recipe, phase_model.canvas.views, phase_model.encoding.outputs
    try:
        with torch.enable_grad():
            images = torch.empty(count * views, phase_model.encoding.channels, *recipe.train.image_size, device="meta")
            present = torch.empty(count, views, dtype=torch.bool, device="meta")
            inputs = torch.empty(count, phase_model.encoding.input_width, device="meta")
            logits = run_model(model, images, present, inputs, auxiliary=True)
    except UserError:
        raise
    except Exception as error:
        staged = " Some models take only one size, in all stages." if len(set(phase_model.sizes)) > 1 else ""
        raise UserError(
            f"{recipe.model.name} can't take train.image_size {list(recipe.train.image_size)} with "
            f"train.norm_batch {recipe.train.norm_group}: {type(error).__name__}: {error}. Change one of them.{staged}"
        ) from error
    if logits.shape != (count, outputs + views * phase_model.encoding.image_outputs) and not (
        phase_model.encoding.has_decoder or phase_model.encoding.has_auxiliary_decoder
    ):
        raise UserError(
            f"{recipe.model.name} must give {outputs} outputs an image, and gives {list(logits.shape[1:])}."
        )
    return logits


def _check_augmentations(phase_model: PhaseModel) -> None:
    images = torch.empty(2, phase_model.canvas.channels, *phase_model.recipe.train.image_size, device="meta")
    chances = torch.empty(2, draws.WIDTH, device="meta")[:, draws.CUSTOM]
    check_augment_plugins(phase_model.recipe.augment)
    for name in phase_model.recipe.augment.custom:
        if getattr(bound("augmentation", name)(images, chances), "shape", None) != images.shape:
            raise UserError(f"augment.custom: {name} must return a tensor of the images' shape, {list(images.shape)}.")
