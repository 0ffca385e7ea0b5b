import json
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import dualtrain
from dualtrain.cli.main import app
from dualtrain.evaluation.blending import Blend
from dualtrain.images.codecs import pack_pixels
from dualtrain.images.settings import Packing
from dualtrain.inference.exporting import graphs
from dualtrain.inference.exporting.resizing import Resizer
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.loader import Loader
from dualtrain.loading.requests import scoring_requests
from dualtrain.loading.sampler import Share
from dualtrain.recipe.augment import Augment
from dualtrain.runs.blend_file import SavedBlend, write_blend
from dualtrain.transforms.resample import resample
from tests.commands.test_load import scores_of
from tests.support.tables import table_row, write_table
from tests.support.tasks import TASKS
from tests.support.tiny import pack_tiny, tiny_pixels, tiny_recipe

VIT = {"model.name": "test_vit", "model.args": {"depth": 1, "patch_size": 4}}
HALVES = {"data.validation": {"folds": 2, "fold": "all"}}
RUNS = {
    "a CNN's folds": HALVES | TASKS["soft"],
    "a ViT with inputs": VIT | TASKS["inputs"] | {"data.fit": "crop"},
    "labels with GeM": TASKS["multilabel"] | {"model.pool": "gem", "data.fit": "stretch"},
    "a ViT's regression": VIT | TASKS["regression"],
    "retrieval over folds": HALVES | TASKS["retrieval"],
}
WITHOUT_TORCH = """
import json, sys
sys.modules["torch"] = sys.modules["dualtrain"] = None
import numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
scores = session.run(["scores"], dict(numpy.load(sys.argv[2])))[0]
print(json.dumps([scores.tolist(), json.loads(session.get_modelmeta().custom_metadata_map["classes"])]))
"""


def by_onnxruntime(path, **inputs):
    np.savez(path.with_suffix(".npz"), **inputs)
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, path, path.with_suffix(".npz")])
    scores, classes = json.loads(output)
    return np.array(scores), classes


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("fit", ["pad", "crop", "stretch"])
def test_the_cropping_is_packs_and_the_loaders_for_any_size(fit, bits):
    from types import SimpleNamespace

    from dualtrain.images.shapes import ImageShapes

    random, cropping = np.random.default_rng(0), Cropping((12, 16), fit, Augment(crop_scale=(0.8, 1)))
    for box in (None, (20, 20), (90, 70)):
        for size in [*random.integers(3, 200, (4, 2)), np.array([149, 49])]:
            pixels = random.integers(2**bits, size=(*size, 3 if bits == 8 else 1), dtype=f"uint{bits}")
            packed = pack_pixels(pixels.squeeze(2) if bits == 16 else pixels, Packing(box, "png"))
            shapes = ImageShapes(np.array([[packed.shape.height, packed.shape.width]]), pixels.shape[2], bits)
            source = SimpleNamespace(shapes=shapes, read=lambda _, data=packed.data: data)
            loader = Loader(
                source, cropping, workers=1, prefetch=0, allocate=lambda s, t: torch.empty(s, dtype=t), warn=print
            )
            (batch,) = loader.batches(scoring_requests(np.arange(1), cropping, shapes.sizes, Share(0, 1, 1)))
            ours = Resizer(cropping, box, bits, (cropping,))(
                torch.from_numpy(pixels)[None], torch.tensor(size[None]).double()
            )
            errors = (ours - resample(batch, cropping.size, torch.float32)).abs()
            assert errors.max() < (1e-5 if bits == 8 else 1e-4), (box, size)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_onnx_without_torch_and_load_give_predicts_scores(name, table_shards, tmp_path):
    run = dualtrain.train(tiny_recipe(table_shards, tmp_path / "run", RUNS[name] | {"train.epochs": 1}))
    rows, images = [table_row(index) for index in range(3)], np.stack([tiny_pixels(n, 70)[:45] for n in range(3)])
    for row, image in zip(rows, images, strict=True):
        Image.fromarray(image).save(tmp_path / row["image"])
    expected = scores_of(dualtrain.predict(run.dir, write_table(tmp_path / "new.csv", rows)))
    result, ages = dualtrain.export(run.dir, tmp_path / "model.onnx"), [np.nan, 31, 32]
    extra = {"numbers": np.array([ages], np.float32).T, "categories": np.array([[0], [1], [0]])}
    scores, classes = by_onnxruntime(result.path, images=images, **(extra if "numbers" in result.inputs else {}))
    model = dualtrain.load(run.dir)
    assert scores == pytest.approx(expected, abs=1e-4) and classes == model.classes
    assert model(images, {"age": ages, "side": list("LRL")}) == pytest.approx(expected, abs=1e-4)
    assert np.ptp(expected, 0).max() > 1e-3 and str(tmp_path.parent).encode() not in result.path.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("file", ["model.onnx", "model.pt2"])
def test_a_bag_of_16_bit_patches_gets_sizes_and_names_its_region(file, tmp_path):
    def blob(index):
        return np.pad(tiny_pixels(index, 20)[..., 0].astype(np.uint16) * 200 + 9000, ((3, 9), (8, 2)))

    pack_tiny(tmp_path, 16, 4, pixels=blob)
    roi = dualtrain.Roi(foreground=True, patches=2, patch_size=16)
    shards = dualtrain.pack(tmp_path / "labels.csv", tmp_path / "patches", roi=roi).path
    run = dualtrain.train(tiny_recipe(shards, tmp_path / "run", {"model.view_pool": "attention", "train.epochs": 1}))
    result = dualtrain.export(run.dir, tmp_path / file, flips="horizontal")
    assert result.inputs == {"images": "uint16 [N, V, H, W, 1]", "sizes": "int64 [N, V, 2]"}
    assert "2 patches of 16 px" in result.steps[0] and "--roi-foreground" in result.steps[0]
    from dualtrain.data.dataset import Dataset
    from dualtrain.images.codecs import read_pixels
    from dualtrain.images.held import HeldFile

    stored = Dataset.of(tiny_recipe(shards, tmp_path))
    images = np.stack([read_pixels(HeldFile("", stored.read(view))) for view in range(2)])[None, ..., None]
    sizes = np.full((1, 2, 2), 16)
    if result.format == "onnx":
        scores = by_onnxruntime(result.path, images=images, sizes=sizes)[0]
    else:
        program = torch.export.load(result.path, extra_files=(extra := {"classes": ""}))
        scores = program.module()(torch.from_numpy(images), sizes=torch.from_numpy(sizes)).numpy()
        assert json.loads(extra["classes"]) == ["blue", "green", "red"]
    assert scores == pytest.approx(scores_of(dualtrain.predict(run.dir, shards, flips="horizontal"))[:1], abs=1e-4)


@pytest.mark.parametrize("keys", [{"model.name": "test_resnet"} | TASKS["regression"], VIT])
def test_the_model_cards_own_code_gives_predicts_scores(keys, table_shards, tmp_path, monkeypatch):
    run = dualtrain.train(tiny_recipe(table_shards, tmp_path / "run", keys | {"train.epochs": 1}))
    for _ in range(2):
        result = dualtrain.export(run.dir, tmp_path / "folder")
    monkeypatch.chdir(result.path)
    Image.fromarray(tiny_pixels(0)).save("photo.jpg", "PNG")
    exec((result.path / "README.md").read_text().split("```python")[1].split("```")[0], names := {})
    assert names["scores"].numpy() == pytest.approx(scores_of(dualtrain.predict(run.dir, "photo.jpg")), abs=1e-4)
    assert timm.create_model("local-dir:.").pretrained_cfg["label_names"] == result.classes


@pytest.mark.slow
def test_an_export_that_is_wrong_or_would_replace_another_file_leaves_nothing(recipe, tmp_path, monkeypatch):
    run = dualtrain.train(recipe)
    with pytest.raises(dualtrain.UserError, match="choose another name"):
        dualtrain.export(run.dir, run.dir, format="timm")
    with pytest.raises(dualtrain.UserError, match="choose another name"):
        dualtrain.export(run.dir, run.dir / "model.safetensors", format="torch")
    monkeypatch.setattr(Resizer, "__call__", lambda *given, frame=Resizer.__call__: frame(*given) * 0.9)
    with pytest.raises(dualtrain.RunError, match="differ from predict's"):
        dualtrain.export(run.dir, tmp_path / "out/model.pt2")
    assert not list((tmp_path / "out").iterdir())


@pytest.fixture(scope="module")
def trained(tiny_shards, tmp_path_factory):
    return dualtrain.train(tiny_recipe(tiny_shards, tmp_path_factory.mktemp("run"), {"train.epochs": 1})).dir


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("model.bin", {}, "Give --format"),
        ("s3://bucket/model.pt2", {}, "must be a local file"),
        (f"{__file__}/model.pt2", {}, "Can't write"),
        ("folder", {"flips": "horizontal"}, "holds one bare model"),
    ],
)
def test_a_mistake_is_named(trained, tmp_path, monkeypatch, out, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(dualtrain.UserError, match=message):
        dualtrain.export(trained, out, **options)
    assert not list(tmp_path.iterdir())


def fail_at_length(*_):
    raise NotImplementedError("No such\n  operator.\n\nThe whole graph follows.")


@pytest.mark.parametrize(
    ("writer", "message"),
    [(fail_at_length, "can't export this model"), (lambda *_: fail_at_length, "fails on images of .* not kept")],
)
def test_a_failure_of_the_exporter_or_its_file_is_one_line_and_leaves_nothing(
    trained, tmp_path, monkeypatch, writer, message
):
    monkeypatch.setattr(graphs, "write_torch", writer)
    with pytest.raises(dualtrain.RunError, match=message) as error:
        dualtrain.export(trained, tmp_path / "model.pt2")
    assert str(error.value).endswith("(NotImplementedError: No such operator).") and "\n" not in str(error.value)
    assert not list(tmp_path.iterdir())


def test_the_command_says_what_packing_did_and_the_caller_must_repeat(tmp_path, capsys):
    pack_tiny(tmp_path, 16, 4, pixels=lambda index: np.pad(tiny_pixels(index), ((3, 9), (8, 2), (0, 0))))
    roi = dualtrain.Roi(foreground=True, mirror="left")
    shards = dualtrain.pack(tmp_path / "labels.csv", tmp_path / "regions", roi=roi, size=64, format="jpeg").path
    run = dualtrain.train(tiny_recipe(shards, tmp_path / "run", VIT | {"train.epochs": 1}))
    capsys.readouterr()
    app(["export", str(run.dir), str(tmp_path / "folder")], standalone_mode=False)
    steps = capsys.readouterr().out.split("Left to the caller:\n")[1].splitlines()
    expected = ["--roi-foreground", "lie on the left", "to fit 64x64 px", "JPEG of quality 90", "to a smaller size"]
    assert [words in step for words, step in zip(expected, steps, strict=True)] == [True] * 5


@pytest.mark.slow
@pytest.mark.parametrize(("method", "name"), [("scores", "model.pt2"), ("ranks", "model.onnx")])
def test_a_blend_of_unlike_runs_is_one_model(table_shards, tmp_path, method, name):
    keys = {"train.epochs": 1} | ({"data.label": "is_warm"} if method == "ranks" else {})
    others = {"train.image_size": 8, "data.fit": "crop", "model.mean": [0.2], "model.std": [0.4]}
    runs = [
        str(dualtrain.train(tiny_recipe(table_shards, tmp_path / str(number), keys | own)).dir)
        for number, own in enumerate((HALVES if method == "scores" else {}, others))
    ]
    quantiles = np.stack([[np.linspace(0, 1, 9) ** power] for power in (1, 2)]) if method == "ranks" else None
    blend = SavedBlend(runs, Blend(np.array([0.7, 0.3]), quantiles, 1.6), 0.4, "none", None)
    write_blend(tmp_path / "blend.json", blend)
    path, images = dualtrain.export(tmp_path / "blend.json", tmp_path / name).path, tiny_pixels(1, 41)[None]
    if method == "ranks":
        scores = by_onnxruntime(path, images=images)[0]
    else:
        scores = torch.export.load(path).module()(torch.from_numpy(images)).numpy()
    assert scores == pytest.approx(dualtrain.load(tmp_path / "blend.json")(list(images)), abs=1e-4)
    assert scores != pytest.approx(dualtrain.load(runs)(list(images)), abs=1e-3)
