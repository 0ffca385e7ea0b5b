"""Weights from timm's train.py, Lightning, folders, the Hub and transformers."""

import argparse
import copy
import fractions
import os
import shutil

import numpy as np
import pytest
import timm
import torch
from torch import nn

import dualtrain
from dualtrain.runs.initial_weights import load_initial_weights
from tests.support.layouts import ROOT
from tests.support.reference import read_image
from tests.support.results import largest_difference, read_weights

IMAGES = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def resnet(seed, classes=3):
    torch.manual_seed(seed)
    return timm.create_model("test_resnet", num_classes=classes).eval()


def logits_from(path, **options):
    load_initial_weights(model := resnet(9), str(path), [], **options)
    return model(IMAGES)


def test_a_checkpoint_of_timms_saver_gives_its_average_or_its_model(tmp_path, capsys):
    model, average = resnet(0), timm.utils.ModelEmaV3(resnet(1))
    optimizer, args = torch.optim.SGD(model.parameters()), argparse.Namespace(model="test_resnet")
    recomputer = timm.utils.CheckpointSaver(model, optimizer, args, average, checkpoint_dir=str(tmp_path))
    recomputer.save_checkpoint(0, 1.0)
    assert torch.equal(logits_from(tmp_path / "last.pth.tar"), average.module(IMAGES))
    count = len(model.state_dict())
    assert capsys.readouterr().err.endswith(
        f"Loaded {count} of the model's {count} tensors from state_dict_ema, and not from state_dict.\n"
    )
    assert torch.equal(logits_from(tmp_path / "last.pth.tar", averaged=False), model(IMAGES))


@pytest.mark.slow
def test_a_checkpoint_that_lightning_wrote_gives_its_logits(tmp_path, capsys):
    lightning = pytest.importorskip("pytorch_lightning")

    class Module(lightning.LightningModule):
        def __init__(self, options, share, folder):
            super().__init__()
            self.save_hyperparameters()
            self.net, self.criterion = resnet(0).train(), nn.CrossEntropyLoss(torch.ones(3))
            self.net_ema = copy.deepcopy(self.net)

        def training_step(self, batch):
            return self.criterion(self.net(batch), torch.zeros(len(batch), dtype=torch.long))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.net.parameters(), np.float64(0.01))

    module = Module(argparse.Namespace(a=1), fractions.Fraction(1, 3), tmp_path)
    trainer = lightning.Trainer(max_steps=2, logger=False, default_root_dir=tmp_path, accelerator="cpu")
    trainer.fit(module, torch.utils.data.DataLoader(IMAGES, 2))
    (path,) = tmp_path.rglob("*.ckpt")
    assert torch.equal(logits_from(path, averaged=False), module.eval().net(IMAGES))
    assert (
        "from state_dict.net, and not from state_dict.net_ema. Not used of the file: 'state_dict.criterion.weight'."
        in capsys.readouterr().err
    )
    assert torch.equal(logits_from(path), module.net_ema(IMAGES))


@pytest.mark.parametrize(("plain", "average"), [("model", "modelEMA.module"), ("current_model_state", "state_dict")])
def test_the_average_is_known_by_its_other_names(tmp_path, plain, average):
    torch.save({plain: resnet(0).state_dict(), average: resnet(1).state_dict()}, tmp_path / "a.pt")
    for seed in (0, 1):
        assert torch.equal(logits_from(tmp_path / "a.pt", averaged=bool(seed)), resnet(seed)(IMAGES))


def test_a_compiled_backbone_beside_another_head_is_found_and_the_rest_is_named(tmp_path, capsys):
    tensors = {f"module.encoder._orig_mod.{name}": each for name, each in resnet(0, 0).state_dict().items()}
    torch.save({"model": tensors | {"module.out.weight": torch.ones(3)}}, tmp_path / "a.pt")
    load_initial_weights(model := resnet(1), str(tmp_path / "a.pt"), [])
    assert torch.equal(model.conv1[0].weight, resnet(0, 0).conv1[0].weight)
    said = capsys.readouterr().err
    assert "Not loaded: 'fc.weight', 'fc.bias'. Not used of the file: 'model.module.out.weight'." in said


@pytest.mark.parametrize("function", [shutil.rmtree, os.rmdir])
def test_nothing_that_a_file_names_is_run(tmp_path, function):
    class Trap:
        def __reduce__(self):
            return function, (str(tmp_path / "kept"),)

    (tmp_path / "kept").mkdir()
    torch.save({"state_dict": resnet(0).state_dict(), "args": Trap()}, tmp_path / "a.pt")
    if function is os.rmdir:  # torch refuses the very name.
        with pytest.raises(dualtrain.UserError, match="without running its code"):
            logits_from(tmp_path / "a.pt")
    else:
        assert torch.equal(logits_from(tmp_path / "a.pt"), resnet(0)(IMAGES))
    assert (tmp_path / "kept").exists()


def test_a_folder_gives_weights_arguments_and_scaling_and_is_not_needed_afterwards(recipe, tiny_shards, tmp_path):
    from timm.models._hub import save_for_hf

    source = timm.create_model(
        "test_vit", depth=1, patch_size=8, img_size=16, pretrained_cfg_overlay={"mean": [0.1] * 3}
    )
    (tmp_path / "vit").mkdir()
    save_for_hf(
        source, tmp_path / "vit", model_args={"depth": 1, "patch_size": 8, "img_size": 16}, safe_serialization=True
    )
    keys = {"model.name": f"local-dir:{tmp_path}/vit", "model.pretrained": True, "train.freeze": "backbone"}
    run = dualtrain.train(recipe, keys)
    shutil.rmtree(tmp_path / "vit")
    weights, path = read_weights(run.dir), tiny_shards.parent / "images/0000.png"
    assert torch.equal(weights["blocks.0.attn.qkv.weight"], source.blocks[0].attn.qkv.weight)
    source.reset_classifier(3)
    source.load_state_dict(weights)
    expected = source.eval()((read_image(path)[None].float() - 0.1) / 0.5).softmax(1).detach().numpy()
    assert dualtrain.load(run.dir)([path]) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(dualtrain.UserError, match=r"can't read local-dir:.*config\.json"):
        dualtrain.train(recipe, keys | {"run.dir": tmp_path / "other"})


def _download(repository):
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download(repository, "config.json")
    except Exception as error:
        pytest.skip(f"{repository} can't be downloaded: {error}")


@pytest.mark.slow
def test_a_name_on_the_hub_trains_as_timms_own_name(recipe, tmp_path):
    _download("timm/resnet18.a1_in1k")
    keys = {"model.pretrained": True, "train.freeze": "backbone", "train.epochs": 1}
    runs = [
        dualtrain.train(recipe, keys | {"model.name": name, "run.dir": tmp_path / str(len(name))})
        for name in ("resnet18.a1_in1k", "hf-hub:timm/resnet18.a1_in1k")
    ]
    assert largest_difference(*(read_weights(run.dir) for run in runs)) == 0


@pytest.mark.slow
def test_the_example_trains_dinov2_of_transformers_with_lora(recipe, tiny_shards):
    transformers = pytest.importorskip("transformers")
    _download("facebook/dinov2-small")
    plugin = ROOT / "examples/plugins/transformers_backbone.py"
    keys = {"model": {"name": "transformers_vit", "lora": {"layers": "*.11.attention"}}, "train.image_size": 28}
    run = dualtrain.train(recipe, keys | {"train.optimizer": "adamw", "train.lr": 3e-3}, plugins=plugin)
    model = dualtrain.load(run.dir, plugins=plugin)
    before, after = (
        transformers.AutoModel.from_pretrained("facebook/dinov2-small").state_dict(),
        model.module.backbone.state_dict(),
    )
    moved = [name for name in before if not torch.equal(before[name], after[name])]
    assert len(moved) == 4 and all(".11.attention." in name for name in moved)
    assert run.metrics["accuracy"] > 0.8 and model.predict([tiny_shards.parent / "images/0000.png"]) == ["blue"]
