"""NIfTI volumes, among them the real ones that come with nibabel."""

import gzip
import itertools
import sys
from pathlib import Path

import numpy as np
import pytest

import dualtrain
from dualtrain.data.shards import ShardSet
from dualtrain.images.bands import unpack_bands
from dualtrain.images.instruments import Bands
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import UnreadableImage
from dualtrain.images.stacks import read_header, read_values
from tests.support.tables import write_table
from tests.support.tiny import tiny_recipe

nibabel = pytest.importorskip("nibabel")
REAL = Path(nibabel.__file__).parent / "tests" / "data"
SLICES = np.random.default_rng(0).integers(-1000, 1000, (5, 6, 7), dtype=np.int16)
"""Towards the head, the back and the left."""
AFFINE = np.array([[0, 0, -1, 0], [0, -1, 0, 0], [2, 0, 0, 0], [0, 0, 0, 1.0]])


def values_of(path):
    return read_values([path], Packing(bands=Bands(), frames=True), set())


def saved(path, values=SLICES, affine=AFFINE):
    path.parent.mkdir(exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(values, affine), path)
    return path


def stored(folder, **options):
    shards = ShardSet(dualtrain.pack(folder, folder.parent / "shards", **options).path)
    return np.stack([unpack_bands(shards.read(index)) for index in range(len(shards))])


@pytest.mark.parametrize(
    "name", ["anatomical.nii", "functional.nii", "example4d.nii.gz", "example_nifti2.nii.gz", "standard.nii.gz"]
)
def test_real_files_give_nibabels_voxels(name):
    volumes = nibabel.as_closest_canonical(nibabel.load(REAL / name)).get_fdata()
    expected = volumes.reshape(*volumes.shape[:3], -1)[::-1, ::-1].T
    np.testing.assert_allclose(values_of(REAL / name)[..., 0], np.concatenate(expected), rtol=1e-6)
    assert read_header(REAL / name).frames == len(np.concatenate(expected))


def test_all_48_ways_to_store_a_volume_give_the_same_frames(tmp_path):
    for order, signs in itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)):
        values = SLICES.transpose(order)[tuple(slice(None, None, sign) for sign in signs)]
        path = saved(tmp_path / "a.nii", values, AFFINE[:, [*order, 3]] * [*signs, 1])
        assert np.array_equal(values_of(path)[..., 0], SLICES)


def test_a_lone_coronal_slice_stays_one_image_with_the_head_at_the_top(tmp_path):
    assert np.array_equal(values_of(saved(tmp_path / "a.nii", SLICES[:, :1]))[..., 0], SLICES[None, ::-1, 0])


def test_colours_are_channels(tmp_path):
    colours = np.random.default_rng(0).integers(0, 256, (5, 6, 7, 3), dtype=np.uint8)
    voxels = colours.view([(name, "u1") for name in "RGB"])[..., 0]
    assert np.array_equal(values_of(saved(tmp_path / "a.nii", voxels)), colours)


def test_pack_keeps_scaled_hounsfield_units_exactly(tmp_path):
    image = nibabel.Nifti1Image((SLICES + 1024).astype(np.uint16), AFFINE)
    image.header.set_slope_inter(1, -1024)
    (tmp_path / "scans").mkdir()
    nibabel.save(image, tmp_path / "scans/a.nii.gz")
    assert np.array_equal(stored(tmp_path / "scans")[..., 0], SLICES.astype(int) + 32768)


def test_windows_apply_and_neighbours_come_from_the_same_volume(tmp_path):
    volumes = np.stack([SLICES, -SLICES])
    saved(tmp_path / "scans/a.nii.gz", np.moveaxis(volumes, 0, 3))
    levels = ((volumes - 39.5) / 399 + 0.5).clip(0, 1) * 65535
    around = np.stack([levels[:, [0, 0, 1, 2, 3]], levels, levels[:, [1, 2, 3, 4, 4]]], 4)
    assert stored(tmp_path / "scans", windows="soft", neighbours=1) == pytest.approx(np.concatenate(around), abs=0.51)


def test_damage_and_what_is_no_volume_are_unreadable(tmp_path):
    whole = saved(tmp_path / "a.nii").read_bytes()
    changed = bytearray(gzip.compress(whole, 0))
    changed[-20] ^= 1
    flat = nibabel.Nifti1Image(SLICES, None)
    flat.header["sform_code"] = 1
    for content in (whole[:-9], gzip.compress(whole)[:-30], changed, flat.to_bytes()):
        (tmp_path / "a.nii").write_bytes(content)
        with pytest.raises(UnreadableImage):
            values_of(tmp_path / "a.nii")
    with pytest.raises(UnreadableImage, match="holds no slices"):
        values_of(REAL / "row_major.dconn.nii")


def test_without_nibabel_the_extra_is_named(tmp_path, monkeypatch):
    saved(tmp_path / "scans/a.nii")
    monkeypatch.setitem(sys.modules, "dualtrain.images.nifti", None)
    with pytest.raises(dualtrain.UserError, match=r"dualtrain\[nifti\]"):
        stored(tmp_path / "scans")


def test_a_table_names_volumes_by_their_stems_and_raw_ones_score_as_in_validation(tmp_path):
    for index in range(12):
        saved(tmp_path / f"images/{index}.nii.gz", np.roll(SLICES, index)[: 2 + index % 4])
    rows = [{"image": n, "label": n % 2, "split": "train" if n < 8 else "val"} for n in range(12)]
    shards = dualtrain.pack(write_table(tmp_path / "labels.csv", rows), tmp_path / "shards").path
    run = dualtrain.train(tiny_recipe(shards, tmp_path / "run", {"train.batch_size": 4, "train.epochs": 1}))
    validated = float((run.dir / "predictions.csv").read_text().split(",")[-1])
    like = write_table(tmp_path / "like.csv", [{"id": 11, "1": 0}])
    predicted = dualtrain.predict(run.dir, tmp_path / "images/11.nii.gz", like=like).to_arrow()
    assert predicted["1"].to_pylist() == pytest.approx([validated], abs=1e-5)
