import json

import pytest

import dualtrain
from tests.support.layouts import ROOT, run
from tests.support.results import largest_difference, read_log, read_summary, read_weights
from tests.support.tiny import write_recipe

pytestmark = pytest.mark.slow

SETTINGS = {
    "model.name": "wide_net",
    "augment": {"crop_scale": [0.5, 1], "flip": "both", "rotate": 10, "brightness": 0.1},
    "train.image_size": 32,
    "train.lr": 0.02,
    # First with a frozen stem and each rank's own norms, then thawed and with norms joined across the ranks.
    "stages": [{"epochs": 1, "freeze": 2, "norm_batch": 8}, {"epochs": 1, "norm_batch": 16}],
    "hardware": {"backend": "cpu", "micro_batch": 8, "memory": "min"},
}


def test_with_inductor_recomputation_and_two_ranks_a_run_equals_the_eager_one(recipe, tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    path = write_recipe(tmp_path / "recipe.yaml", dualtrain.load_recipe(recipe, SETTINGS))
    eager, compiled = tmp_path / "eager", tmp_path / "compiled"
    common = "train", path, "--plugin", ROOT / "tests/support/wide_net.py", f"hardware.cache_dir={tmp_path / 'cache'}"
    run("ranks", *common, f"run.dir={eager}", "hardware.memory=auto")
    run("ranks", *common, f"run.dir={compiled}", "hardware.compile=true", timeout=1200)
    for stage in json.loads((compiled / "plan.json").read_text())["stages"]:
        policy = stage["savings"]
        pieces = [*(([name], strategy) for name, strategy in policy["blocks"].items()), *policy["runs"]]
        assert stage["compiled"] and any(
            strategy == "block" and {"1.0", "1.1"} & set(names) for names, strategy in pieces
        )
    assert list((tmp_path / "cache/inductor").rglob("*.so"))
    assert 0 < largest_difference(read_weights(compiled), read_weights(eager)) < 1e-4
    assert (
        max(abs(one["loss"] - other["loss"]) for one, other in zip(read_log(compiled), read_log(eager), strict=True))
        < 1e-4
    )
    assert len(set(read_summary(compiled)["replica_checksums"])) == 1
