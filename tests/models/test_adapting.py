"""`model.init_from` gives a backbone that computes what the checkpoint's did, or stops. timm is the reference."""

import pytest
import timm
import torch
from timm.layers import resample_abs_pos_embed

import dualtrain
from dualtrain.models.adapting import fit_tensors
from dualtrain.runs.initial_weights import load_initial_weights
from tests.support.results import read_weights

NARROW = {"embed_dim": 16, "depth": 1, "num_heads": 2}
SWIN = {"embed_dim": 8, "depths": (1, 1), "num_heads": (1, 1)}


def created(name, seed=0, **args):
    """As if trained: nothing is left at zero or one."""
    torch.manual_seed(seed)
    model = timm.create_model(name, **{"num_classes": 3} | args).eval()
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return model


def started(tmp_path, content, name, averaged=True, **args):
    torch.save(content, tmp_path / "given.pt")
    load_initial_weights(model := created(name, 9, **args), str(tmp_path / "given.pt"), [], averaged)
    return model


@pytest.mark.filterwarnings("ignore::UserWarning:timm")
@pytest.mark.parametrize(
    ("name", "args", "change"),
    [
        ("beit_base_patch16_224", NARROW | {"img_size": 48}, {"img_size": (96, 64)}),
        ("swin_tiny_patch4_window7_224", SWIN | {"img_size": 32, "window_size": 2}, {"window_size": 4}),
        ("deit_tiny_distilled_patch16_224", NARROW | {"img_size": 32}, {"img_size": 64, "in_chans": 1}),
        ("vit_tiny_patch16_224", NARROW | {"img_size": 32}, {"patch_size": 8, "in_chans": 5}),
        ("flexivit_small", NARROW | {"img_size": 32}, {"img_size": 80}),
        ("pit_ti_224", {"img_size": 32, "depth": [1, 1, 1]}, {"img_size": 64}),
        ("tresnet_m", {"layers": [1, 1, 1, 1], "width_factor": 0.25}, {"in_chans": 1}),
    ],
)
def test_a_file_is_adapted_as_timm_adapts_its_own_weights(tmp_path, name, args, change):
    tensors = created(name, **args).state_dict()
    overlay = {"state_dict": dict(tensors), "num_classes": 3, "custom_load": False}
    expected = timm.create_model(name, True, pretrained_cfg_overlay=overlay, num_classes=3, **args | change)
    torch.testing.assert_close(started(tmp_path, tensors, name, **args | change).state_dict(), expected.state_dict())


def test_a_grey_checkpoint_gives_the_same_outputs_for_grey_images_in_colour(tmp_path):
    source, grey = created("test_resnet", in_chans=1), torch.rand(2, 1, 32, 32)
    model = started(tmp_path, source.state_dict(), "test_resnet")
    torch.testing.assert_close(model(grey.expand(-1, 3, -1, -1)), source(grey), atol=1e-4, rtol=1e-4)


def test_the_authors_names_and_a_mask_token_are_understood(tmp_path):
    args, images = NARROW | {"img_size": 32}, torch.rand(2, 3, 32, 32)
    source = created("deit3_small_patch16_224", **args)
    renamed = {
        key.replace("ls1.gamma", "gamma_1").replace("ls2.gamma", "gamma_2"): each
        for key, each in source.state_dict().items()
    }
    content = {"model": renamed | {"mask_token": torch.ones(1, 16), "decoder_blocks.0.weight": torch.ones(2)}}
    assert torch.equal(started(tmp_path, content, "deit3_small_patch16_224", **args)(images), source(images))


@pytest.mark.parametrize(
    ("name", "before", "now", "tensor"),
    [
        ("vit_tiny_patch16_224", NARROW | {"init_values": 0.1}, NARROW, "blocks.0.ls1.gamma"),
        ("vit_tiny_patch16_224", NARROW | {"qk_norm": True}, NARROW, "blocks.0.attn.q_norm.weight"),
        ("vit_tiny_patch16_224", NARROW | {"pre_norm": True}, NARROW, "norm_pre.weight"),
        ("vit_tiny_patch16_224", NARROW | {"depth": 2}, NARROW, "blocks.1.norm1.weight"),
        ("vit_tiny_patch16_224", NARROW, NARROW | {"qkv_bias": False}, "blocks.0.attn.qkv.bias"),
        ("deit3_small_patch16_224", NARROW | {"reg_tokens": 2}, NARROW, "reg_token"),
        ("test_resnet", {"layers": [1, 2, 1, 1]}, {}, "layer2.1.conv1.weight"),
    ],
)
def test_a_backbone_with_more_than_the_models_is_refused(tmp_path, name, before, now, tensor):
    with pytest.raises(dualtrain.UserError, match=f"no place: .*{tensor}"):
        started(tmp_path, created(name, **before).state_dict(), name, **now)


@pytest.mark.parametrize(
    ("plain", "average"),
    [
        ("student.module.backbone", "teacher.backbone"),
        ("encoder", "target_encoder"),
        ("state_dict.module.base_encoder", "state_dict.module.momentum_encoder"),
        ("encoder_q", "encoder_k"),
        ("model", "swa_model.module"),
    ],
)
def test_the_moving_average_of_self_distillation_is_taken(tmp_path, plain, average):
    models = created("test_resnet", 0), created("test_resnet", 1)
    content = {plain: models[0].state_dict(), average: models[1].state_dict()}
    for averaged in (False, True):
        found = started(tmp_path, content, "test_resnet", averaged)
        assert torch.equal(found.conv1[0].weight, models[averaged].conv1[0].weight)


def test_a_teacher_of_another_architecture_is_passed_over(tmp_path):
    student, teacher = created("test_resnet"), created("test_resnet", layers=[1, 2, 1, 1])
    found = started(tmp_path, {"teacher": teacher.state_dict(), "student": student.state_dict()}, "test_resnet")
    assert torch.equal(found.layer2[0].conv1.weight, student.layer2[0].conv1.weight)


def test_two_models_that_nothing_tells_apart_are_refused_unless_they_are_equal(tmp_path):
    one, other = (created("test_resnet", seed).state_dict() for seed in (0, 1))
    with pytest.raises(dualtrain.UserError, match="'left', 'right'"):
        started(tmp_path, {"left": one, "right": other}, "test_resnet")
    assert torch.equal(started(tmp_path, {"left": one, "right": one}, "test_resnet").fc.weight, one["fc.weight"])


def test_an_oblong_table_of_relative_positions_keeps_its_axes():
    source, model = (created("beit_base_patch16_224", **NARROW, img_size=size) for size in ((80, 32), (32, 80)))
    name, rows = "blocks.0.attn.relative_position_bias_table", torch.linspace(-1, 1, 9)
    source.state_dict()[name][:27] = rows.repeat_interleave(3)[:, None]  # It depends on the vertical offset alone.
    table = fit_tensors(model, source.state_dict(), source).tensors[name][:27, 0].view(3, 9)
    torch.testing.assert_close(table, table[:, :1].expand(3, 9))
    assert table[0, 0] < table[1, 0] < table[2, 0]


@pytest.fixture
def vit_run(recipe, tmp_path):
    model = {"name": "test_vit", "pretrained": False, "args": {"depth": 1, "patch_size": 4}, "mean": 0.2}
    keys = {"model": model, "train.image_size": [32, 8], "train.epochs": 1, "run.dir": tmp_path / "first"}
    return dualtrain.train(recipe, keys).dir


def test_a_runs_positions_are_resampled_from_its_own_grid_and_its_settings_are_kept(vit_run):
    def start(address, size=(16, 16), stated=True, **args):
        model = created("test_vit", depth=1, patch_size=4, img_size=size, **args)
        load_initial_weights(model, str(address), [], scaling_is_stated=stated)
        return model

    table = read_weights(vit_run)["pos_embed"]
    for address in (vit_run, vit_run / "model.safetensors", max((vit_run / "checkpoints").iterdir())):
        for size, grid in (((16, 16), (4, 4)), ((64, 16), (16, 4))):  # The first has as many positions as the run.
            torch.testing.assert_close(start(address, size).pos_embed.data, resample_abs_pos_embed(table, grid, (8, 2)))
    for args, words in (
        ({"num_heads": 4}, "num_heads is 4 and was 2"),
        ({"act_layer": "relu"}, "act is ReLU and was GELU"),
        ({"stated": False}, r"scaled by the mean \[0.2, 0.2, 0.2\]"),
    ):
        with pytest.raises(dualtrain.UserError, match=words):
            start(vit_run, **args)
