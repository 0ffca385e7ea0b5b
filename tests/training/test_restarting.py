"""Replicas that run out of memory start again by themselves, under a smaller plan."""

import json

import pytest

import dualtrain
from tests.support import layouts, mirroring  # noqa: F401  It registers the transform.
from tests.support.results import largest_difference, read_log, read_weights
from tests.support.tiny import tiny_recipe, write_recipe

pytestmark = pytest.mark.slow
PLUGIN = layouts.ROOT / "tests/support/short_of_memory.py"
# With its norms frozen, any micro-batch will do.
KEYS = {
    "train.batch_size": 32,
    "train.image_size": 64,
    "train.freeze": ["plain", "fused", "flat"],
    "train.norm_batch": "auto",
    "run.checkpoint_every": "0.001s",
    "augment.transforms": ["mirrored"],  # Its forked workers hold the run's lock for as long as they live.
}


@pytest.mark.parametrize(
    ("layout", "replicas", "fits_below", "restarts"),
    [
        ("single", "hardware.replicas=2", 16, 1),
        ("torchrun", "", 4, 3),
        pytest.param("xla", "", 4, 3, marks=pytest.mark.xla),
    ],
)
def test_the_same_command_finishes_with_the_weights_of_the_smaller_plan(
    tiny_shards, tmp_path, layout, replicas, fits_below, restarts
):
    recipe = write_recipe(tmp_path / "r.yaml", tiny_recipe(tiny_shards, tmp_path / "run", KEYS))
    arguments = "train", recipe, *replicas.split(), "--plugin", PLUGIN
    said = layouts.run(layout, *arguments, replicas=2, env={"FITS_BELOW": str(fits_below)}, timeout=300).stderr
    assert said.count("Replica 1 ran out of memory") == restarts and "Traceback" not in said
    assert restarts == 1 or "Resuming after step" in said
    micro_batch = json.loads((tmp_path / "run/plan.json").read_text())["stages"][0]["micro_batch"]
    assert micro_batch < fits_below and [row["step"] for row in read_log(tmp_path / "run")] == [1, 2, 3, 4]
    smaller = dualtrain.train(recipe, {"run.dir": tmp_path / "smaller", "hardware.micro_batch": micro_batch})
    assert largest_difference(read_weights(tmp_path / "run"), read_weights(smaller.dir)) < 1e-5
