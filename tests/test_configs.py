"""Each shipped recipe's own commands, scaled down, on generated data with that competition's columns."""

import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dualtrain.cli.main import main
from tests.support.dicoms import write as write_dicom
from tests.support.instruments import tissue, write_slide
from tests.support.masks import LEAF_COLOURS, scene, write_scenes
from tests.support.results import read_summary, read_table
from tests.support.tables import write_table
from tests.support.tiny import CLASSES, tiny_pixels

CONFIGS = Path(__file__).parents[1] / "configs"
SMALL = "model.name=tiny_norm_net model.pretrained=false train.batch_size=8 train.norm_batch=8 train.lr=0.03"
BRIEF = f"{SMALL} train.image_size=16 train.epochs=4 data.validation.folds=2"
TINY_DINO = (
    "model.pretrained=false 'model.args={depth: 2, embed_dim: 32, num_heads: 2, init_values: 1}' train.image_size=28 "
    "train.batch_size=8 train.lr=3e-3 augment.policy_chance=0.3"
)


@pytest.fixture
def run_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").symlink_to(CONFIGS)

    def run(name, overrides):
        lines = [line[1:] for line in (CONFIGS / name).read_text().splitlines() if line.startswith("#   dualtrain")]
        for line in lines:
            monkeypatch.setattr(sys, "argv", shlex.split(f"{line} {overrides if 'configs/' in line else ''}"))
            with pytest.raises(SystemExit) as end:
                main()
            assert end.value.code == 0, line

    return run


def save(folder, name, pixels):
    Path(folder).mkdir(exist_ok=True)
    Image.fromarray(pixels).save(Path(folder) / name, quality=95)


@pytest.mark.slow
def test_mammography(run_commands):
    pydicom = pytest.importorskip("pydicom")
    for part, patients in (("train", range(24)), ("test", range(100, 104))):
        rows = []
        for patient in patients:
            Path(f"{part}_images/{patient}").mkdir(parents=True)
            for image in range(4):
                side, cancer = "LR"[image // 2], int(patient % 2 == 0 and image < 2)
                pixels = np.zeros((48, 40), np.uint16)
                pixels[8:40, :24] = (
                    np.random.default_rng([patient, image]).integers(900, 1400, (32, 24)) + 2000 * cancer
                )
                scan = pydicom.Dataset()
                scan.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
                scan.set_pixel_data(pixels[:, ::-1].copy() if side == "R" else pixels, "MONOCHROME2", 12)
                scan.save_as(f"{part}_images/{patient}/{image}.dcm", enforce_file_format=True)
                known = {"cancer": cancer, "density": ["A", "B", ""][patient % 3]}
                row = {"patient_id": patient, "image_id": image, "laterality": side}
                rows.append(row | (known if part == "train" else {"prediction_id": f"{patient}_{side}"}))
        write_table(Path(f"{part}.csv"), rows)
    ids = [f"{patient}_{side}" for patient in range(100, 104) for side in "LR"]
    write_table(Path("sample_submission.csv"), [{"prediction_id": name, "cancer": 0.02} for name in ids])
    run_commands("mammography.yaml", BRIEF)
    assert read_summary("runs/mammography")["metrics"]["roc_auc"] > 0.9
    assert read_table("submission.csv") == [
        {"prediction_id": name, "cancer": str(int(name in ("100_L", "102_L")))} for name in ids
    ]


@pytest.mark.slow
def test_melanoma(run_commands):
    for part, numbers in (("train", range(96)), ("test", range(96, 108))):
        rows = []
        for n in numbers:
            save(part, f"ISIC_{n:07d}.jpg", tiny_pixels(n))
            row = {
                "image_name": f"ISIC_{n:07d}",
                "patient_id": f"IP_{n // 4}",
                "sex": ["male", "female", ""][n // 3 % 3],
            }
            row |= {
                "age_approx": "" if n % 7 == 0 else 20.0 + n % 50,
                "anatom_site_general_challenge": ["torso", ""][n % 2],
            }
            rows.append(row | ({"diagnosis": CLASSES[n % 3], "target": int(n % 3 == 2)} if part == "train" else {}))
        write_table(Path(f"{part}.csv"), rows)
    write_table(Path("sample_submission.csv"), [{"image_name": row["image_name"], "target": 0} for row in rows])
    run_commands("melanoma.yaml", BRIEF)
    scores = np.array([float(row["target"]) for row in read_table("submission.csv")]).reshape(4, 3).mean(0)
    assert read_summary("runs/melanoma")["metrics"]["roc_auc"] > 0.75 and scores.argmax() == 2


@pytest.mark.slow
def test_chest_films_with_uncertain_labels(run_commands):
    findings = ["Atelectasis", "Cardiomegaly", "Consolidation", "Edema", "Pleural Effusion"]
    for part, numbers in (("train", range(96)), ("valid", range(96, 120))):
        rows = []
        for n in numbers:
            save(part, f"{n}.jpg", tiny_pixels(n)[..., 0] // 2 + np.uint8(100 * (n % 2)))
            cells = [["", "0.0"][n % 4 // 2], "1.0"][n % 2]
            labels = {name: "-1.0" if (n + place) % 10 == 1 else cells for place, name in enumerate(findings)}
            rows.append({"Path": f"{part}/{n}.jpg", "patient": n // 4} | labels)
        write_table(Path(f"{part}.csv"), rows)
    run_commands("chest.yaml", BRIEF)
    assert read_summary("runs/chest")["metrics"]["roc_auc"] > 0.85


def test_several_targets(run_commands):
    def truth(n):
        return {"kind": ["coat", "long skirt"][n % 3 == 0], "colour": CLASSES[n % 3], "pattern": "ab"[n % 3 == 2]}

    for n in range(108):
        save("train" if n < 96 else "test", f"{n}.png", tiny_pixels(n))
    rows = [{"image": f"{n}.png", **truth(n), "trust": 1 - n % 2 / 2} for n in range(96)]
    write_table(Path("train.csv"), [row | {"pattern": ""} if n % 4 == 0 else row for n, row in enumerate(rows)])
    write_table(Path("sample_submission.csv"), [{"image": f"{n}.png", **truth(0)} for n in range(96, 108)])
    run_commands("targets.yaml", f"{BRIEF} train.lr_scale.backbone=0.5 model.drop_path=0")
    assert read_summary("runs/garments")["metrics"]["recall/colour"] > 0.8
    assert sum(row == {"image": f"{n}.png", **truth(n)} for n, row in enumerate(read_table("submission.csv"), 96)) > 8


def test_four_stains_in_four_files(run_commands):
    for n in range(108):
        for colour in ("red", "green", "blue", "yellow"):
            lit = colour == ("green", "yellow")[n % 2]
            save("train" if n < 96 else "test", f"c{n}_{colour}.png", tiny_pixels(n)[..., 0] // 4 + np.uint8(120 * lit))
    write_table(Path("train.csv"), [{"Id": f"c{n}", "Target": ("0", "2 5")[n % 2]} for n in range(96)])
    write_table(Path("sample_submission.csv"), [{"Id": f"c{n}", "Predicted": 0} for n in range(96, 108)])
    run_commands("microscope.yaml", BRIEF)
    assert read_table("submission.csv") == [{"Id": f"c{n}", "Predicted": ("0", "2 5")[n % 2]} for n in range(96, 108)]


@pytest.mark.slow
def test_head_ct(run_commands):
    rows = []
    for scan in range(36):
        for depth in range(3 + scan % 4):
            pixels = np.random.default_rng([scan, depth]).integers(1045, 1060, (16, 16), dtype=np.uint16)
            pixels[2:14, 2:14] += np.uint16(40 * (scan % 2 and depth > 0))
            tags = {
                "SeriesInstanceUID": f"1.{scan}",
                "InstanceNumber": depth,
                "RescaleSlope": 1,
                "RescaleIntercept": -1024,
            }
            write_dicom(Path("train" if scan < 32 else "test") / f"{scan}-{depth}.dcm", pixels, **tags)
            rows += [{"image": f"{scan}-{depth}.dcm", "patient_id": scan, "bleed": scan % 2 * (depth > 0)}] * (
                scan < 32
            )
    write_table(Path("train.csv"), rows)
    run_commands("head-ct.yaml", f"{BRIEF} train.epochs=8 train.lr=3e-3 data.views.count=3")
    assert [(row["id"], row["prediction"]) for row in read_table("predictions.csv")] == [
        (f"1.{n}", str(n % 2)) for n in range(32, 36)
    ]
    assert [(row["image"], row["prediction"]) for row in read_table("predictions.images.csv")] == [
        (f"{n}-{depth}.dcm", str(n % 2 * (depth > 0))) for n in range(32, 36) for depth in range(3 + n % 4)
    ]


@pytest.mark.slow
def test_slides(run_commands):
    for n in range(36):
        (folder := Path("train" if n < 32 else "test")).mkdir(exist_ok=True)
        pixels = tissue(np.random.default_rng(n), None, 8, 22) // np.uint8([1, 1 + n % 2, 1])
        write_slide(folder / f"s{n}.tiff", pixels, mpp=1)
    write_table(Path("train.csv"), [{"image_id": f"s{n}", "label": "ab"[n % 2]} for n in range(32)])
    run_commands("slides.yaml", f"{BRIEF} train.epochs=12 train.lr=0.3")
    assert [row["prediction"] for row in read_table("predictions.csv")] == list("abab")
    assert len(read_table("heat-maps/heat-maps.csv")) == 2


@pytest.mark.slow
def test_coffee_leaves(run_commands):
    pytest.importorskip("segmentation_models_pytorch")
    write_scenes(Path("leaves"), 10, lambda mask: Image.fromarray(LEAF_COLOURS[mask]))
    save("new-leaves", "new.png", scene(99)[0])
    run_commands(
        "coffee-leaves.yaml", "model.name=test_resnet model.pretrained=false train.image_size=32 train.lr=0.01"
    )
    assert (np.asarray(Image.open("found/new.png").convert("RGB")) == LEAF_COLOURS[scene(99)[1]]).all(2).mean() > 0.9


def test_whales(run_commands):
    colours = np.random.default_rng(0).permutation(
        [(r, g, b) for r in (30, 120, 210) for g in (30, 120, 210) for b in (30, 210)]
    )
    individuals = [*[n % 12 for n in range(96)], *range(12, 18)]  # The last six were seen once.
    for folder, each in (("train_images", individuals), ("test_images", range(12))):
        for n, individual in enumerate(each):
            save(folder, f"{folder[:2]}{n}.jpg", (colours[individual] + tiny_pixels(n) // 16).astype(np.uint8))
    rows = [
        {"image": f"tr{n}.jpg", "species": f"s{each % 2}", "individual_id": f"w{each}"}
        for n, each in enumerate(individuals)
    ]
    write_table(Path("train.csv"), rows)
    write_table(Path("sample_submission.csv"), [{"image": f"te{n}.jpg", "predictions": "a b c d e"} for n in range(12)])
    run_commands("whales.yaml", f"{BRIEF} model.embedding=16 train.epochs=8")
    found = [row["predictions"].split() for row in read_table("submission.csv")]
    assert [names[0] for names in found] == [f"w{n}" for n in range(12)] and {len(set(names)) for names in found} == {5}
    held_out = read_table("runs/whales/predictions.csv")
    assert len(held_out[0]) == 7 and any(row["prediction"].startswith("new_individual") for row in held_out)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("starter.yaml", BRIEF),
        ("probe.yaml", BRIEF),
        ("dinov2.yaml", TINY_DINO),
        (
            "progressive.yaml",
            SMALL + "".join(f" stages.{n}.image_size={size}" for n, size in enumerate((8, 8, 12, 16))),
        ),
    ],
    ids=["starter", "probe", "dinov2", "progressive"],
)
def test_recipes_for_a_table_of_classes(run_commands, name, overrides):
    for n in range(120):
        save("images" if n < 96 else "new-images", f"{n:03d}.png", tiny_pixels(n))
    write_table(Path("labels.csv"), [{"file": f"{n:03d}.png", "label": CLASSES[n % 3]} for n in range(96)])
    run_commands(name, overrides)
    assert (
        np.mean([row["prediction"] == CLASSES[int(row["id"][:3]) % 3] for row in read_table("predictions.csv")]) > 0.7
    )
