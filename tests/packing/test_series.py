"""CT and MR: windows, neighbours, anatomical order and frames."""

import numpy as np
import pytest
import tifffile

from dualtrain import UserError
from dualtrain.data.dataset import Dataset
from dualtrain.recipe.schema import Data
from tests.packing.test_channels import packed
from tests.support.dicoms import RAMP, write

pydicom = pytest.importorskip("pydicom")
CT = {"RescaleSlope": 1, "RescaleIntercept": -1024, "WindowCenter": 0, "WindowWidth": 10}


def test_windows_equal_pydicoms(tmp_path):
    dataset = pydicom.dcmread(write(tmp_path / "in/a.dcm", **CT))
    ((found,),), _ = packed(tmp_path, windows="brain,600:2800,-600/1500")
    for channel, window in enumerate([(40, 80), (600, 2800), (-600, 1500)]):
        dataset.WindowCenter, dataset.WindowWidth = window
        expected = pydicom.pixels.apply_windowing(pydicom.pixels.apply_modality_lut(RAMP, dataset), dataset)
        assert np.abs(found[..., channel] - (expected + 1024) / 4095 * 65535).max() <= 0.51


def write_series(folder, axes=(1, 0, 0, 0, 1, 0), axis=2):
    """Two series of 5, whose names and numbers say nothing. The pixels are 10 times the series, plus the place."""
    for name, value in enumerate(np.random.default_rng(0).permutation([10, 11, 12, 13, 14, 20, 21, 22, 23, 24])):
        position = (np.eye(3)[axis] * (value % 10 * 5 - 12)).tolist()
        tags = {"ImagePositionPatient": position, "ImageOrientationPatient": list(axes), "InstanceNumber": name}
        write(folder / f"in/{name}.dcm", RAMP * 0 + np.uint16(value), SeriesInstanceUID=f"1.{value // 10}", **tags)


@pytest.mark.parametrize(
    ("axes", "axis"), [((1, 0, 0, 0, 1, 0), 2), ((0, 1, 0, 0, 0, -1), 0)], ids=["axial", "sagittal"]
)
def test_a_series_with_shuffled_names_comes_out_in_order(tmp_path, axes, axis):
    write_series(tmp_path, axes, axis)
    arrays, _ = packed(tmp_path, series=True, range="0:65535")
    dataset = Dataset(Data(path=str(tmp_path / "shards"), views={"by": "series", "count": 5}))
    found = {
        name: [arrays[image][0][0, 0, 0] for image in row]
        for name, row in zip(dataset.ids.to_pylist(), dataset.views.images, strict=True)
    }
    assert found == {"1.1": [10, 11, 12, 13, 14], "1.2": [20, 21, 22, 23, 24]}


def test_neighbours_are_channels_and_stay_within_their_series(tmp_path):
    write_series(tmp_path)
    found = sorted(array[0, 0].tolist() for (array,) in packed(tmp_path, neighbours=1, range="0:65535")[0])
    assert found[:6] == [[10, 10, 11], [10, 11, 12], [11, 12, 13], [12, 13, 14], [13, 14, 14], [20, 20, 21]]


def test_neighbours_share_one_range_and_a_damaged_slice_costs_only_itself(tmp_path):
    for number in range(4):
        values = np.where(RAMP < 2000, 100, 200 * (number + 1)).astype(np.uint16)
        path = write(
            tmp_path / f"in/{number}.dcm", values, SeriesInstanceUID="1.1", InstanceNumber=number, BitsStored=16
        )
    path.write_bytes(path.read_bytes()[:-900])
    arrays, _ = packed(tmp_path, neighbours=1, max_unreadable=0.25)
    assert not any(array[0, 0].any() for (array,) in arrays)
    assert [(array[-1, -1] // 13107).tolist() for (array,) in arrays] == [[1, 1, 3], [1, 3, 5], [3, 5, 5]]


def test_frames_are_views_in_the_order_of_their_positions_each_with_its_own_rescale(tmp_path, capsys):
    def group(depth):
        own, place, rescale = (pydicom.Dataset() for _ in range(3))
        place.ImagePositionPatient, rescale.RescaleSlope, rescale.RescaleIntercept = [0, 0, depth], 1, 100 * depth
        own.PlanePositionSequence, own.PixelValueTransformationSequence = [place], [rescale]
        return own

    frames = np.stack([RAMP * 0 + np.uint16(value) for value in (3, 1, 2)])
    write(tmp_path / "in/a.dcm", frames, PerFrameFunctionalGroupsSequence=list(map(group, (3, 1, 2))))
    (found,), _ = packed(tmp_path, frames=True, range="0:65535")
    assert [each[0, 0, 0] for each in found] == [101, 202, 303]
    packed(tmp_path, "grey", frames=True)
    assert Dataset(Data(path=str(tmp_path / "grey"))).shapes.sizes.shape == (1, 3, 2)
    assert "--frames" not in capsys.readouterr().err
    packed(tmp_path, "first", frames=False)
    assert "--frames keeps them all" in " ".join(capsys.readouterr().err.split())


def write_slice(folder, value, depth, axes=(1, 0, 0, 0, 1, 0), **tags):
    place = {"ImagePositionPatient": [0, depth, depth], "ImageOrientationPatient": list(axes)}
    write(folder / f"in/{value}.dcm", RAMP * 0 + np.uint16(value), SeriesInstanceUID="1.1", **place | tags)


@pytest.mark.parametrize(
    ("tag", "shift"), [("AcquisitionNumber", 0), ("AcquisitionNumber", 0.5), ("EchoTime", 0), ("InstanceNumber", 0)]
)
def test_neighbours_come_from_the_same_phase_and_never_from_a_scout(tmp_path, tag, shift):
    for phase, place in np.ndindex(2, 3):
        value = 10 * (phase + 1) + place
        write_slice(
            tmp_path, value, 2 * place + shift * phase, **{tag: value if tag == "InstanceNumber" else phase + 1}
        )
    write_slice(tmp_path, 90, 1, (1, 0, 0, 0, 0, -1))
    write_slice(tmp_path, 91, 3, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    found = sorted(array[0, 0].tolist() for (array,) in packed(tmp_path, neighbours=1, range="0:65535")[0])
    stack = np.array([[0, 0, 1], [0, 1, 2], [1, 2, 2]])
    assert found == [*(stack + 10).tolist(), *(stack + 20).tolist(), [90] * 3, [91] * 3]


def test_acquisitions_that_follow_one_another_are_one_stack(tmp_path):
    for place in range(4):
        write_slice(tmp_path, place, place, AcquisitionNumber=place // 2)
    assert packed(tmp_path, neighbours=1, range="0:65535")[0][1][0][0, 0].tolist() == [0, 1, 2]


def test_neighbours_need_an_order(tmp_path):
    for name in "ab":
        write(tmp_path / f"in/{name}.dcm", SeriesInstanceUID="1.1")
    with pytest.raises(UserError, match="give no order"):
        packed(tmp_path, neighbours=1)


@pytest.mark.parametrize("kind", ["dcm", "tif"])
def test_a_frames_neighbours_are_of_its_own_time_point(tmp_path, kind):
    def group(depth):
        own, place = pydicom.Dataset(), pydicom.Dataset()
        place.ImagePositionPatient, own.PlanePositionSequence = [0, 0, depth], [place]
        return own

    frames = np.stack([RAMP * 0 + np.uint16(value) for value in (1, 2, 11, 12)])
    path = write(tmp_path / f"in/a.{kind}", frames, PerFrameFunctionalGroupsSequence=list(map(group, (1, 2, 1, 2))))
    if kind == "tif":
        tifffile.imwrite(path, frames.reshape(2, 2, *RAMP.shape), imagej=True, metadata={"axes": "TZYX"})
    (found,), _ = packed(tmp_path, frames=True, neighbours=1, range="0:65535")
    assert [each[0, 0].tolist() for each in found] == [[1, 1, 2], [1, 2, 2], [11, 11, 12], [11, 12, 12]]


@pytest.mark.parametrize(
    "tags",
    [
        [{"Modality": "CT", "BitsStored": 16}] * 2,
        [{"Modality": "CT", "WindowCenter": centre, "WindowWidth": 80} for centre in (40, 600)],
        [{"Modality": "CT", "RescaleSlope": 1, "RescaleIntercept": value} for value in (0, -1024)],
        [{"Modality": "PT", "RescaleSlope": value, "RescaleIntercept": 0} for value in (1, 0.5)],
        [{"Modality": "MR", "BitsStored": 16}] * 2,
    ],
)
def test_equal_tissue_has_equal_levels_in_every_slice(tmp_path, tags):
    for number, own in enumerate(tags):
        values = np.where(RAMP < 2000, 40, 100 + 1400 * number) - own.get("RescaleIntercept", 0)
        write(tmp_path / f"in/{number}.dcm", (values / own.get("RescaleSlope", 1)).astype(np.uint16), **own)
    ((one,), (other,)), _ = packed(tmp_path)
    assert one[0, 0] == other[0, 0] < one[-1, -1] < other[-1, -1]


def test_a_dose_report_does_not_change_the_scale_of_its_ct(tmp_path):
    for name in "ab":
        write(tmp_path / f"in/{name}.dcm", Modality="CT", **CT)
    write(tmp_path / "in/report.dcm", RAMP % 256, Modality="OT", BitsStored=8, HighBit=7)
    assert packed(tmp_path)[1]["packing"]["bands"]["range"] == [[-32768, 32767]]


def test_ct_in_8_bits_needs_one_window(tmp_path):
    write(tmp_path / "in/a.dcm", Modality="CT", **CT)
    assert "bands" not in packed(tmp_path, bits=8)[1]["packing"]
    write(tmp_path / "in/b.dcm", Modality="CT", **CT | {"WindowCenter": 500})
    with pytest.raises(UserError, match="--windows"):
        packed(tmp_path, "again", bits=8)
