"""Each kind of task and input, against the CPU."""

import pytest

import dualtrain
from tests.support.dense_tasks import EXAMPLES, dense_recipes
from tests.support.instruments import stack_of_slices, write_set
from tests.support.own_tasks import PLUGINS
from tests.support.results import largest_difference, read_weights
from tests.support.tasks import STAGED, TASKS
from tests.support.tiny import tiny_recipe

pytestmark = pytest.mark.cuda


def assert_as_on_the_cpu_and_finite_in_fp16(recipe, folder, limit=1e-4, plugins=()):
    def trained(backend, precision):
        keys = {"hardware.backend": backend, "hardware.precision": precision, "run.dir": folder / backend / precision}
        return dualtrain.train(recipe, keys, plugins=plugins)

    on_gpu, on_cpu = trained("cuda", "fp32"), trained("cpu", "fp32")
    assert largest_difference(read_weights(on_gpu.dir), read_weights(on_cpu.dir)) < limit
    assert on_gpu.metrics == pytest.approx(on_cpu.metrics, abs=0.01, nan_ok=True)
    assert trained("cuda", "fp16").summary["dropped_steps"] == 0


@pytest.mark.parametrize("name", [*TASKS, "staged"])
def test_a_task_with_one_vector_for_each_sample(table_shards, tmp_path, name):
    assert_as_on_the_cpu_and_finite_in_fp16(tiny_recipe(table_shards, tmp_path, TASKS.get(name, STAGED)), tmp_path)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    pytest.importorskip("segmentation_models_pytorch")
    return dense_recipes(tmp_path_factory.mktemp("dense"))


@pytest.mark.parametrize("name", ["unet", "fpn", *EXAMPLES])
def test_segmentation_and_the_tasks_in_examples(dense, tmp_path, name):
    assert_as_on_the_cpu_and_finite_in_fp16(dense[name], tmp_path, 1e-4 if name in EXAMPLES else 1e-3, PLUGINS)


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    table = write_set(tmp_path_factory.mktemp("scans"), stack_of_slices, 48)
    return dualtrain.pack(table, table.parent / "shards", frames=True).path


BAGS = {"task.kind": "binary", "data.views": {"count": 4, "pick": "random"}, "train.batch_size": 8}


@pytest.mark.parametrize("pool", ["attention", "gru", "transformer"])
def test_bags_of_slices(scans, tmp_path, pool):
    recipe = tiny_recipe(scans, tmp_path, BAGS | {"model.view_pool": pool})
    assert_as_on_the_cpu_and_finite_in_fp16(recipe, tmp_path, 1e-3)


def test_cached_features(scans, tmp_path):
    keys = {"model.view_pool": "attention", "train.freeze": "backbone", "hardware.cache_dir": tmp_path / "cache"}
    assert_as_on_the_cpu_and_finite_in_fp16(tiny_recipe(scans, tmp_path, BAGS | keys), tmp_path)
    assert len(list((tmp_path / "cache").rglob("*.features"))) >= 2  # One for each precision, at least.
