"""What follows the backbone when timm's own classifier is not enough. It runs in fp32."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dualtrain.images.shapes import ImageShapes
from dualtrain.models.sequence import WIDTH, BidirectionalGru, Transformer
from dualtrain.recipe.schema import Model

TASK_HEAD = "task_head"
"""The attribute of the timm model that holds it. The model's own classifier is then removed."""
DECODER = "task_decoder"
"""The attribute that holds a task's own head over the feature maps, in place of both."""
AUXILIARY_DECODER = "auxiliary_decoder"
"""The attribute that holds such a head beside the classifier. It runs only in training."""
_ATTENTION_WIDTH, _INPUT_WIDTH = 128, 64
_SEQUENCES: dict[str, type[BidirectionalGru | Transformer]] = {"gru": BidirectionalGru, "transformer": Transformer}


class FeatureInfo(NamedTuple):
    """What `Task.head` is told of the backbone's feature maps, from the finest to the coarsest."""

    channels: list[int]
    strides: list[int]
    """How many of the input's pixels lie along one of each map's own."""
    image_channels: int
    settings: Model
    """The recipe's `model` section."""


class ModelInterface(Protocol):
    """What a model must take and give. A run's `Encoding` says it."""

    @property
    def channels(self) -> int: ...
    @property
    def scales(self) -> dict[str, list[float]] | None: ...
    @property
    def inputs(self) -> Sequence[object]: ...
    @property
    def input_width(self) -> int: ...
    @property
    def outputs(self) -> int: ...
    @property
    def main_outputs(self) -> int: ...
    @property
    def image_outputs(self) -> int: ...
    @property
    def has_decoder(self) -> bool: ...
    @property
    def has_auxiliary_decoder(self) -> bool: ...
    def decoder(self, features: FeatureInfo) -> nn.Module | None: ...


def needs_task_head(settings: Model, encoding: ModelInterface, views: int) -> bool:
    return bool(views > 1 or settings.pool == "gem" or settings.embedding or settings.arcface or encoding.inputs)


class GeM(nn.Module):
    """The mean of a learned power: 1 is the average, and infinity the maximum."""

    def __init__(self) -> None:
        super().__init__()
        self.power = nn.Parameter(torch.full((1,), 3.0))

    def forward(self, cells: Tensor) -> Tensor:
        """[N, F, positions]. Dividing by the peak first keeps any power of any activation finite."""
        cells, power = cells.float().clamp(min=1e-6), self.power.clamp(min=0.1)
        peak = cells.detach().amax(2, keepdim=True)
        mean = ((cells / peak).log() * power).exp().mean(2)
        return (mean.log() / power).exp() * peak[..., 0]


class CosineClassifier(nn.Module):
    """Scaled cosines to each class's nearest centre. The loss adds ArcFace's margin."""

    def __init__(self, features: int, classes: int, subcenters: int, scale: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(subcenters * classes, features) * features**-0.5)
        self._subcenters, self._scale = subcenters, scale

    def forward(self, features: Tensor) -> Tensor:
        cosines = F.linear(unit(features), unit(self.weight))
        return cosines.view(len(features), self._subcenters, -1).amax(1) * self._scale


def unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(1, keepdim=True) + 1e-12).rsqrt()


class GatedAttention(nn.Module):
    """A logit for each image, as in Ilse et al. (2018)."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.content, self.gate = nn.Linear(features, _ATTENTION_WIDTH), nn.Linear(features, _ATTENTION_WIDTH)
        self.logit = nn.Linear(_ATTENTION_WIDTH, 1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return self.logit(self.content(features).tanh() * self.gate(features).sigmoid())


class TaskHead(nn.Module):
    """From the backbone's output for each image to a sample's features, and from those to its logits.

    In every method `present` is bool [N, views], with a sample's images first and its padding last, and `positions` are
    as in `Batch`.
    """

    def __init__(self, features: int, settings: Model, encoding: ModelInterface) -> None:
        super().__init__()
        self._view_pool = settings.view_pool
        self.gem = GeM() if settings.pool == "gem" else None
        self.projection = self.sequence = None
        if kind := _SEQUENCES.get(settings.view_pool):
            self.projection, self.sequence, features = nn.Linear(features, WIDTH), kind(), kind.width
        self._view_width = WIDTH if self.sequence else features
        self.image_classifier = nn.Linear(features, encoding.image_outputs) if encoding.image_outputs else None
        self._streams = self.sequence is None and self.image_classifier is None
        """Whether a bag can be pooled chunk by chunk, with none of its images kept."""
        self.attention: nn.Module | None = None
        if settings.view_pool == "attention":
            # No last bias: a softmax ignores it.
            self.attention = nn.Sequential(
                nn.Linear(features, _ATTENTION_WIDTH), nn.Tanh(), nn.Linear(_ATTENTION_WIDTH, 1, bias=False)
            )
        elif settings.view_pool not in ("mean", "max"):
            self.attention = GatedAttention(features)
        self.dropout = nn.Dropout(settings.dropout)
        self.inputs = None
        if encoding.inputs:
            self.inputs = nn.Sequential(nn.Linear(encoding.input_width, _INPUT_WIDTH), nn.SiLU())
            features += _INPUT_WIDTH
        self.embedding: nn.Module = nn.Identity()
        if width := settings.embedding:
            self.embedding = nn.Sequential(nn.Linear(features, width, bias=False), nn.BatchNorm1d(width))
            features = width
        self.cosines, linear = None, encoding.outputs
        if arcface := settings.arcface:
            self.cosines = CosineClassifier(features, encoding.main_outputs, arcface.subcenters, arcface.scale)
            linear -= encoding.main_outputs
        self.classifier = nn.Linear(features, linear) if linear else None

    def features(self, backbone: Tensor, present: Tensor, inputs: Tensor, positions: Tensor | None = None) -> Tensor:
        """`backbone` is [N * views, F], or with GeM [N * views, F, cells]. Without `positions`, the bags are whole."""
        return self._of_bag(self._by_view(backbone, present), present, inputs, positions, features=True)

    def logits(self, backbone: Tensor, present: Tensor, inputs: Tensor, positions: Tensor | None = None) -> Tensor:
        """Each sample's own, and with `data.image_label` then those of each of its views in turn."""
        return self._of_bag(self._by_view(backbone, present), present, inputs, positions, features=False)

    def attention_weights(self, backbone: Tensor, present: Tensor, positions: Tensor) -> Tensor | None:
        """[N, views]. None if the pooling has no attention."""
        if self.attention is None:
            return None
        views = self._in_context(self._by_view(backbone, present), present, positions)
        return torch.where(present, self.attention(views)[..., 0], -1e30).softmax(1)

    def carried_width(self, views: int, longest: int) -> int:
        """What `with_chunk` carries for a bag of up to `longest` images, in chunks of `views`."""
        if self._streams:
            return self._view_width + 2
        return 1 + -(-longest // views) * views * (self._view_width + 3)

    def with_chunk(self, carried: Tensor, backbone: Tensor, present: Tensor, positions: Tensor) -> Tensor:
        """Add a chunk of a bag to what the earlier ones left."""
        views = self._by_view(backbone, present)
        if self._streams:
            return self._pooled_with(carried, views, present)
        return _appended(carried, torch.cat([views, positions, present[..., None].float()], 2))

    def of_carried(self, carried: Tensor, inputs: Tensor, features: bool) -> Tensor:
        """The logits or the features of the chunks so far."""
        if self._streams:
            output = self._of_pooled(carried[:, :-2], inputs)
            return output if features else self(output)
        bag = carried[:, 1:].reshape(len(carried), -1, self._view_width + 3)
        return self._of_bag(bag[..., :-3], with_first(bag[..., -1] > 0), inputs, bag[..., -3:-1], features)

    def _of_bag(
        self, views: Tensor, present: Tensor, inputs: Tensor, positions: Tensor | None, features: bool
    ) -> Tensor:
        views = self._in_context(views, present, positions)
        output = self._of_pooled(self._over_views(views, present[..., None]), inputs)
        if features:
            return output
        if self.image_classifier is None:
            return self(output)
        return torch.cat([self(output), self.image_classifier(self.dropout(views)).flatten(1)], 1)

    def _of_pooled(self, pooled: Tensor, inputs: Tensor) -> Tensor:
        pooled = self.dropout(pooled)
        return self.embedding(torch.cat([pooled, self.inputs(inputs)], 1) if self.inputs else pooled)

    def _pooled_with(self, carried: Tensor, features: Tensor, present: Tensor) -> Tensor:
        """Pool more views into what was carried. A row is the features, their log weight, and 1 after any view."""
        adds = present.any(1, keepdim=True)
        before, weight, begun = carried[:, :-2], carried[:, -2:-1], carried[:, -1:] > 0
        own = self._over_views(features, (present | ~adds)[..., None])
        logits = self.attention(features)[..., 0] if self.attention else features[..., 0] * 0
        added = torch.where(present, logits, -1e30).logsumexp(1, keepdim=True)
        total = torch.stack([torch.where(begun, weight, -1e30), added]).logsumexp(0)
        both = (
            torch.maximum(before, own) if self._view_pool == "max" else before + (own - before) * (added - total).exp()
        )
        pooled = torch.where(begun, torch.where(adds, both, before), own)
        return torch.cat([pooled, total, (begun | adds).float()], 1)

    def _by_view(self, backbone: Tensor, present: Tensor) -> Tensor:
        views = (self.gem(backbone) if self.gem else backbone.float()).view(*present.shape, -1)
        return self.projection(views) if self.projection else views

    def _in_context(self, views: Tensor, present: Tensor, positions: Tensor | None) -> Tensor:
        if self.sequence is None:
            return views
        if positions is None:
            before = torch.arange(present.shape[1], device=present.device).float().expand(present.shape)
            positions = torch.stack([before, present.float().sum(1, keepdim=True) - 1 - before], 2)
        return self.sequence(views, present, positions)

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([layer(features) for layer in (self.cosines, self.classifier) if layer], 1)

    def _over_views(self, features: Tensor, present: Tensor) -> Tensor:
        if self._view_pool == "max":
            return torch.where(present, features, features[:, :1]).amax(1)
        weights = present.float()
        if self.attention:
            weights = torch.where(present, self.attention(features), -1e30).softmax(1)
        return (features * weights).sum(1) / weights.sum(1)


def _appended(carried: Tensor, chunk: Tensor) -> Tensor:
    """`carried` is the number of chunks so far, and then room for all."""
    done, slots = carried[:, :1], carried[:, 1:].reshape(len(chunk), -1, *chunk.shape[1:])
    is_next = torch.arange(slots.shape[1], device=chunk.device) == done
    slots = torch.where(is_next[..., None, None], chunk[:, None], slots)
    return torch.cat([done + 1, slots.flatten(1)], 1)


def with_first(present: Tensor) -> Tensor:
    """An unreadable sample has no view. Its blank first one keeps the pooling finite."""
    return present | (torch.arange(present.shape[1], device=present.device) == 0)


def task_head(model: nn.Module) -> TaskHead | None:
    return getattr(model, TASK_HEAD, None)


def carried_width(model: nn.Module, shapes: ImageShapes) -> int:
    """How many numbers go from one chunk of such a bag to the next."""
    head = task_head(model)
    return head.carried_width(shapes.views, shapes.most_views) if head and shapes.bag else 0


def head_names(model: Any) -> set[str]:
    """The state that belongs to the task, not to the backbone."""
    head = getattr(model, DECODER, task_head(model))
    if head is None and hasattr(model, "get_classifier"):
        head = model.get_classifier()
    if head is None:  # A plugin's model: its last layer.
        head = [module for module in model.modules() if list(module.parameters(recurse=False))][-1]
    parts = [*(head if isinstance(head, tuple) else [head]), getattr(model, AUXILIARY_DECODER, nn.Identity())]
    owned = {id(tensor) for part in parts for tensor in part.state_dict(keep_vars=True).values()}
    return {name for name, tensor in model.state_dict(keep_vars=True).items() if id(tensor) in owned}


def feature_cells(model: Any, features: Tensor) -> Tensor:
    """What the model's `forward_features` gave, as [N, F, positions]."""
    if features.dim() == 3:
        return features[:, getattr(model, "num_prefix_tokens", 0) :].transpose(1, 2)
    channels_last = getattr(model, "output_fmt", "NCHW") == "NHWC"
    return (features.permute(0, 3, 1, 2) if channels_last else features).flatten(2)
