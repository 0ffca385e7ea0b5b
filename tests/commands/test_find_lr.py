import pytest
from PIL import Image

import dualtrain
from tests.support import layouts
from tests.support.tiny import write_recipe


@pytest.mark.slow
def test_the_suggested_rate_learns_and_2_ranks_suggest_the_same(recipe, tmp_path):
    result = dualtrain.find_lr(recipe, out=tmp_path / "alone.png", steps=60, low=1e-4, high=1000)
    assert len(result.losses) < 60 and Image.open(result.plot).width > 500 and not (tmp_path / "run").exists()
    trained = dualtrain.train(recipe, {"train.lr": result.suggestion, "train.epochs": 8})
    assert trained.metrics["accuracy"] > 0.8
    options = ["--steps", 60, "--low", 1e-4, "--high", 1000, "--out", tmp_path / "ranks.png"]
    output = layouts.run("ranks", "find-lr", write_recipe(tmp_path / "recipe.yaml", recipe), *options).stdout
    assert output.count(f"train.lr={result.suggestion:g}\n") == 1


def test_rates_that_teach_nothing_give_no_suggestion_and_a_users_picture_is_kept(recipe, tmp_path):
    assert dualtrain.find_lr(recipe, out=tmp_path / "a.png", steps=40, low=1e-9, high=1e-8).suggestion is None
    Image.new("L", (1, 1)).save(tmp_path / "a.png")
    with pytest.raises(dualtrain.UserError, match="choose another name"):
        dualtrain.find_lr(recipe, out=tmp_path / "a.png")
