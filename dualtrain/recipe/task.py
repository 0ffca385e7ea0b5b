"""The recipe's `task` section: what the labels mean, and how they are scored."""

from collections import Counter
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, Field, PositiveFloat, field_validator, model_validator

from dualtrain.arguments import Call, args_of, name_of
from dualtrain.plugins import registered
from dualtrain.recipe.section import Section, chosen
from dualtrain.recipe.values import Arguments, Columns, Name, Named, NamedList, NameList, Text, args_apart, expecting

TaskKind = Literal["multiclass", "binary", "multilabel", "multitarget", "regression", "retrieval", "segmentation"]
"""The `kind` of each task in the folders of dualtrain/tasks/. A plugin may register others."""
VectorKind = Literal["multiclass", "binary", "multilabel", "regression"]
"""The kinds that `data.image_label` can have."""
ClassWeights = Annotated[
    Literal["balanced"] | dict[str, PositiveFloat] | None, expecting("balanced, or weights above 0 such as {cat: 2}")
]
BUILT_IN_LOSSES = ("auto", "cross_entropy", "focal", "mse", "l1", "huber")


def _distinct(classes: list[str]) -> list[str]:
    if repeated := [name for name, count in Counter(classes).items() if count > 1]:
        raise ValueError(f"{repeated[0]} is listed twice")
    return classes


Classes = Annotated[NameList, AfterValidator(_distinct)]


class Auxiliary(Section):
    label: Columns = Field(description="Its column or columns. Blank cells add no loss.")
    kind: Literal["multiclass", "binary", "multilabel", "regression", "segmentation"] = Field(
        "multiclass",
        description="As above. For [masks](segmentation.md#masks-that-help-a-classifier), `label` is `mask`.",
    )
    classes: Classes = Field([], description="As above.")
    weight: float = Field(0.1, gt=0, description="Its loss is multiplied by this.")


class TaskSection(Section):
    kind: TaskKind | Name = chosen(
        "multiclass", "What `data.label` [holds](tasks.md), or [your own task](own-task.md)."
    )
    args: Arguments = Field({}, description="The options of your own task.")
    classes: Classes = Field(
        [], description="The classes or labels, [in their order](tasks.md#classes-and-their-order). By default, sorted."
    )
    positive: Text | None = chosen(None, "The positive class of a binary task.")
    separator: Name | None = Field(
        None,
        description="Between the labels in a multi-label task's one column. By default, [found in its "
        "cells](tasks.md#several-labels).",
    )
    new_label: Name = Field("new", description="What retrieval calls an identity that the gallery lacks.")
    loss: Named = Field(
        "auto",
        description="`cross_entropy` or `focal`; for regression `mse`, `l1` or `huber`; "
        "for masks `cross_entropy` or `dice`; or a plugin's.",
    )
    focal_gamma: float = Field(2, ge=0, description="How much the focal loss discounts easy samples.")
    dice_smoothing: float = chosen(
        0, "Added to both sides of the Dice loss's fraction, as a share of the pixels, and at least one.", ge=0, le=1
    )
    class_weights: ClassWeights = Field(None, description="`balanced`, or weights by class, such as `{1: 20}`.")
    auxiliary: list[Auxiliary] = Field([], description="More targets, which are learned but not predicted.")
    image_kind: VectorKind = chosen("multiclass", "What `data.image_label` holds, if that is not `data.label`.")
    image_classes: Classes = Field([], description="Its classes or labels, in their order.")
    image_weight: float = Field(1, gt=0, description="A bag's mean loss over its images is multiplied by this.")
    metrics: NamedList = Field([], description="[Metrics](tasks.md#metrics) to report. The first decides what is best.")
    pool_by: NameList = Field([], description="Compute the metrics after pooling the samples that share these columns.")
    pool: Literal["mean", "max"] = Field("mean", description="How their scores become one.")

    @property
    def has_masks(self) -> bool:
        """Whether the model predicts masks."""
        own: Any = registered("task", self.kind)
        return own.function.predicts_masks if own else self.kind == "segmentation"

    @property
    def takes_masks(self) -> bool:
        """Whether training needs each image's mask."""
        own: Any = registered("task", self.kind)
        return self.has_masks or self.has_auxiliary_masks or bool(own and own.function.takes_masks())

    @property
    def has_auxiliary_masks(self) -> bool:
        return any(each.kind == "segmentation" for each in self.auxiliary)

    @model_validator(mode="before")
    @classmethod
    def _name_and_args(cls, value: Any) -> Any:
        return args_apart(value, "kind", "args")

    @field_validator("metrics")
    @classmethod
    def _told_apart(cls, metrics: list[str]) -> list[str]:
        """A metric that is named twice is reported with its arguments, as `top_k_3`."""
        names = list(map(name_of, metrics))
        return [
            Call.of(name, args, "_".join(map(str, [name, *args.values()]))) if args and names.count(name) > 1 else each
            for each, name, args in zip(metrics, names, map(args_of, metrics), strict=True)
        ]

    @model_validator(mode="after")
    def _consistent(self) -> "TaskSection":
        if self.args and self.kind in get_args(TaskKind):
            raise ValueError(f"task.args is for a task of your own, and {self.kind} takes none")
        if sum(each.kind == "segmentation" for each in self.auxiliary) > 1:
            raise ValueError("task.auxiliary lists the masks twice")
        if self.positive is not None and self.kind != "binary":
            raise ValueError("task.positive needs task.kind=binary")
        if self.positive is not None and self.classes and self.classes[-1] != self.positive:
            raise ValueError(f"task.classes must end with task.positive, {self.positive}")
        if self.class_weights and self.kind == "regression":
            raise ValueError("task.class_weights does not apply to regression")
        if self.pool_by and self.kind == "retrieval":
            raise ValueError("task.pool_by does not apply to retrieval: use data.views")
        return self
