import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import dualtrain
from tests.support.tiny import tiny_pixels, tiny_recipe


@pytest.fixture(scope="module")
def runs(tiny_shards, tmp_path_factory):
    folder, keys = tmp_path_factory.mktemp("soup"), {"model.name": "test_resnet", "train.epochs": 1}
    return [
        dualtrain.train(tiny_recipe(tiny_shards, folder / str(lr), keys | {"train.lr": lr})).dir for lr in (0.02, 0.05)
    ]


def test_it_is_the_mean_with_the_statistics_that_torch_measures(runs, tiny_shards, tmp_path):
    result = dualtrain.average(runs, tmp_path / "soup")
    one, other, mean = (load_file(run / "model.safetensors") for run in (*runs, result.dir))
    model = dualtrain.load(result.dir).module
    for name, _ in model.named_parameters():
        assert torch.allclose(mean[name], (one[name] + other[name]) / 2, atol=1e-7)
    pixels = torch.from_numpy(np.stack([tiny_pixels(index) for index in np.random.default_rng(0).permutation(64)]))
    images = (pixels / 255 - torch.tensor(model.pretrained_cfg["mean"])) / torch.tensor(model.pretrained_cfg["std"])
    torch.optim.swa_utils.update_bn(images.permute(0, 3, 1, 2).split(4), model)
    for name, expected in model.state_dict().items():
        assert "running" not in name or torch.allclose(mean[name], expected, rtol=1e-3, atol=1e-4), name
    assert dualtrain.evaluate([result.dir, *runs]).samples == 16
    assert dualtrain.average(runs[::-1], tmp_path / "soup").metrics == result.metrics != {}
    with pytest.raises(dualtrain.UserError, match="it is an average of other runs"):
        dualtrain.train(dualtrain.load_recipe(result.dir / "recipe.yaml", {"train.epochs": 2}))


@pytest.mark.slow
def test_folds_get_no_score_and_remember_all_that_they_were_trained_on(tiny_shards, tmp_path):
    keys = {"data.validation": {"folds": 2, "fold": "all"}, "train.epochs": 1, "train.ema": 0.5}
    folds = dualtrain.train(tiny_recipe(tiny_shards, tmp_path / "folds", keys)).dir
    result = dualtrain.average(folds, tmp_path / "soup")
    assert (result.status, result.metrics) == ("finished", {})
    assert dualtrain.predict(result.dir, tiny_shards).samples == 80
    with pytest.raises(dualtrain.UserError, match="trained on 80 of the 80"):
        dualtrain.evaluate(result.dir, tiny_shards)


def test_runs_without_a_common_start_and_a_used_folder_are_refused(runs, tiny_shards, tmp_path):
    keys = {"model.name": "test_resnet", "train.epochs": 1, "run.seed": 5, "train.lr": 0.02}
    other = dualtrain.train(tiny_recipe(tiny_shards, tmp_path / "other", keys)).dir
    for given, out, cause in (
        ([runs[0], other], tmp_path / "soup", "did not start from the same weights"),
        (runs[:1], tmp_path / "soup", "two or more"),
        (runs, runs[0], "holds another run"),
    ):
        with pytest.raises(dualtrain.UserError, match=cause):
            dualtrain.average(given, out)
    assert not (tmp_path / "soup").exists()
