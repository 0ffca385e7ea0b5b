"""Any timm model as a list of blocks: the parts that are recomputed, or compiled, one at a time."""

from collections.abc import Iterator

from torch import nn

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_STAGE_CHILDREN = ("blocks", "layers", "stages")


def find_blocks(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The largest modules that are neither containers nor stages. No block lies inside another."""
    for name, child in module.named_children():
        if _holds_blocks(child):
            yield from find_blocks(child, f"{prefix}{name}.")
        else:
            yield prefix + name


def _holds_blocks(module: nn.Module) -> bool:
    if isinstance(module, _CONTAINERS):
        # A plain run of layers, such as a stem's convolution, norm and activation, is one block.
        return not isinstance(module, nn.Sequential) or len(module) > 8 or any(map(_is_composite, module))
    return hasattr(module, "grad_checkpointing") or any(
        isinstance(getattr(module, name, None), _CONTAINERS) for name in _STAGE_CHILDREN
    )


def _is_composite(module: nn.Module) -> bool:
    return any(next(child.parameters(), None) is not None for child in module.children())
