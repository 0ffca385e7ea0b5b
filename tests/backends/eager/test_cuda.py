"""What can be checked of the CUDA backend with no GPU."""

import os
from types import SimpleNamespace

import pytest
import torch

import dualtrain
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


@pytest.fixture
def fractions(monkeypatch):
    """A T4 of 16 GB, of which another program holds 3 and torch's allocator 1. Returns the limits that are set."""
    card, limits = SimpleNamespace(name="Tesla T4", major=7, total_memory=16 * 10**9), []
    answers = {"get_device_properties": card, "get_device_name": card.name, "memory_reserved": 10**9}
    answers |= {"mem_get_info": (12 * 10**9, card.total_memory)}
    for name in (*answers, "Stream", "reset_peak_memory_stats", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: answers.get(name))
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share, *_: limits.append(share))
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")
    return limits


def backend():
    return cuda.CudaBackend(torch.device("cpu"), "auto", bool, None, None)


def test_a_plan_gets_what_other_programs_and_the_libraries_leave(fractions):
    t4 = backend()
    assert (t4.target().capacity_bytes, t4.traits.precision) == (12_500_000_000, "fp16")
    for budget in (4 * 10**9, 20 * 10**9):
        t4.limit_memory(budget)
    assert fractions == [0.25, 1]


@pytest.mark.parametrize(("precision", "tf32"), [("fp32", False), ("bf16", True)])
def test_fp32_forgoes_tf32_and_a_failed_run_gives_the_caller_its_settings_back(fractions, monkeypatch, precision, tf32):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn, "benchmark", True)
    monkeypatch.setattr(cudnn, "allow_tf32", not tf32)
    with pytest.raises(KeyboardInterrupt), cuda.tuned_for(precision):
        assert (cudnn.benchmark, cudnn.allow_tf32) == (False, tf32)
        raise KeyboardInterrupt
    assert (cudnn.benchmark, cudnn.allow_tf32, fractions) == (True, not tf32, [1])


def test_a_card_that_this_torch_has_no_kernels_for_is_refused(fractions, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nFor debugging consider ...")

    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(dualtrain.UserError, match=r"no kernel image is available\. Install a build of torch"):
        backend()
