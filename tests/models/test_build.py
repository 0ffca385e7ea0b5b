import pytest
import timm
import torch

import dualtrain
from dualtrain.models.build import build_model
from dualtrain.recipe.schema import Model
from tests.support.reference import read_image
from tests.support.results import largest_difference, read_table, read_weights
from tests.support.tiny import CLASSES, encoding_of, pack_tiny, tiny_pixels, tiny_recipe

BRIEF = {"train.batch_size": 8, "train.epochs": 1, "train.lr": 0.01}


@pytest.fixture(scope="module")
def oblong(tmp_path_factory):
    return pack_tiny(tmp_path_factory.mktemp("oblong"), 16, 3, pixels=lambda index: tiny_pixels(index, 64)[:32])


@pytest.mark.parametrize(
    ("name", "size"),
    [("test_efficientnet", None), ("test_convnext", None), ("test_nfnet", None), ("test_vit", (32, 64))],
)
def test_timm_loads_the_weights_and_gives_the_runs_scores_at_a_non_square_size(oblong, tmp_path, name, size):
    overrides = {"model.name": name, "model.args.drop_path_rate": 0.1, "train.image_size": [32, 64]}
    dualtrain.train(tiny_recipe(oblong, tmp_path, BRIEF | overrides))
    model = timm.create_model(name, num_classes=3, img_size=size, checkpoint_path=tmp_path / "model.safetensors")
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    rows = read_table(tmp_path / "predictions.csv")
    images = torch.stack([read_image(oblong.parent / "images" / row["id"]).float() for row in rows])
    scores = torch.tensor([[float(row[f"score_{label}"]) for label in CLASSES] for row in rows])
    torch.testing.assert_close(scores, model.eval()((images - mean) / std).softmax(1), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("name", "size"), [("test_vit", [8, 8]), ("nest_tiny", [64, 96])])
def test_a_size_that_a_transformer_cannot_take_is_refused_before_step_1(oblong, tmp_path, name, size):
    with pytest.raises(dualtrain.UserError, match=r"train\.image_size"):
        dualtrain.train(tiny_recipe(oblong, tmp_path / "run", BRIEF | {"model.name": name, "train.image_size": size}))
    assert not (tmp_path / "run").exists()


def test_initial_weights_follow_from_the_seed_and_leave_the_callers_generator_alone():
    state = torch.get_rng_state()
    first, again, other = (
        build_model(Model(name="tiny_norm_net"), encoding_of(3), [(16, 16)], seed=seed) for seed in (1, 1, 2)
    )
    assert torch.equal(torch.get_rng_state(), state)
    assert largest_difference(first.state_dict(), again.state_dict()) == 0
    assert largest_difference(first.state_dict(), other.state_dict()) > 0.01


def test_pretrained_weights_reach_the_run_under_a_new_head(oblong, tmp_path, monkeypatch):
    published = timm.create_model("test_vit").state_dict()
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *_, **__: dict(published))
    overrides = {"model.name": "test_vit", "model.pretrained": True, "train.freeze": "backbone"}
    run = dualtrain.train(tiny_recipe(oblong, tmp_path / "run", BRIEF | overrides | {"train.image_size": [32, 64]}))
    weights = read_weights(run.dir)
    changed = {name for name in published if not torch.equal(weights[name], published[name])}
    assert changed == {"head.weight", "head.bias", "pos_embed"}
    assert weights["pos_embed"].shape[1] == 1 + 2 * 4


def test_a_failed_download_says_what_to_do(oblong, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", fail)
    with pytest.raises(dualtrain.RunError, match=r"(?s)no network.*model\.pretrained=false"):
        dualtrain.train(tiny_recipe(oblong, tmp_path, BRIEF | {"model.name": "test_vit", "model.pretrained": True}))


def test_a_strided_1x1_stem_gives_timms_gradients_with_channels_last():
    """Left as it is, this aborts the process in the CPU's backward pass."""
    ours = build_model(Model(name="repvgg_a0"), encoding_of(3), [(63, 64)]).stem.to(memory_format=torch.channels_last)
    theirs = timm.create_model("repvgg_a0").stem
    theirs.load_state_dict(ours.state_dict())
    images = torch.randn(2, 3, 63, 64, generator=torch.Generator().manual_seed(0))
    ours(images.contiguous(memory_format=torch.channels_last)).square().mean().backward()
    theirs(images).square().mean().backward()
    for mine, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, expected.grad)
