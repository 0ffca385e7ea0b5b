import gc
import os
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import tests.support.network  # noqa: F401
from dualtrain import plugins
from tests.support.tables import pack_table
from tests.support.tiny import pack_tiny, tiny_recipe

# Left to itself, torch_xla looks for a TPU, and asks the cloud's metadata server about it.
os.environ["PJRT_DEVICE"] = "CPU"
os.environ.pop("CPU_NUM_DEVICES", None)  # Each test that rehearses sets its own.
# Nor may a cloud client look for credentials, or reach anything but this machine.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ENDPOINT_URL="http://127.0.0.1:9")
os.environ.update(AWS_ACCESS_KEY_ID="dummy-user", AWS_SECRET_ACCESS_KEY="dummy-secret", AWS_DEFAULT_REGION="us-east-1")
# XLA's CPU compiler spends most of a test optimising machine code that then runs for a moment.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true --xla_cpu_use_fusion_emitters=false "
    "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_multi_thread_eigen=false"
)
torch.set_num_threads(1)  # The tensors are tiny, and idle threads spin on cores that other tests need.
pytest.register_assert_rewrite("tests.support.layouts", "tests.support.results")


@pytest.fixture(scope="session")
def tiny_shards(tmp_path_factory):
    """64 training and 16 validation samples, beside their images/ and labels.csv. Tests only read them."""
    return pack_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def recipe(tiny_shards, tmp_path):
    """The tiny recipe, whose run.dir is tmp_path / "run"."""
    return tiny_recipe(tiny_shards, tmp_path / "run")


@pytest.fixture(scope="session")
def table_shards(tmp_path_factory):
    """96 samples with a column of every kind: see `table_row`."""
    return pack_table(tmp_path_factory.mktemp("table"))


@pytest.fixture(autouse=True)
def _quick_collections(monkeypatch, request):
    """A run collects garbage several times, which takes longer in pytest's large heap than a tiny run does."""
    if not request.node.get_closest_marker("cuda"):
        young = SimpleNamespace(collect=partial(gc.collect, 1), freeze=gc.freeze, unfreeze=gc.unfreeze)
        monkeypatch.setattr("dualtrain.host.heap.gc", young)


@pytest.fixture(autouse=True)
def _own_plugins(monkeypatch):
    """What a test registers ends with it."""
    for name in ("_ENTRIES", "_LOADED"):
        monkeypatch.setattr(plugins, name, dict(getattr(plugins, name)))
