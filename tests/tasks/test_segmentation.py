"""Segmentation from masks to masks, with every promise that classification has."""

import json

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import dualtrain
from dualtrain.backends.protocol import Traits
from dualtrain.data.shards import ShardSet
from dualtrain.evaluation.cases import Cases
from dualtrain.images import rasters
from dualtrain.images.masks import Masking
from dualtrain.inference import mask_files
from dualtrain.inference.masks import check_destination
from dualtrain.loading.loader import Loader
from dualtrain.loading.sampler import Share
from dualtrain.models.network import run_backbone, run_model
from dualtrain.recipe.task import TaskSection
from dualtrain.resolving.resolver import resolve
from dualtrain.tasks.base import LossOptions
from dualtrain.tasks.segmentation import Segmentation
from dualtrain.training.job import Job
from dualtrain.training.phases import training_requests
from dualtrain.transforms.geometry import Geometry
from dualtrain.transforms.preprocessor import Preprocessor, normalisation_of
from tests.support.masks import decoded_by_pycocotools, mask_recipe, pack_scenes, scene, write_scenes
from tests.support.results import largest_difference, read_table, read_weights
from tests.support.tables import write_table

pytest.importorskip("segmentation_models_pytorch")
WHOLE = {"data.fit": "pad", "train.image_size": 64, "model.decoder": "fpn", "train.batch_size": 4}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return pack_scenes(tmp_path_factory.mktemp("scenes"))


@pytest.fixture(scope="module", params=[{}, WHOLE], ids=["tiles", "whole"])
def run(request, shards, tmp_path_factory):
    keys = request.param | {"train.epochs": 8, "run.report": True}
    return dualtrain.train(mask_recipe(shards, tmp_path_factory.mktemp("segmented") / "run", keys))


@pytest.mark.slow
def test_it_learns_and_its_scores_are_scikit_learns_of_the_masks_that_predict_writes(run, shards, tmp_path):
    from sklearn.metrics import f1_score, jaccard_score

    assert run.metrics["dice"] > 0.75
    dualtrain.predict(run.dir, shards.parent / "images", tmp_path / "found")
    pairs = [
        [np.asarray(Image.open(folder / row["id"])).ravel() for folder in (shards.parent / "masks", tmp_path / "found")]
        for row in read_table(run.dir / "predictions.csv")
    ]
    for name, score in (("dice", f1_score), ("iou", jaccard_score)):
        by_image = [score(*pair, labels=[1, 2], average=None) for pair in pairs]
        assert run.metrics[name] == pytest.approx(np.mean(by_image), abs=1e-3)
        assert run.metrics[f"{name}/2"] == pytest.approx(np.mean(by_image, 0)[1], abs=1e-3)
    found = dualtrain.evaluate(run.dir, metrics=["dice", "set_dice"]).metrics
    assert found["set_dice"].value == pytest.approx(
        f1_score(*np.hstack(pairs), labels=[1, 2], average="macro"), abs=1e-3
    )
    assert found["dice"].low < found["dice"].value < found["dice"].high
    assert dualtrain.evaluate(run.dir, shards).metrics["dice"].value == pytest.approx(run.metrics["dice"], abs=1e-3)
    assert "found" in json.loads((run.dir / "review.json").read_text())["mistakes"][0]
    assert "The true mask, then the predicted one" in (run.dir / "report.html").read_text()


@pytest.mark.slow
def test_codes_arrays_and_the_onnx_export_give_the_same_masks(run, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pixels = scene(99, (75, 50))[0]
    Image.fromarray(pixels).save(tmp_path / "new.png")
    (mask,) = dualtrain.load(run.dir, flips="horizontal")([pixels])
    rows = read_table(dualtrain.predict(run.dir, tmp_path / "new.png", tmp_path / "codes.csv", flips="horizontal").path)
    decoded = sum(int(row["class"]) * decoded_by_pycocotools(row["rle"], mask.shape) for row in rows)
    assert len(np.unique(mask)) == 3 and np.array_equal(decoded, mask)
    exported = dualtrain.export(run.dir, tmp_path / "model.onnx", flips="horizontal").path
    (scores,) = onnxruntime.InferenceSession(exported).run(["scores"], {"images": pixels[None]})
    assert (scores[0].argmax(2) != mask).sum() <= 1


@pytest.mark.slow
def test_a_test_set_may_lack_a_class(run, tmp_path):
    from sklearn.metrics import f1_score

    masks = write_scenes(tmp_path, draw=lambda mask: Image.fromarray(mask * (mask == 2)))
    model = dualtrain.load(run.dir)
    names = f"0=background,2={model.classes[2]}"
    lacking = dualtrain.pack(tmp_path / "images", tmp_path / "shards", masks=tmp_path / "masks", mask_classes=names)
    found = np.stack(model(sorted((tmp_path / "images").iterdir())))
    result = dualtrain.evaluate(run.dir, lacking.path, metrics=["set_dice"], include_trained=True)
    expected = f1_score((np.stack(masks) == 2).ravel(), (found == 2).ravel())
    assert result.metrics[f"set_dice/{model.classes[2]}"].value == pytest.approx(expected, abs=1e-3)


def test_masks_of_fewer_classes_become_those_of_a_run_whose_classes_overlap():
    own, of_run = Masking(("background", "b")), Masking(("a", "b"), overlapping=True)
    assert own.fits_into(of_run) and not of_run.fits_into(Masking(("background", "a", "b")))
    assert own.translated(np.array([[[0, 1, 255]]], np.uint8), of_run).tolist() == [[[0, 0, 255]], [[0, 1, 255]]]
    assert own.translated_counts(np.array([[5, 3]]), of_run).tolist() == [[0, 3]]


@pytest.mark.slow
def test_the_model_is_given_no_more_windows_than_the_image_has(run):
    model, counts = dualtrain.load(run.dir, micro_batch=4), []
    model.module.conv1.register_forward_hook(lambda layer, inputs, output: counts.append(len(output)))
    model([scene(0)[0]])
    assert counts == ([4, 2] if dualtrain.load_recipe(run.dir / "recipe.yaml").data.fit == "tile" else [1])


@pytest.mark.slow
def test_a_huge_geotiff_is_read_and_written_in_pieces_and_keeps_its_place(run, tmp_path, monkeypatch):
    pixels, scale = scene(5, (150, 210))[0], (0.5, 0.5, 0.0)
    tifffile.imwrite(tmp_path / "scene.tif", pixels, tile=(64, 64), extratags=[(33550, "d", 3, scale, True)])
    (expected,) = dualtrain.load(run.dir)([pixels])
    for module in (rasters, mask_files):
        monkeypatch.setattr(module, "MOST_WHOLE_PIXELS", 1000)
    dualtrain.predict(run.dir, tmp_path / "scene.tif", tmp_path / "found")
    with tifffile.TiffFile(tmp_path / "found/scene.tif") as found:
        assert found.pages.first.is_tiled and found.pages.first.tags[33550].value == scale
        assert (found.asarray() != expected).mean() < 1e-3


@pytest.mark.slow
def test_a_folder_of_the_users_own_masks_is_never_written_over(run, shards):
    with pytest.raises(dualtrain.UserError, match="dualtrain did not write it"):
        dualtrain.predict(run.dir, shards.parent / "images", shards.parent / "masks")


@pytest.mark.slow
def test_a_stopped_run_resumes_bit_for_bit(shards, tmp_path):
    dualtrain.train(mask_recipe(shards, tmp_path / "broken", {"run.stop_at_step": 3}))
    weights = [read_weights(dualtrain.train(mask_recipe(shards, tmp_path / name)).dir) for name in ("broken", "whole")]
    assert largest_difference(*weights) == 0


@pytest.mark.slow
def test_a_run_finds_the_regions_of_the_masks_that_it_predicts(run, shards, tmp_path):
    masks = dualtrain.predict(run.dir, shards.parent / "images", tmp_path / "found").path
    packed = [
        dualtrain.pack(shards.parent / "images", tmp_path / name, roi=dualtrain.Roi(**{name: str(place)})).path
        for name, place in (("run", run.dir), ("masks", masks))
    ]
    found, expected = (ShardSet(each).shapes.sizes for each in packed)
    assert np.array_equal(found, expected) and np.median(found.prod(1)) < 0.6 * 48 * 72


@pytest.mark.slow
def test_masks_that_only_some_images_have_help_a_classifier_and_leave_it_a_plain_one(tmp_path):
    write_scenes(tmp_path, 20)
    for index in range(0, 20, 2):
        (tmp_path / f"masks/{index:02d}.png").unlink()
    rows = [{"image": f"{index:02d}.png", "label": "ab"[index % 4 // 2]} for index in range(20)]
    table = write_table(tmp_path / "labels.csv", rows)
    packed = dualtrain.pack(table, tmp_path / "shards", masks=tmp_path / "masks", missing_masks="ignore").path
    task = {"kind": "multiclass", "auxiliary": [{"label": "mask", "kind": "segmentation", "weight": 1}]}
    keys = {"task": task, "data.label": "label", "data.fit": "pad", "model.decoder": "fpn", "train.epochs": 16}
    recipe = mask_recipe(packed, tmp_path / "run", keys | {"train.image_size": 64})
    assert (Job.of_data(recipe).dataset.masks.counts.sum(1) == np.tile([0, 48 * 72], 10)).all()
    model, (pixels, mask) = dualtrain.load(dualtrain.train(recipe).dir), scene(99, (64, 64))
    assert model([pixels]).shape == (1, 2)
    mean, std = (torch.tensor(each) for each in normalisation_of(model.module).values())
    images = ((torch.from_numpy(pixels) / 255 - mean) / std).permute(2, 0, 1)[None]
    outputs = run_model(model.module, images, torch.ones(1, 1, dtype=torch.bool), None, auxiliary=True)
    assert (outputs[0, 2:].view(3, 64, 64).argmax(0).numpy() == mask)[mask > 0].mean() > 0.7


@pytest.mark.parametrize("decoder", ["unet", "fpn", "deeplabv3plus"])
@pytest.mark.parametrize("name", ["test_convnext", "test_efficientnet", "test_vit"])
def test_each_decoder_takes_each_kind_of_backbone(shards, tmp_path, name, decoder):
    keys = {"model.name": name, "model.decoder": decoder, "train.image_size": [48, 80], "augment.quarter_turns": False}
    model = Job.prepare(mask_recipe(shards, tmp_path, keys)).phase_models[0].build(Traits("fp32"))
    assert run_backbone(model.eval(), torch.rand(1, 3, 48, 80)).shape == (1, 3, 48, 80)


@pytest.mark.parametrize("fit", ["tile", "pad", "stretch"])
def test_every_augmentation_moves_the_mask_with_its_image_and_padding_has_no_class(shards, tmp_path, fit):
    keys = {"data.fit": fit, "train.image_size": 64, "augment.rotate": 30, "augment.crop_scale": [0.6, 1]}
    job = Job.of_data(mask_recipe(shards, tmp_path, keys))
    requests, traits = training_requests(job, 0), Traits("fp32")
    loader = Loader(
        job.dataset,
        requests.cropping,
        workers=1,
        prefetch=0,
        warn=print,
        allocate=lambda shape, dtype: torch.empty(shape, dtype=dtype),
    )
    (batch,) = loader.batches(requests.between(0, 1, Share(0, 1, 8)))
    loader.close()
    images = Preprocessor(requests.cropping, {}).unnormalised(traits, True, torch.ones(6), batch)
    shares = Geometry(batch, (64, 64), job.recipe.augment, traits).mask_shares(3)[:, 0]
    for number in (1, 2):
        assert (shares[:, number] > 0.99).sum() > 300
        assert images[:, number - 1][shares[:, number] > 0.99].min() > 0.57
        assert images[:, number - 1][shares[:, number] == 0].max() < 0.4
    assert torch.equal(shares.sum(1) < 1e-6, images.sum(1) < 1e-6) and (shares.sum(1) == 0).any()


def test_padding_and_ignored_pixels_add_no_loss():
    loss = Segmentation(["background", "a"]).build_loss(LossOptions(torch.tensor))
    logits, marked = torch.randn(2, 2, 4, 8, generator=torch.manual_seed(0)), torch.rand(2, 4, 4) > 0.5
    shares = torch.stack([~marked, marked], 1).float()[:, None]
    padded = torch.nn.functional.pad(shares, (0, 4))
    assert torch.allclose(loss(logits, {"mask": padded}), loss(logits[..., :4], {"mask": shares}))


@pytest.mark.parametrize(("share", "pixels"), [(0, 1), (0.25, 8)])
def test_the_loss_is_torchs_cross_entropy_plus_the_librarys_dice_of_each_sample_alone(share, pixels):
    from segmentation_models_pytorch.losses import DiceLoss

    options = LossOptions(torch.tensor, TaskSection(kind="segmentation", dice_smoothing=share))
    logits, truth = torch.randn(2, 3, 4, 8, generator=torch.manual_seed(0)), torch.arange(64).view(2, 4, 8) % 7 % 3
    shares = torch.nn.functional.one_hot(truth, 3).permute(0, 3, 1, 2).float()[:, None]
    # The library halves both sides of the fraction before it smooths them.
    parts = torch.nn.CrossEntropyLoss(), DiceLoss("multiclass", classes=[1, 2], smooth=pixels / 2)
    expected = [sum(part(logits[[at]], truth[[at]]).item() for part in parts) for at in range(2)]
    found = Segmentation(["background", "a", "b"]).build_loss(options)(logits, {"mask": shares})
    assert found.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(("width", "side"), [(8, 128), (64, 256)])
def test_few_images_of_thin_objects_get_smaller_tiles(tmp_path, width, side):
    mask = np.zeros((1024, 1024), np.uint8)
    mask[:, 100 : 100 + width] = 255
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
        for number in range(20):
            Image.fromarray(np.roll(mask, number, 1)).save(tmp_path / name / f"{number}.png", compress_level=1)
    shards = dualtrain.pack(tmp_path / "images", tmp_path / "shards", masks=tmp_path / "masks").path
    recipe = resolve(dualtrain.load_recipe({"data": {"path": str(shards)}, "model": {"name": "resnet18"}})).recipe
    assert (recipe.data.fit, recipe.train.image_size, recipe.train.batch_size) == ("tile", (side, side), 8)
    assert recipe.task.dice_smoothing == pytest.approx(width / 1024, rel=0.01)


def test_tiles_of_one_class_are_turned_unless_they_are_oblong_or_may_not_be_mirrored(tmp_path):
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
        for number in range(5):
            Image.fromarray(np.tri(256, k=number, dtype=np.uint8) * 255).save(tmp_path / name / f"{number}.png")
    shards = dualtrain.pack(tmp_path / "images", tmp_path / "shards", masks=tmp_path / "masks").path
    path = dualtrain.init(shards, tmp_path / "recipe.yaml")

    def chosen(*keys):
        augment = resolve(dualtrain.load_recipe(path, ["model.name=resnet18", *keys])).recipe.augment
        return augment.flip, augment.quarter_turns

    assert chosen() == chosen("train.image_size=64") == ("both", True)
    assert chosen("data.fit=pad") == chosen("augment.flip=none") == ("none", False)
    assert chosen("train.image_size=[64, 128]") == ("both", False)
    for key in ("image_size: [64, 128]", "augment: {flip: none}"):
        assert chosen(f"stages=[{{epochs: 10, {key}}}]") == ("both", False)


@pytest.mark.parametrize("key", ["augment.mixup=1", "data.fit=crop", "task.class_weights=balanced"])
def test_keys_that_masks_cannot_honour_are_refused(shards, tmp_path, key):
    with pytest.raises(dualtrain.UserError, match="does not apply to segmentation"):
        dualtrain.plan(mask_recipe(shards, tmp_path, [key]), target="t4")


def test_init_finds_the_task_and_inspect_draws_the_masks(shards, tmp_path):
    assert dualtrain.load_recipe(dualtrain.init(shards, tmp_path / "recipe.yaml")).task.kind == "segmentation"
    for source in (shards, mask_recipe(shards, tmp_path / "run")):
        dualtrain.inspect(source, sheet=tmp_path / "sheet.png")
        red, green, blue = np.asarray(Image.open(tmp_path / "sheet.png")).transpose(2, 0, 1)
        assert ((red > 140) & (blue > 140) & (green < 120)).sum() > 200  # The second class, in magenta.


def test_a_classifiers_plugin_may_still_be_called_dice(recipe):
    dualtrain.register("metric", name="dice")(lambda y_true, scores: 0.5)
    assert dualtrain.train(recipe, {"task.metrics": ["dice"], "train.epochs": 1}).metrics["dice"] == 0.5


def test_a_dice_of_empty_masks_counts_only_if_asked(shards):
    cases = Cases(
        np.array(["a", "b"]),
        np.arange(2),
        np.array([[6.0, 4], [10, 0]]),
        *[np.array(["", ""], object)] * 2,
        np.zeros(2, int),
    )
    scores = np.array([[6.0, 2, 8, 2], [10, 0, 10, 0]])
    for metric, expected in (("dice", 2 / 3), ({"name": "dice", "args": {"empty": 1}}, 5 / 6)):
        settings = mask_recipe(shards, "unused", {"task.metrics": [metric]}).task
        assert Segmentation(["background", "a"]).evaluator(settings, cases).measure(scores) == {
            "dice": pytest.approx(expected)
        }


def test_a_name_like_a_files_does_not_become_a_folder_of_masks(tmp_path):
    with pytest.raises(dualtrain.UserError, match="Name a folder for masks"):
        check_destination(tmp_path / "found.parquet", ["a.png"], [])
