"""What can be checked of the CUDA backend with no GPU."""

import json
import os
import re
from types import SimpleNamespace

import pytest
import torch

import dualtrain
from dualtrain.backends.eager import cuda
from dualtrain.backends.eager.nccl import prepare_nccl
from tests.support.layouts import ROOT, rank_variables, run


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("GET was unable to find an engine to execute this computation", True),
        ("FIND was unable to find an engine to execute this computation", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 2 'out of memory'", True),
        ("NCCL error: unhandled cuda error\nLast error:\nFailed to CUDA calloc 10485760 bytes", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":830', True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR", False),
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
    monkeypatch.setattr(cudnn, "allow_tf32", True)
    with pytest.raises(KeyboardInterrupt), cuda.tuned_for(precision):
        assert (cudnn.benchmark, cudnn.allow_tf32) == (False, tf32)
        raise KeyboardInterrupt
    assert (cudnn.benchmark, cudnn.allow_tf32, fractions) == (True, True, [1])


def test_a_card_that_this_torch_has_no_kernels_for_is_refused(fractions, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nFor debugging consider ...")

    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(dualtrain.UserError, match=r"no kernel image is available\. Install a build of torch"):
        backend()


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="torch 2.8 has only `allow_tf32`")
@pytest.mark.parametrize(
    "setting",
    [
        "pass",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.set_float32_matmul_precision('high')",
    ],
)
def test_fp32_is_exact_whatever_the_program_has_set_and_its_setting_comes_back(setting):
    """In a process of its own, since torch can't return to the state in which nothing was set."""
    before, within, after = json.loads(run("single", setting, entry="tests.support.tf32").stdout)
    assert "tf32" not in within and after == before


def test_ranks_without_local_rank_join_with_nccl_and_use_it_before_memory_is_measured():
    place = {name: value for name, value in rank_variables(2)[1].items() if not name.startswith("LOCAL_")}
    events = json.loads(run("single", entry="tests.support.pretended_nccl", env=place).stdout)
    assert events[:2] == ["joined with nccl", "took cuda:1"] and events[-1] == "measured"
    assert set(events[2:-1]) == {"all_reduce", "all_gather", "broadcast"}


def test_the_image_asks_for_the_gpus_and_finds_a_mounted_driver():
    lines = re.findall(r"^ENV (.*)", (ROOT / "docker/cuda.Dockerfile").read_text(), re.MULTILINE)
    variables = dict(word.split("=") for line in lines for word in line.split())
    assert variables["NVIDIA_VISIBLE_DEVICES"] == "all"
    assert {"compute", "utility"} <= set(variables["NVIDIA_DRIVER_CAPABILITIES"].split(","))
    assert "/usr/local/nvidia/lib64" in variables["LD_LIBRARY_PATH"].split(":")


def test_the_manual_names_the_old_cards_that_the_installed_torch_has_no_kernels_for():
    if not torch.version.cuda:
        pytest.skip("this torch was built without CUDA")
    rows = (ROOT / "docs/install.md").read_text().splitlines()
    for card, architecture in (("P100", "sm_60"), ("V100", "sm_70"), ("T4", "sm_75")):
        (row,) = (row for row in rows if row.startswith(f"| {card} |"))
        assert architecture in torch._C._cuda_getArchFlags().split() or "no kernels" in row
