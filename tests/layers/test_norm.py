import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn

from benchmarks.traffic.kernels import Counter
from dualtrain.backends.eager.groups import RankGroup
from dualtrain.backends.targets import cuda_traits
from dualtrain.layers.norm import GroupedNorm, Grouping, RunningStatistics
from dualtrain.layers.sync_batchnorm import SyncBatchNormByFormula, SyncBatchNormByKernels
from tests.support.joining import CASES, assert_joined_equals_whole


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("joined", [SyncBatchNormByFormula, SyncBatchNormByKernels])
def test_a_joined_norm_equals_batch_norm_on_the_whole_batch(joined, case):
    assert_joined_equals_whole(joined, *case)


def kernels_of(layer, grouping):
    """Forward and backward on CUDA's path, and the bytes of the input."""
    norm = GroupedNorm(layer, cuda_traits("auto", 7))
    RunningStatistics(norm, grouping).make_room()
    x, upstream = (torch.randn(4, 32, 64, 64).to(torch.float16, memory_format=torch.channels_last) for _ in range(2))
    with Counter() as counter:
        torch.autograd.grad(norm(x.requires_grad_()), [x, norm.weight, norm.bias], upstream)
    return counter.kernels, x.nbytes


@pytest.mark.parametrize("grouping", [Grouping(), Grouping(across=RankGroup.join(2, "cpu"))], ids=["native", "joined"])
def test_a_norm_passes_8_times_over_its_tensor_whether_or_not_it_is_joined(grouping):
    kernels, size = kernels_of(nn.BatchNorm2d(32), grouping)
    assert sum(kernel.moved_bytes for kernel in kernels) / size == pytest.approx(8, abs=0.05)


def test_a_norm_with_silu_clones_and_zeroes_nothing():
    kernels, _ = kernels_of(BatchNormAct2d(32, act_layer=nn.SiLU), Grouping())
    assert {kernel.name.removesuffix("_backward") for kernel in kernels} == {"native_batch_norm", "silu"}


def test_each_layers_statistics_start_at_a_multiple_of_16_bytes():
    layers = nn.Sequential(*(GroupedNorm(nn.BatchNorm2d(width), cuda_traits("auto", 7)) for width in (27, 38, 50, 61)))
    RunningStatistics(layers, Grouping()).make_room()
    rooms = [(len(room), room.data_ptr() % 16) for layer in layers for room in layer.moments.zeros]
    assert rooms == [(width, 0) for width in (27, 38, 50, 61) for _ in range(2)]
