"""What can be checked of the CUDA backend with no GPU."""

import os

import pytest
import torch

from dualtrain.backends.eager import cuda
from dualtrain.backends.eager.nccl import prepare_nccl


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("GET was unable to find an engine to execute this computation", True),
        ("FIND was unable to find an engine to execute this computation", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_each_librarys_words_for_running_out_of_memory_are_known(message, expected):
    assert object.__new__(cuda.CudaBackend).is_out_of_memory(RuntimeError(message)) == expected


@pytest.mark.parametrize(("kernel", "asked"), [("6.8.0-generic", 1), ("5.15.90.1-microsoft-standard-WSL2", 0)])
def test_one_growing_segment_is_asked_for_by_the_new_name_and_not_under_wsl(monkeypatch, kernel, asked):
    settings = []
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(cuda.platform, "release", lambda: kernel)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", settings.append, raising=False)
    monkeypatch.delattr(torch.cuda.memory, "_set_allocator_settings", raising=False)
    cuda._grow_one_segment()
    assert settings == ["expandable_segments:True"] * asked


@pytest.mark.parametrize(("driver", "mended"), [("535.104.05", True), ("560.35.03", False)])
def test_rtx_40_cards_on_an_old_driver_get_nccls_variables(monkeypatch, driver, mended):
    from accelerate.utils import environment

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(environment, "get_gpu_info", lambda: (["NVIDIA GeForce RTX 4090"] * 2, 2))
    monkeypatch.setattr(environment, "get_driver_version", lambda: driver)
    prepare_nccl()
    assert os.environ == ({"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"} if mended else {})
