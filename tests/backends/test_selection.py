import importlib.util
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import dualtrain
from dualtrain.backends import selection
from dualtrain.backends.targets import cuda_traits
from dualtrain.recipe.schema import Hardware
from tests.support.layouts import ROOT
from tests.support.tiny import write_recipe


@pytest.fixture
def machine(monkeypatch):
    """A pretended machine, at first with no accelerator and no torch_xla. Nothing is launched on an accelerator."""
    parts, find_spec = SimpleNamespace(gpu=False, cuda_works=False, tpu=False, torch_xla=None), importlib.util.find_spec
    monkeypatch.setattr(selection, "has_gpu", lambda: parts.gpu)
    monkeypatch.setattr(selection, "has_tpu", lambda: parts.tpu)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: parts.cuda_works)
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: parts.torch_xla if name == "torch_xla" else find_spec(name, *rest),
    )
    return parts


def test_auto_says_that_it_chose_the_cpu(machine, recipe, capsys):
    dualtrain.train(recipe, ["hardware.backend=auto"])
    assert "on 1 x cpu in fp32" in capsys.readouterr().err


def test_auto_takes_a_tpu_before_a_gpu(machine):
    machine.gpu = machine.cuda_works = True
    assert selection.choose_launcher(Hardware()).kind == "cuda"
    machine.tpu = machine.torch_xla = True
    assert type(selection.choose_launcher(Hardware())).__name__ == "XlaLauncher"


@pytest.mark.parametrize(("part", "remedy"), [("gpu", "Install a CUDA build"), ("tpu", "pip install torch==")])
def test_auto_refuses_a_broken_accelerator_and_the_cpu_must_be_asked_for(machine, part, remedy):
    setattr(machine, part, True)
    with pytest.raises(dualtrain.UserError, match=remedy):
        selection.choose_launcher(Hardware())
    assert selection.choose_launcher(Hardware(backend="cpu")).kind == "cpu"


@pytest.mark.parametrize(("backend", "remedy"), [("cuda", "Install a CUDA build"), ("xla", r"torch-xla\[tpu\]")])
def test_an_absent_backend_says_how_to_get_it(machine, backend, remedy):
    with pytest.raises(dualtrain.UserError, match=remedy):
        selection.choose_launcher(Hardware(backend=backend))


def test_xla_refuses_fp16_another_launcher_and_an_unasked_rehearsal(machine, monkeypatch):
    machine.torch_xla = True
    with pytest.raises(dualtrain.UserError, match="use bf16 or fp32"):
        selection.choose_launcher(Hardware(backend="xla", precision="fp16"))
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(dualtrain.UserError, match=r"use launch/tpu\.sh"):
        selection.choose_launcher(Hardware(backend="xla"))
    monkeypatch.delenv("PJRT_DEVICE")
    with pytest.raises(dualtrain.UserError, match="PJRT_DEVICE=CPU"):
        selection.choose_launcher(Hardware(backend="xla"))


@pytest.mark.parametrize(("capability", "expected"), [(6, "fp16"), (7, "fp16"), (8, "bf16"), (9, "bf16")])
def test_auto_precision_is_bf16_only_where_the_gpu_has_it(capability, expected):
    assert cuda_traits("auto", capability).precision == expected
    assert cuda_traits("fp32", capability).precision == "fp32"


@pytest.mark.parametrize(("device", "expected"), [("TPU", "bf16"), ("CPU", "fp32")])
def test_auto_precision_is_bf16_on_a_tpu_and_fp32_in_a_rehearsal(monkeypatch, device, expected):
    from dualtrain.backends.xla import launcher as xla_launch

    def stop_before_spawning(precision):
        raise LookupError(precision)

    monkeypatch.setitem(sys.modules, "torch_xla", None)
    monkeypatch.setattr(xla_launch, "xla_traits", stop_before_spawning)
    monkeypatch.setenv("PJRT_DEVICE", device)
    with pytest.raises(LookupError, match=expected):
        xla_launch.XlaLauncher("auto").launch(print)


@pytest.mark.xla
def test_torch_xla_is_not_imported_until_it_is_chosen(recipe, tmp_path):
    """Where it is installed, since that is where a stray import would pass unnoticed."""
    script = f"""
import importlib.util, sys, dualtrain, dualtrain.cli.main
assert "torch" not in sys.modules, "--help would be slow"
import tests.support.network
[getattr(dualtrain, name) for name in dualtrain.__all__]
assert importlib.util.find_spec("torch_xla") and "torch_xla" not in sys.modules
dualtrain.train({str(write_recipe(tmp_path / "recipe.yaml", recipe))!r})
assert "torch_xla" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
