"""Saliency maps, of the same family as Grad-CAM: which pixels drive one output of a model.

In the pixels and at several depths, a position's saliency is what the output would lose, to first order, if its
features were those of the image's typical position. That needs no particular head or architecture. Which depth tells
the truth differs from model to model, so each map counts by what the spot at its peak is really worth to the output.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dualtrain.layers.blocks import find_blocks
from dualtrain.loading.batch import Batch
from dualtrain.models.heads import TASK_HEAD, task_head
from dualtrain.models.network import Network, run_backbone, run_head

_DEPTHS = 4
_FIRST_DEPTH = 0.25
"""A share of the blocks. Earlier ones see too little to mean a class, and would need the most memory."""
_FINEST_CELLS, _MAP_SIDE = 64, 256
_SPECKLE = 15
_MOST_MAPS = 16
Chunks = Callable[[], Iterable[Batch]]
"""One sample's views, in one batch or several, as often as it is called."""
_SPOT_SHARE = 0.025
_FADED = 0.2
"""A model that is sure has no gradient left where the object is. In a faded image it has."""
_AsPlanes = Callable[[Tensor], Tensor]
"""From a block's output for one image to [features, rows, columns]."""


class Explainable(Protocol):
    """What a task says of its outputs: see `VectorTask`."""

    explained_name: ClassVar[int | None]

    @property
    def outputs(self) -> int: ...
    def activate(self, outputs: Tensor) -> Tensor: ...
    def margin(self, outputs: Tensor, name: int) -> Tensor: ...


@dataclass(frozen=True)
class Saliency:
    name: int
    """The place among the target's names of what is explained."""
    logits: Tensor
    maps: list[np.ndarray]
    """For each view, stretched over the model's input. What speaks against the output is 0."""
    attention: np.ndarray | None = None
    """Each view's weight in the pooling, if that has attention."""


def find_saliency(
    network: Network, chunks: Chunks, target: Explainable, name: int | None, check: Callable[[], None] = lambda: None
) -> Saliency:
    """`check` is called after each block, and may raise.

    `name` is a place among the target's names. By default it is the target's own choice, or else the best one.
    """
    model = network.model.requires_grad_(False)
    blocks = [model.get_submodule(each) for each in find_blocks(model) if not each.startswith(TASK_HEAD)]
    with _hooked([(block, lambda *_: check()) for block in blocks]):
        outputs, logits, attention = _through_the_head(network, chunks)
        with torch.enable_grad():
            own, name = logits[0, : target.outputs], target.explained_name if name is None else name
            if name is None:
                name = int(target.activate(own[None]).argmax())
            (pulls,) = torch.autograd.grad(target.margin(own, name), outputs)
            # In a large bag, each view's share of the saliency sets its brightness, and only the strongest get a map.
            shares = ((outputs - outputs.median(0).values) * pulls).flatten(1).sum(1).detach().relu().cpu().numpy()
            maps, strongest = [], np.argsort(-shares)[:_MOST_MAPS].tolist()
            for view, image in enumerate(_each_view(network, chunks)):
                if view not in strongest:
                    maps.append(np.broadcast_to(shares[view], _map_size(image)))
                    continue
                found = _map(model, image, _calls(model, blocks, image), pulls[view : view + 1])
                if len(shares) > _MOST_MAPS:
                    found = (found / found.max() if found.any() else found + 1) * shares[view]
                maps.append(found)
    return Saliency(name, logits.detach(), maps, attention)


def logits_of(network: Network, chunks: Chunks) -> Tensor:
    return _through_the_head(network, chunks)[1].detach()


def _through_the_head(network: Network, chunks: Chunks) -> tuple[Tensor, Tensor, np.ndarray | None]:
    """Each view's output, the logits that follow from those, and `Saliency.attention`."""
    with torch.no_grad():
        outputs = torch.cat([_backbone(network.model, image) for image in _each_view(network, chunks)])
    present, inputs = torch.ones(1, len(outputs), dtype=torch.bool, device=outputs.device), next(iter(chunks())).inputs
    positions = torch.cat([batch.positions for batch in chunks()], 1)[:, : len(outputs)]
    head = task_head(network.model)
    weights = head.attention_weights(outputs, present, positions) if head else None
    with torch.enable_grad():
        logits = run_head(network.model, outputs.requires_grad_(), present, inputs, positions=positions)
    return outputs, logits, None if weights is None else weights[0].detach().cpu().numpy()


def _each_view(network: Network, chunks: Chunks) -> Iterator[Tensor]:
    for batch in chunks():
        for _, one in islice(network.cut(batch, 1), int((batch.sizes[..., 0] > 0).sum())):
            yield network.images(one)


def _backbone(model: nn.Module, image: Tensor) -> Tensor:
    """With GeM's pooling, which the head then repeats over a single position."""
    head, output = task_head(model), run_backbone(model, image)
    return head.gem(output)[..., None] if head and head.gem else output


def _calls(model: nn.Module, blocks: list[nn.Module], image: Tensor) -> list[tuple[nn.Module, torch.Size]]:
    """The blocks with weights, in the order in which they run, with their outputs' shapes."""
    calls = []

    def record(block: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, Tensor) and next(block.parameters(), None) is not None:
            calls.append((block, output.shape))

    with torch.no_grad(), _hooked([(block, record) for block in blocks]):
        run_backbone(model, image)
    return calls


def _map_size(image: Tensor) -> list[int]:
    return [max(1, round(side * _MAP_SIDE / max(image.shape[2:]))) for side in image.shape[2:]]


def _map(model: nn.Module, image: Tensor, calls: list[tuple[nn.Module, torch.Size]], pull: Tensor) -> np.ndarray:
    """Its peak is the greatest worth of a spot, so that a sample's views can be compared."""
    blank = image.flatten(2).median(2).values[..., None, None].expand_as(image)
    maps = [each for share in (1, _FADED) for each in _proposals(model, blank.lerp(image, share), calls, pull)]
    radius = max(1, math.sqrt(_SPOT_SHARE * image[0, 0].numel() / math.pi))
    rows, columns = (torch.arange(side, device=image.device) + 0.5 for side in image.shape[2:])
    tried: dict[tuple[float, float], Tensor] = {}

    @torch.no_grad()
    def output(shown: Tensor) -> Tensor:
        return (_backbone(model, shown) * pull).sum()

    def worth(heat: Tensor) -> Tensor:
        """What the output loses when the spot is painted over, and what it gains when only the spot is shown."""
        y, x = ((at + 0.5) * len(rows) / len(heat) for at in divmod(int(heat.argmax()), heat.shape[1]))
        y, x = next((place for place in tried if math.dist(place, (y, x)) < radius / 4), (y, x))
        if (y, x) not in tried:
            spot = (rows[:, None] - y) ** 2 + (columns - x) ** 2 <= radius**2
            tried[y, x] = output(torch.where(spot, image, blank)) - output(torch.where(spot, blank, image))
        return tried[y, x]

    weights = (torch.stack(list(map(worth, maps))) + output(image) - output(blank)).relu() / 2
    total = (torch.stack(list(map(_peaking_at_1, maps))) * _peaking_at_1(weights)[:, None, None] ** 4).sum(0)
    return (_peaking_at_1(total) * weights.max()).cpu().numpy()


def _peaking_at_1(values: Tensor) -> Tensor:
    return values / values.max().clamp(min=1e-30)


def _proposals(
    model: nn.Module, image: Tensor, calls: list[tuple[nn.Module, torch.Size]], pull: Tensor
) -> list[Tensor]:
    """A map for each depth."""
    image_size = image.shape[2], image.shape[3]
    spatial = [(block, planes) for block, shape in calls if (planes := _as_planes(model, shape, image_size))]
    places = np.linspace(_FIRST_DEPTH * (len(spatial) - 1), len(spatial) - 1, _DEPTHS * bool(spatial)).round()
    size, maps = _map_size(image), []

    def tap(planes: _AsPlanes, output: Tensor) -> Tensor:
        features = planes(output.detach())
        unusual = features - features.flatten(1).median(1).values[:, None, None]
        tapped = output if output.requires_grad else output.detach().requires_grad_()
        # Feature by feature: before a normalisation, their sum is 0 wherever one thing outshines the rest.
        tapped.register_hook(lambda gradient: maps.append(_spread((unusual * planes(gradient)).relu().sum(0), size)))
        return tapped.clone()  # What follows may work in place.

    taps = dict(spatial[int(place)] for place in places)
    with _hooked([(block, partial(lambda each, *call: tap(each, call[2]), planes)) for block, planes in taps.items()]):
        _backbone(model, tap(lambda each: each[0], image)).backward(pull)
    for _ in range(2):  # The pixels' map, which comes last.
        maps[-1] = F.avg_pool2d(maps[-1][None], _SPECKLE, 1, _SPECKLE // 2)[0]
    return [each.relu() for each in maps]


def _spread(cells: Tensor, size: list[int]) -> Tensor:
    """Smoothed, since a fine layer's map is speckled."""
    cells = cells[None, None]
    if (step := math.ceil(max(cells.shape) / _FINEST_CELLS)) > 1:
        cells = F.avg_pool2d(cells, step, ceil_mode=True)
    if max(cells.shape) > 16:
        weights = cells.new_tensor([0.25, 0.5, 0.25])
        cells = F.conv2d(cells, torch.outer(weights, weights)[None, None], padding=1)
    return F.interpolate(cells, size, mode="bicubic")[0, 0]


def _as_planes(model: nn.Module, shape: torch.Size, image_size: tuple[int, int]) -> _AsPlanes | None:
    """None unless a tensor of this shape lies over the input."""
    if shape[0] != 1:
        return None
    strides = range(1, max(image_size))
    grids = [
        (rounded(image_size[0] / each), rounded(image_size[1] / each))
        for each in strides
        for rounded in (int, math.ceil)
    ]
    grids = [grid for grid in grids if math.prod(grid) > 1]

    def covers(rows: int, columns: int) -> bool:
        return rows * columns > 1 and abs(rows * image_size[1] - columns * image_size[0]) <= 2 * max(image_size)

    if len(shape) == 4:
        last = covers(*shape[1:3]) and (not covers(*shape[2:]) or getattr(model, "output_fmt", "") == "NHWC")
        if last or covers(*shape[2:]):
            return lambda each: each[0].permute(2, 0, 1) if last else each[0]
    if len(shape) == 3 and not hasattr(model, "unroll"):  # Hiera shuffles its tokens.
        for prefix in (getattr(model, "num_prefix_tokens", 0), 0, 1):
            if grid := next((grid for grid in grids if math.prod(grid) == shape[1] - prefix), None):
                return partial(_tokens, prefix, grid)
    return None


def _tokens(prefix: int, grid: tuple[int, int], tensor: Tensor) -> Tensor:
    return tensor[0, prefix:].T.unflatten(1, grid)


@contextmanager
def _hooked(hooks: list[tuple[nn.Module, Callable[..., Any]]]) -> Iterator[None]:
    with ExitStack() as handles:
        for module, hook in hooks:
            handles.enter_context(module.register_forward_hook(hook))
        yield
