"""A GPU's trace, built by hand from torch's own events. tests/cuda/ has real ones."""

import pytest
import torch
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

from dualtrain.training.profile_times import step_times

TRITON, GEMM = "triton_poi_fused_convolution_silu_0", "nvjet_tst_128x256_64x4_2x1_v_bz_TNT"


def on_host(name, start, end, *launched):
    event = FunctionEvent(0, name, 0, start, end)
    for kernel in launched:
        event.append_kernel(kernel.name, 0, kernel.time_range.elapsed_us())
    return event


def on_gpu(name, start, end, **details):
    return FunctionEvent(0, name, 0, start, end, device_type=DeviceType.CUDA, **details)


def microseconds(times):
    return {kind: round(1e6 * seconds) for kind, seconds in times["seconds_per_step"].items() if seconds}


def test_triton_and_replayed_kernels_count_once_each_beside_those_of_operators():
    launched, fused = on_gpu(GEMM, 0, 100), on_gpu(TRITON, 100, 300)
    replayed = [
        on_gpu(TRITON, 400, 600),
        on_gpu(GEMM, 600, 650),
        on_gpu("sm90_xmma_wgrad_implicit_gemm_bf16bf16", 650, 680),
        on_gpu("void cudnn::bn_fw_tr_1C11_kernel_NCHW<float>", 680, 700),
    ]
    host = [
        on_host("ProfilerStep#2", 0, 1000),
        on_host("aten::cudnn_convolution", 0, 10, launched),
        on_host(TRITON, 10, 20, fused),
        on_host("cudaGraphLaunch", 390, 400, *replayed),
    ]
    mirrored = on_gpu("ProfilerStep#2", 0, 700, is_user_annotation=True)
    times = step_times([*host, launched, fused, *replayed, mirrored], 1)
    assert microseconds(times) == {
        "all": 1000,
        "compiled kernels": 400,
        "convolutions": 130,
        "matrix products": 50,
        "normalisation": 20,
        "the host's own work": 400,
    }
    assert times["kernels"][0] == {"name": TRITON, "launches_per_step": 2, "seconds_per_step": pytest.approx(400e-6)}
    assert len(times["kernels"]) == 4 and times["idle_share"] == pytest.approx(0.4)


def test_the_gpu_idles_when_no_stream_runs_a_kernel_within_the_steps():
    steps = [on_host("ProfilerStep#2", 100, 600), on_host("ProfilerStep#3", 600, 1100)]
    kernels = [on_gpu(GEMM, *span) for span in ((0, 200), (300, 600), (400, 500), (550, 700), (1000, 1500))]
    times = step_times([*steps, *kernels, on_gpu("Memcpy HtoD (Pinned -> Device)", 700, 1000)], 2)
    assert times["idle_share"] == pytest.approx(0.4) and times["kernels"][0]["launches_per_step"] == 2.5


@pytest.mark.slow
def test_on_a_cpu_compiled_code_is_no_work_of_the_host():
    compiled, x = torch.compile(lambda x: x.sin().cos()), torch.ones(1000)
    compiled(x)
    with torch.profiler.profile() as trace, torch.profiler.record_function("ProfilerStep#1"):
        compiled(x)
    times = step_times(trace.events(), 1)
    assert times["seconds_per_step"]["compiled kernels"] > 0 and times["idle_share"] is None
