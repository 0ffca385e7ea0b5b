import os
import shutil
import subprocess
import sys
from importlib import metadata
from unittest import mock

import psutil
import pytest
from packaging.version import Version

import dualtrain
from dualtrain.backends import presence
from dualtrain.commands.doctor import collective, devices, host, versions
from dualtrain.system.cgroups import Cgroups, MemoryLimit
from tests.support.forks import SEARCH_PATH
from tests.support.layouts import ROOT


def faults(findings):
    return [str(finding) for finding in findings if finding.level != "ok"]


def command(*arguments, path):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(path), SEARCH_PATH])}
    return subprocess.run(
        [sys.executable, "-m", "dualtrain", *arguments], env=variables, capture_output=True, text=True
    )


@pytest.mark.slow
def test_a_real_torch_xla_beside_another_torch_is_named_with_its_remedy(tmp_path):
    """The other environment's torch-xla, seen from this one."""
    parts = list(ROOT.glob(".venv-xla/lib/*/site-packages/torch_xla*")) + list(
        ROOT.glob(".venv-xla/lib/*/site-packages/_XLAC*")
    )
    if not parts or metadata.version("torch").startswith("2.9"):
        pytest.skip("needs .venv-xla, and another torch than its own")
    for part in parts:
        (tmp_path / part.name).symlink_to(part)
    result = command("doctor", path=tmp_path)
    assert result.returncode == 1 and "torch-xla: 2.9.0 needs torch 2.9, not" in result.stdout
    assert "pip install 'torch==2.9.*' 'torchvision==0.24.*' 'torch-xla==2.9.*'" in result.stdout


def test_it_works_when_torch_fails_to_import_and_train_warns_first(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9: cannot open shared object file')")
    (tmp_path / "torchvision-0.20.0.dist-info").mkdir()
    (tmp_path / "torchvision-0.20.0.dist-info/METADATA").write_text("Name: torchvision\nVersion: 0.20.0\n")
    result = command("doctor", path=tmp_path)
    assert result.returncode == 1 and "fails to load: ImportError: libcudnn.so.9" in result.stdout
    assert "Traceback" not in result.stderr
    assert command("train", "x.yaml", path=tmp_path).stderr.startswith(
        "Warning: torchvision: 0.20.0 was built for another"
    )


@pytest.mark.parametrize(
    ("packages", "cause", "remedy"),
    [
        ({}, "torch: It is not installed", "--upgrade torch torchvision"),
        ({"torch": "2.4.0"}, "older than 2.8", "--upgrade torch"),
        (
            {"torch": "2.9.0+cu126", "torchvision": "0.24.0+cpu", "torch-xla": "2.9.0", "libtpu": "0.0.21"},
            "different devices",
            "--force-reinstall",
        ),
        ({"torch": "2.8.0", "torchvision": "0.23.0"}, "torch-xla: It is not installed", "'torch-xla[tpu]==2.8.*'"),
        (
            {"torch": "2.9.0", "torchvision": "0.24.0", "torch-xla": "2.9.0", "libtpu": "0.0.17"},
            "0.0.17 is installed",
            "libtpu==0.0.21",
        ),
    ],
)
def test_versions_that_clash_on_a_tpu(monkeypatch, packages, cause, remedy):
    def version(name):
        if name not in packages:
            raise metadata.PackageNotFoundError
        return packages[name]

    monkeypatch.setattr(metadata, "version", version)
    monkeypatch.setattr(metadata, "requires", lambda _: ['libtpu==0.0.21; extra == "tpu"'])
    (fault,) = faults(versions.check_versions(True, True))
    assert cause in fault and remedy in fault


@pytest.mark.parametrize(
    ("packages", "said"),
    [
        ({"torch-xla": "2.9.0", "libtpu": "0.0.21.1"}, ""),
        ({"torch-tpu": "0.2.0"}, "torch-tpu, which succeeds torch-xla"),
    ],
)
def test_colabs_libtpu_is_accepted_and_torch_tpu_is_explained(monkeypatch, packages, said):
    known = {"torch": "2.9.0", "torchvision": "0.24.0"} | packages
    monkeypatch.setattr(versions, "installed", lambda name: Version(known[name]) if name in known else None)
    monkeypatch.setattr(metadata, "requires", lambda _: ['libtpu==0.0.21; extra == "tpu"'])
    found = "".join(faults(versions.check_versions(True, True)))
    assert said in found and bool(found) == bool(said)


@pytest.mark.xla
def test_on_a_worker_of_a_pod_it_opens_one_chip_of_its_own(monkeypatch):
    from torch_xla._internal import tpu

    pod = {"TPU_ACCELERATOR_TYPE": "v5litepod-16", "TPU_HOST_BOUNDS": "2,2,1", "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"}
    pod |= {"TPU_WORKER_HOSTNAMES": "a,b,c,d", "TPU_WORKER_ID": "2", "TPU_SKIP_MDS_QUERY": "1", "PJRT_DEVICE": "TPU"}
    probes = []
    with mock.patch.dict(os.environ, pod):
        assert tpu.num_tpu_workers() == 4
        monkeypatch.setattr(devices, "_probe", lambda name, timeout, variables: probes.append(variables))
        devices.check_xla(1, has_tpu=True)
        os.environ.update(probes[0])
        tpu.configure_topology(0, 1)
        assert (tpu.num_tpu_workers(), os.environ["TPU_PROCESS_ADDRESSES"]) == (1, "localhost:8476")


P100 = {"name": "P100", "capability": [6, 0], "fault": "CUDA error: no kernel image is available"}


@pytest.mark.parametrize(
    ("smi", "facts", "cause", "remedy"),
    [
        ("echo NVML is broken; exit 9", {}, "NVML is broken", "nvidia-driver"),
        ("exec sleep 60", {}, "no answer within 1 s", "nvidia-driver"),
        ("echo CUDA Version: 12.4", {"built_for": None, "cards": []}, "without CUDA", "torch==2.8"),
        ("echo CUDA Version: 12.4", {"built_for": "13.0", "cards": []}, "up to CUDA 12.4", "torch==2.8"),
        ("echo CUDA Version: 13.0", {"built_for": "13.0", "cards": [P100]}, "no kernels for the P100", "CUDA 12.6"),
        ("true", {"built_for": "13.0", "cards": [P100 | {"fault": "out of memory"}]}, "is taken", "end the process"),
    ],
)
def test_gpus_that_do_not_work(tmp_path, monkeypatch, smi, facts, cause, remedy):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{smi}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(devices, "_probe", lambda *_: facts)
    (fault,) = faults(devices.check_cuda(1))
    assert cause in fault and remedy in fault
    monkeypatch.setattr(devices, "run_quietly", lambda *_: "")
    facts |= {"built_for": "12.8", "cards": [{"name": "T4", "capability": [7, 5]}]}
    assert "takes fp16" in str(list(devices.check_cuda(1))[-1])


def test_several_working_gpus_are_asked_for_a_sum(monkeypatch):
    t4 = {"name": "T4", "capability": [7, 5]}
    monkeypatch.setattr(devices, "run_quietly", lambda *_: "")
    monkeypatch.setattr(devices, "check_collective", lambda *given: given)
    for cards, asked in (([t4], False), ([t4, t4], True), ([t4, P100], False)):
        monkeypatch.setattr(devices, "_probe", lambda *_, cards=cards: {"built_for": "12.8", "cards": cards})
        assert ((2, 7) in list(devices.check_cuda(7))) == asked


@pytest.fixture
def in_each_rank(tmp_path, monkeypatch):
    """Has every process that is started from here on run some code first."""

    def install(code):
        (tmp_path / "sitecustomize.py").write_text(f"import os, sys, time\n{code}")
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), SEARCH_PATH]))
        monkeypatch.delenv("NCCL_P2P_DISABLE", raising=False)

    return install


@pytest.mark.slow
def test_a_wrong_sum_that_is_right_without_peer_copies_names_that_remedy(in_each_rank):
    in_each_rank("if 'NCCL_P2P_DISABLE' not in os.environ: import torch; torch.distributed.all_reduce = id")
    finding = collective.check_collective(2, 600, "gloo")
    assert "the sum is wrong" in finding.text and finding.remedy == "export NCCL_P2P_DISABLE=1"


@pytest.mark.slow
@pytest.mark.parametrize(("mends", "remedy"), [(True, "export NCCL_P2P_DISABLE=1"), (False, "hardware.replicas=1")])
def test_ranks_that_hang_are_ended_and_tried_without_peer_copies(in_each_rank, mends, remedy):
    in_each_rank(f"os._exit(0) if {mends} and 'NCCL_P2P_DISABLE' in os.environ else time.sleep(600)")
    before = set(psutil.Process().children())
    finding = collective.check_collective(2, 2, "gloo")
    assert finding.level == "error" and "no answer within 2 s" in finding.text and finding.remedy.startswith(remedy)
    assert set(psutil.Process().children()) <= before


def test_a_rank_that_fails_is_quoted_without_waiting_for_the_other(in_each_rank):
    in_each_rank("time.sleep(600) if sys.argv[-2] == '0' else os.write(2, b'no shared memory') and os._exit(1)")
    assert "between them: no shared memory." in collective.check_collective(2, 600, "gloo").text


@pytest.mark.slow
def test_two_ranks_add_up_a_tensor():
    assert collective.check_collective(2, 600, "gloo").level == "ok"


def test_a_cramped_container_and_stray_variables(monkeypatch):
    usage = shutil.disk_usage(".")._replace(total=64e6, free=64e6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(Cgroups, "memory_limits", lambda _: [MemoryLimit(2e9, 0)])
    shm, ram, disk = faults(host.check_host(gpus=2))
    assert (
        "--shm-size" in shm and "cgroup" in ram and "--memory" in ram and "64.0 MB free" in disk and "run.dir" in disk
    )
    monkeypatch.setenv("TPU_PROCESS_ADDRESSES", "local")
    monkeypatch.setenv("XLA_USE_SPMD", "1")
    remedies = {finding.remedy for finding in host.check_variables(has_tpu=True)}
    assert remedies == {"unset XLA_USE_SPMD", "unset PJRT_DEVICE", "unset TPU_PROCESS_ADDRESSES"}


@pytest.mark.xla
def test_a_sound_xla_environment_runs_its_kernel(monkeypatch):
    monkeypatch.setattr(presence, "has_tpu", lambda: False)
    findings = {finding.check: finding.level for finding in dualtrain.doctor(600)}
    assert findings["torch-xla"] == findings["xla kernel"] == "ok" and "error" not in findings.values()
