"""3x3 convolutions on a CPU by Winograd's F(4x4, 3x3), which takes a quarter of the multiplications.

cuDNN does this by itself; oneDNN does not. Each 4x4 tile of the output comes from 36 points. Going to the points and
back is a sparse matrix times rows of channels, padding included. The backward pass uses their transposes.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import register_flop_formula

_TILE, _SIDE, _POINTS = 4, 6, 36
_NODES = (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)
"""And infinity. They round several times less than the textbook's 0, 1, -1, 2 and -2."""
_PIXELS_AT_ONCE, _MAX_PIXELS = 2**13, 2**14
"""These bound the scratch memory, and the sparse matrices. A larger map than the last is convolved directly."""
_KERNELS_AT_ONCE = 2**17 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 2**15
"""Each takes 144 bytes of scratch memory. With AVX-512, wider products are the faster ones."""


def suits_this_cpu() -> bool:
    """Elsewhere torch has no fast kernel for the sparse products."""
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


def use_winograd(model: nn.Module) -> None:
    """Names and state stay as they are."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and (layer.groups, layer.padding_mode) == (1, "zeros"):  # noqa: SIM102
            if layer.kernel_size == (3, 3) and layer.stride == layer.padding == layer.dilation == (1, 1):
                vars(layer)["_conv_forward"] = _fastest


def _fastest(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    suits = x.dtype == torch.float32 and x.dim() == 4 and not torch.is_autocast_enabled("cpu")
    return convolve(x, weight, bias) if suits and _pays(x, weight) else F.conv2d(x, weight, bias, padding=1)


def _pays(x: Tensor, weight: Tensor) -> bool:
    """From shapes, not from a timing, so that a resumed run rounds as before.

    The costs are measured, in multiplications of a direct convolution, whose backward pass is the slower one.
    """
    (count, inputs, height, width), outputs = x.shape, weight.shape[0]
    tiles = _tiles(x.shape)
    cost = (54 * tiles + 1200) * inputs * outputs + 2000 * tiles * (inputs + outputs) + 15e6
    per_pixel = 12 if torch.is_grad_enabled() and weight.requires_grad else 9
    return height * width <= _MAX_PIXELS and cost < per_pixel * count * height * width * inputs * outputs


def _tiles(shape: torch.Size) -> int:
    return shape[0] * -(-shape[2] // _TILE) * -(-shape[3] // _TILE)


@torch.library.custom_op("dualtrain::convolve", mutates_args=())
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A 3x3 convolution with stride 1 and padding 1, by Winograd's algorithm.

    It is one operator, so a step keeps only what a convolution keeps.
    """
    output = _empty(x, len(weight))
    for images in _some_images(x):
        inputs, outputs = _image_maps(len(x[images]), *x.shape[2:])
        points = inputs.there(x[images])
        for channels in _some_channels(weight):
            result = output[images, channels]
            result.copy_(outputs.back(points @ _kernels(weight[channels]).mT, result))
    return output if bias is None else output.add_(bias[:, None, None])


@torch.library.custom_op("dualtrain::convolve_backward", mutates_args=())
def _gradients(gradient: Tensor, x: Tensor, weight: Tensor, of_x: bool, of_weight: bool) -> tuple[Tensor, Tensor]:
    """One that is not wanted is empty."""
    for_x, for_weight = _gradient_shapes(gradient, x, weight, of_x, of_weight)
    for_weight.zero_()
    for images in _some_images(x):
        inputs, outputs = _image_maps(len(x[images]), *x.shape[2:])
        arriving = outputs.there(gradient[images])
        if of_weight:
            points = inputs.there(x[images])
            for channels in _some_channels(weight):
                total = for_weight[channels]
                total += _kernel_map(len(total)).back(arriving[..., channels].mT @ points, total)
        if of_x:
            first, *others = _some_channels(weight)
            points = arriving[..., first] @ _kernels(weight[first])
            for channels in others:
                points.baddbmm_(arriving[..., channels], _kernels(weight[channels]))
            for_x[images] = inputs.back(points, x[images])
    return for_x, for_weight


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    of_x, of_weight, of_bias = ctx.needs_input_grad
    for_x, for_weight = _gradients(gradient, *ctx.saved_tensors, of_x, of_weight)
    return for_x if of_x else None, for_weight if of_weight else None, gradient.sum((0, 2, 3)) if of_bias else None


OPERATOR = torch.ops.dualtrain.convolve.default
convolve.register_autograd(_backward, setup_context=_keep)
convolve.register_fake(lambda x, weight, bias: _empty(x, weight.shape[0]))


@_gradients.register_fake
def _gradient_shapes(_: Tensor, x: Tensor, weight: Tensor, of_x: bool, of_weight: bool) -> tuple[Tensor, Tensor]:
    return _empty(x if of_x else x[:0], x.shape[1]), _empty(weight if of_weight else weight[:0], x.shape[1])


@register_flop_formula(torch.ops.dualtrain.convolve)
def _flops(x: torch.Size, weight: torch.Size, bias: Any, **_: Any) -> int:
    return 4 * _POINTS * _tiles(x) * weight[0] * weight[1]  # The transforms take as long as the products.


@register_flop_formula(torch.ops.dualtrain.convolve_backward)
def _backward_flops(gradient: torch.Size, x: torch.Size, weight: torch.Size, *wanted: bool, **_: Any) -> int:
    return sum(wanted) * 4 * _POINTS * _tiles(x) * weight[0] * weight[1]


def _empty(like: Tensor, channels: int) -> Tensor:
    shape = (like.shape[0], channels, *like.shape[2:])
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


def _some_images(x: Tensor) -> list[slice]:
    return _slices(len(x), _PIXELS_AT_ONCE // x.shape[2:].numel())


def _some_channels(weight: Tensor) -> list[slice]:
    return _slices(len(weight), _KERNELS_AT_ONCE // weight.shape[1])


def _slices(length: int, most: int) -> list[slice]:
    return [slice(start, start + max(1, most)) for start in range(0, length, max(1, most))]


def _kernels(weight: Tensor) -> Tensor:
    return _kernel_map(len(weight)).there(weight)


class _Sparse(NamedTuple):
    columns: Tensor
    starts: Tensor
    values: Tensor

    def times(self, tensor: Tensor) -> Tensor:
        """The last axis holds the channels, and all others the rows."""
        rows = tensor.detach().contiguous().flatten(0, -2)
        return F.embedding_bag(
            self.columns, rows, self.starts, mode="sum", per_sample_weights=self.values, include_last_offset=True
        )


class _Map(NamedTuple):
    """Between [images, channels, height, width] and [points, tiles, channels]."""

    matrix: _Sparse
    transpose: _Sparse

    def there(self, images: Tensor) -> Tensor:
        return self.matrix.times(images.movedim(1, -1)).unflatten(0, (_POINTS, -1))

    def back(self, points: Tensor, like: Tensor) -> Tensor:
        return self.transpose.times(points).view(like.movedim(1, -1).shape).movedim(-1, 1)


@lru_cache(maxsize=32)
def _image_maps(count: int, height: int, width: int) -> tuple[_Map, _Map]:
    """For the input and for the output."""
    for_input, for_output = np.linalg.inv(_powers(_SIDE)).T.round(12), _powers(_TILE)
    return (
        _map(count, _tiled(for_input, height, padding=1), _tiled(for_input, width, padding=1)),
        _map(count, _tiled(for_output, height, padding=0), _tiled(for_output, width, padding=0)),
    )


@lru_cache(maxsize=32)
def _kernel_map(count: int) -> _Map:
    return _map(count, _powers(3), _powers(3))


def _powers(terms: int) -> np.ndarray:
    """Evaluates a polynomial at the nodes."""
    return np.vstack([np.vander(_NODES, terms, increasing=True), np.eye(terms)[-1]])


def _tiled(matrix: np.ndarray, length: int, padding: int) -> np.ndarray:
    """The matrix once for each tile along a side. What lies beyond the side is zero, so its columns go."""
    starts = range(0, length, _TILE)
    whole = np.zeros((len(starts), _SIDE, length + _SIDE))
    for tile, start in enumerate(starts):
        whole[tile, :, start : start + matrix.shape[1]] = matrix
    return whole[..., padding : padding + length].reshape(-1, length)


def _map(count: int, down: np.ndarray, across: np.ndarray) -> _Map:
    from scipy import sparse

    one = sparse.kron(sparse.csr_matrix(down), sparse.csr_matrix(across), "csr").astype(np.float32)
    order = np.arange(count * one.shape[0]).reshape(count, -1, _SIDE, len(across) // _SIDE, _SIDE)
    matrix = sparse.kron(sparse.identity(count, np.float32), one, "csr")[order.transpose(2, 4, 0, 1, 3).ravel()]
    arrays = ((each.indices, each.indptr, each.data) for each in (matrix, matrix.T.tocsr()))
    return _Map(*(_Sparse(*map(torch.from_numpy, each)) for each in arrays))
