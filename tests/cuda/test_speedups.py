import json

import pytest
import torch

import dualtrain
from dualtrain.layers.sync_batchnorm import SyncBatchNormByKernels
from tests.support.joining import CASES, assert_joined_equals_whole
from tests.support.results import largest_difference, read_weights
from tests.support.tiny import tiny_recipe

pytestmark = pytest.mark.cuda
SETTINGS = {"hardware.backend": "cuda", "model.name": "test_efficientnet", "train.image_size": 64, "train.lr": 0.01}
SETTINGS |= {"model.dropout": 0.2, "model.drop_path": 0.2, "augment.rotate": 10, "augment.crop_scale": [0.5, 1]}


@pytest.mark.parametrize("case", CASES)
def test_cudas_kernels_join_a_norm_as_their_stand_ins_do(case):
    assert_joined_equals_whole(SyncBatchNormByKernels, *case, device=torch.device("cuda", 0))


@pytest.mark.parametrize("memory", ["auto", "min"])
def test_a_cuda_graph_learns_the_same(tiny_shards, tmp_path, memory):
    keys = SETTINGS | {"hardware.precision": "fp32", "hardware.memory": memory}
    plain, replayed = (
        read_weights(
            dualtrain.train(tiny_recipe(tiny_shards, tmp_path / str(on), keys), {"hardware.cuda_graph": on}).dir
        )
        for on in (False, True)
    )
    assert largest_difference(plain, replayed) < 1e-4


def test_in_fp16_compiling_a_graph_and_recomputation_work_together(tiny_shards, tmp_path):
    recipe = tiny_recipe(tiny_shards, tmp_path / "plain", SETTINGS | {"hardware.precision": "fp16"})
    speedups = {"hardware.compile": True, "hardware.cuda_graph": True, "hardware.memory": "min"}
    plain, tuned = dualtrain.train(recipe), dualtrain.train(recipe, speedups | {"run.dir": tmp_path / "tuned"})
    assert json.loads((tuned.dir / "plan.json").read_text())["stages"][0]["savings"]["blocks"]
    assert largest_difference(read_weights(plain.dir), read_weights(tuned.dir)) < 1e-2


def test_in_the_trial_every_speedup_runs_and_agrees(tiny_shards, tmp_path):
    keys = SETTINGS | {"hardware.trial": True, "hardware.cache_dir": tmp_path / "cache"}
    result = dualtrain.train(tiny_recipe(tiny_shards, tmp_path / "run", keys))
    verdicts = json.loads((result.dir / "plan.json").read_text())["stages"][0]["trial"]["ways"]
    assert [verdict for verdict in verdicts.values() if verdict["fault"] and "no faster" not in verdict["fault"]] == []
    assert verdicts["cuda_graph"]["taken"]  # So small a model is all launches.
    assert (result.status, result.summary["dropped_steps"]) == ("finished", 0)
