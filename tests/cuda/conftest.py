import pytest
import torch


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    assert torch.cuda.is_available(), "these tests need an NVIDIA GPU and a CUDA build of torch"
