"""A private interface that has gone costs one saving or nicety, and says so."""

import sys

import pytest
import torch

from dualtrain.backends.eager import compiling
from dualtrain.backends.eager.backend import EagerBackend
from dualtrain.backends.targets import cpu_traits
from dualtrain.backends.xla import launcher
from dualtrain.console import warn_of_change
from dualtrain.memory.apply.policy import CHANNEL_CHUNKS, NORMS
from dualtrain.memory.trace import meter
from dualtrain.planning.planner import choose_phase
from tests.support.families import assert_same_pass, family_phase_model, one_pass

BACKEND = EagerBackend(torch.device("cpu"), cpu_traits("fp32"), "cpu", bool)


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    warn_of_change.cache_clear()


@pytest.mark.slow
def test_without_timms_blocks_a_plan_has_no_chunks_and_an_older_plan_still_runs(monkeypatch, capsys):
    keys = "model.name=efficientnet_b0", "train.batch_size=2"
    phase_model = family_phase_model("efficientnet", *keys, "train.image_size=512", "hardware.memory=min")
    before = choose_phase(phase_model, BACKEND.target()).policy
    monkeypatch.setitem(sys.modules, "timm.models._efficientnet_blocks", None)
    after = choose_phase(phase_model, BACKEND.target()).policy
    assert CHANNEL_CHUNKS.keys() & before.blocks.values() and not CHANNEL_CHUNKS.keys() & after.blocks.values()
    phase_model = family_phase_model("efficientnet", *keys, "train.image_size=128")
    assert_same_pass(one_pass(phase_model, BACKEND, before), one_pass(phase_model, BACKEND, None), 1e-3)
    assert capsys.readouterr().err.count("This version of timm differs") == 1


def test_without_torchs_dispatch_guard_whole_blocks_are_recomputed(monkeypatch, capsys):
    monkeypatch.delattr(torch._C, "_SetExcludeDispatchKeyGuard")
    phase_model = family_phase_model("resnet")
    assert_same_pass(one_pass(phase_model, BACKEND, NORMS), one_pass(phase_model, BACKEND, None))
    assert "whole blocks are recomputed" in capsys.readouterr().err


@pytest.mark.slow
def test_without_the_shortcut_through_fake_tensors_the_plan_is_the_same(monkeypatch, capsys):
    phase_model = family_phase_model("convnext", "train.image_size=256", "hardware.memory=min")
    before = choose_phase(phase_model, BACKEND.target())
    monkeypatch.setattr(meter, "fake_tensor", None)
    assert choose_phase(phase_model, BACKEND.target()) == before
    assert "planning takes two or three times as long" in capsys.readouterr().err


def test_without_inductors_cache_function_its_own_folder_is_used(monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(sys.modules, "torch._inductor.runtime.cache_dir_utils", None)
    compiling.keep_compiled(tmp_path)
    assert "torch's own cache" in capsys.readouterr().err


def test_without_torch_xlas_initialiser_replicas_still_start(monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(sys.modules, "torch_xla._internal", None)
    launcher._report_failed_starts(tmp_path)
    assert "This version of torch_xla differs" in capsys.readouterr().err
