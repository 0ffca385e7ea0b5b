"""With `-n`, the workers start only once this file is loaded. So it imports nothing heavy at its top."""

import gc
import os
from functools import partial
from types import SimpleNamespace

import pytest

from dualtrain.system.collector import collection_paused

# Left to itself, torch_xla looks for a TPU, and asks the cloud's metadata server about it.
os.environ["PJRT_DEVICE"] = "CPU"
os.environ.pop("CPU_NUM_DEVICES", None)  # Each test that rehearses sets its own.
# Nor may a cloud client look for credentials, or reach anything but this machine.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ENDPOINT_URL="http://127.0.0.1:9")
os.environ.update(AWS_ACCESS_KEY_ID="dummy-user", AWS_SECRET_ACCESS_KEY="dummy-secret", AWS_DEFAULT_REGION="us-east-1")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")
# Tests that are run within a Slurm job are no part of it.
for _name in [name for name in os.environ if name.startswith("SLURM_")]:
    del os.environ[_name]
# XLA's CPU compiler spends most of a test optimising machine code that then runs for a moment.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true --xla_cpu_use_fusion_emitters=false "
    "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_multi_thread_eigen=false"
)
pytest.register_assert_rewrite("tests.support.layouts", "tests.support.results")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with collection_paused():
        try:
            return (yield)
        finally:
            gc.freeze()  # What the tests imported lasts, so no later search for garbage need walk it.


@pytest.fixture(scope="session", autouse=True)
def _tiny_networks():
    import torch

    import tests.support.network  # noqa: F401

    torch.set_num_threads(1)  # The tensors are tiny, and idle threads spin on cores that other tests need.


@pytest.fixture(scope="session")
def tiny_shards(tmp_path_factory):
    """64 training and 16 validation samples, beside their images/ and labels.csv. Tests only read them."""
    from tests.support.tiny import pack_tiny

    return pack_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def recipe(tiny_shards, tmp_path):
    """The tiny recipe, whose run.dir is tmp_path / "run"."""
    from tests.support.tiny import tiny_recipe

    return tiny_recipe(tiny_shards, tmp_path / "run")


@pytest.fixture(scope="session")
def table_shards(tmp_path_factory):
    """96 samples with a column of every kind: see `table_row`."""
    from tests.support.tables import pack_table

    return pack_table(tmp_path_factory.mktemp("table"))


@pytest.fixture(scope="session", autouse=True)
def _quick_collections(request):
    """A run collects garbage several times, which takes longer in pytest's large heap than a tiny run does."""
    with pytest.MonkeyPatch.context() as patch:
        if not any(test.get_closest_marker("cuda") for test in request.session.items):
            young = SimpleNamespace(collect=partial(gc.collect, 1), freeze=lambda: None, unfreeze=lambda: None)
            patch.setattr("dualtrain.system.heap.gc", young)
        yield


@pytest.fixture(autouse=True)
def _own_plugins(monkeypatch):
    """What a test registers ends with it."""
    from dualtrain import plugins

    for name in ("_ENTRIES", "_LOADED"):
        monkeypatch.setattr(plugins, name, dict(getattr(plugins, name)))
