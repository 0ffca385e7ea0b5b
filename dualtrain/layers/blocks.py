"""Any timm model as a list of blocks: the parts that are recomputed, or compiled, one at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from timm.models import ResNet
from torch import Tensor, nn

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_STAGE_CHILDREN = ("blocks", "layers", "stages")
_MOST_LAYERS = 16


def find_blocks(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The largest modules that are neither containers nor stages. No block lies inside another."""
    for name, child in module.named_children():
        if _holds_blocks(child):
            yield from find_blocks(child, f"{prefix}{name}.")
        else:
            yield prefix + name


def is_block(module: nn.Module) -> bool:
    """Whether the planner takes it as one. Otherwise it looks for blocks within."""
    layers = sum(bool(layer._parameters) for layer in module.modules())
    if layers > _MOST_LAYERS:
        return False
    # A dense layer has timm's switch for checkpointing, as stages do, and yet holds nothing but layers.
    return not _holds_blocks(module) or not (
        isinstance(module, _CONTAINERS) or any(map(_is_composite, module.children()))
    )


def is_users_code(model: nn.Module) -> bool:
    """Whether any layer comes from elsewhere than timm, torch or dualtrain, or was put together by a user."""
    packages = {type(layer).__module__.partition(".")[0] for layer in model.modules()}
    return not type(model).__module__.startswith("timm.") or not packages <= {"timm", "torch", "dualtrain"}


def compilable_blocks(model: nn.Module) -> list[str]:
    """The blocks in which there is something to fuse."""
    blocks = {name: model.get_submodule(name) for name in find_blocks(model)}
    return [
        name
        for name, block in blocks.items()
        if list(block.parameters()) and not isinstance(block, nn.Conv2d | nn.Linear)
    ]


def layers_fused_with(model: nn.Module, name: str) -> list[nn.Module]:
    """The layers that follow a block and are compiled with it, as the loose layers of a ResNet's stem are."""
    path, _, own = name.rpartition(".")
    owner = model.get_submodule(path)
    is_stem = own == "bn1" and getattr(type(owner), "forward_features", None) is ResNet.forward_features
    return [owner.get_submodule("act1"), owner.get_submodule("maxpool")] if is_stem else []


class Chain(nn.ModuleList):
    """Runs its layers as their classes define them, whatever has patched their `forward`."""

    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x = type(layer).forward(layer, x)
        return x


@dataclass(frozen=True)
class SkipPixels:
    """A hook that takes over a convolution's stride. Unlike a user's, it is known to take images one by one."""

    stride: tuple[int, ...]

    def __call__(self, _: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        return (inputs[0][..., :: self.stride[0], :: self.stride[1]],)


def pass_on(x: Tensor) -> Tensor:
    """The `forward` of a layer whose work another does."""
    return x


def backward_nodes(outputs: Iterable[Tensor]) -> set[Any]:
    seen, waiting = set(), [output.grad_fn for output in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return seen


def reached_leaves(outputs: Iterable[Tensor]) -> set[int]:
    """The ids of the leaf tensors that a backward pass from `outputs` would reach."""
    return {id(node.variable) for node in backward_nodes(outputs) if hasattr(node, "variable")}


def _holds_blocks(module: nn.Module) -> bool:
    if isinstance(module, _CONTAINERS):
        # A plain run of layers, such as a stem's convolution, norm and activation, is one block.
        return not isinstance(module, nn.Sequential) or len(module) > 8 or any(map(_is_composite, module))
    return hasattr(module, "grad_checkpointing") or any(
        isinstance(getattr(module, name, None), _CONTAINERS) for name in _STAGE_CHILDREN
    )


def _is_composite(module: nn.Module) -> bool:
    return any(next(child.parameters(), None) is not None for child in module.children())
