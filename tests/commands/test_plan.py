import json

import pytest
from typer.testing import CliRunner

import dualtrain
from dualtrain.cli.main import app
from tests.support.tiny import write_recipe


def test_data_need_not_be_packed_and_the_head_follows_the_given_classes(recipe):
    def weights(classes):
        return dualtrain.plan(recipe, ["data.path=nowhere"], target="T4", classes=classes).plan.stage.weight_bytes

    assert weights(103) - weights(3) == 100 * (6 + 1) * 4


def test_json_alone_goes_to_standard_output(recipe, tmp_path):
    path = str(write_recipe(tmp_path / "recipe.yaml", recipe))
    content = json.loads(CliRunner().invoke(app, ["plan", path, "data.path=none", "--target", "2xt4", "--json"]).stdout)
    (stage,) = content["stages"]
    assert (content["replicas"], content["precision"], stage["micro_batch"], stage["accumulation"]) == (2, "fp16", 4, 2)
    parts = "weight", "gradient", "optimizer", "batch", "activation", "overhead"
    assert sum(stage[f"{part}_bytes"] for part in parts) == stage["predicted_bytes"]
    assert "Host RAM" in CliRunner().invoke(app, ["plan", path]).stdout


def test_measuring_gives_hours_that_follow_from_the_speed_and_writes_nothing(recipe, tmp_path):
    speed = dualtrain.plan(recipe, measure=True).speed
    assert speed.hours_per_epoch == pytest.approx(64 / speed.images_per_second / 3600)
    assert speed.hours_per_run == pytest.approx(2 * speed.hours_per_epoch)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"target": "t5"}, "use one of .*t4"), ({"target": "t4", "measure": True}, "this machine"), ({"classes": 1}, "2")],
)
def test_bad_options_name_the_remedy(recipe, options, message):
    with pytest.raises(dualtrain.UserError, match=message):
        dualtrain.plan(recipe, **options)
