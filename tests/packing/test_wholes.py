"""Objects that lie in several files."""

import io

import numpy as np
import pytest

import dualtrain
from dualtrain import UserError
from dualtrain.data.shards import ShardSet
from tests.images.test_survey import PHOTOS, tiff
from tests.support.stored import samples_of, through
from tests.support.tables import write_table

PLANES = np.random.default_rng(0).integers(0, 4096, (2, 3, 2, 8, 12), np.uint16)
"""Wells, slices and channels."""
OME = '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{}">{}</OME>'.format


def plate(companion=False):
    """A file for each plane, whose metadata describe all wells."""
    link = '<TiffData FirstZ="{1}" FirstC="{2}" IFD="0" PlaneCount="1">'
    link += '<UUID FileName="{0}{1}{2}.ome.tif">urn:uuid:{0}{1}{2}</UUID></TiffData>'
    sizes = 'DimensionOrder="XYCZT" Type="uint16" SizeX="12" SizeY="8" SizeZ="3" SizeC="2" SizeT="1"'
    links = ["".join(link.format(well, *at) for at in np.ndindex(3, 2)) for well in range(2)]
    body = "".join(f'<Image ID="Image:{well}"><Pixels {sizes}>{links[well]}</Pixels></Image>' for well in range(2))
    files = {"all.companion.ome": OME("all", body).encode()} if companion else {}
    own = '<BinaryOnly MetadataFile="all.companion.ome" UUID="urn:uuid:all"/>' if companion else body
    for at in np.ndindex(2, 3, 2):
        name = "".join(map(str, at))
        files[f"{name}.ome.tif"] = tiff(PLANES[at], description=OME(name, own), metadata=None)
    return files


@pytest.mark.parametrize("container", ["folder", "zip", "tar"])
@pytest.mark.parametrize("companion", [False, True])
def test_each_image_of_an_ome_set_is_one_sample(tmp_path, container, companion):
    assert np.array_equal(samples_of(through(container, plate(companion), tmp_path)), np.moveaxis(PLANES, 2, 4))


@pytest.mark.parametrize("companion", [False, True])
def test_an_ome_set_in_a_tar_must_be_packed(tmp_path, companion):
    with pytest.raises(UserError, match="Pack that tar"):
        through("tar in place", plate(companion), tmp_path)


def test_a_missing_plane_is_named_and_not_filled_with_zeros(tmp_path):
    with pytest.raises(UserError, match=r"121\.ome\.tif does not lie beside it"):
        through("folder", {name: data for name, data in plate().items() if name != "121.ome.tif"}, tmp_path)


def test_a_table_may_name_any_one_file_of_each_but_not_label_two_differently(tmp_path):
    through("folder", plate(), tmp_path)
    table = write_table(
        tmp_path / "t.csv", [{"image": "in/021.ome.tif", "label": "a"}, {"image": "in/100.ome.tif", "label": "b"}]
    )
    assert np.array_equal(samples_of(ShardSet(dualtrain.pack(table, tmp_path / "one").path)), np.moveaxis(PLANES, 2, 4))
    table = write_table(
        tmp_path / "t.csv", [{"image": "in/000.ome.tif", "label": "x"}, {"image": "in/001.ome.tif", "label": "y"}]
    )
    with pytest.raises(UserError, match="differ in column label"):
        dualtrain.pack(table, tmp_path / "two")


def slide_level(pixels, series, kind="VOLUME"):
    pydicom = pytest.importorskip("pydicom")
    side, dataset = len(pixels), pydicom.Dataset()
    tiles = pixels.reshape(side // 32, 32, -1, 32, 3).swapaxes(1, 2).reshape(-1, 32, 32, 3)
    dataset.set_pixel_data(tiles, "RGB", 8)
    dataset.SOPClassUID, dataset.SeriesInstanceUID = pydicom.uid.VLWholeSlideMicroscopyImageStorage, series
    dataset.ImageType, dataset.DimensionOrganizationType = ["ORIGINAL", "PRIMARY", kind, "NONE"], "TILED_FULL"
    dataset.TotalPixelMatrixRows, dataset.TotalPixelMatrixColumns, dataset.TotalPixelMatrixFocalPlanes = side, side, 1
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def test_a_dicom_slide_is_one_sample_whatever_its_files_and_needs_a_scale(tmp_path):
    pytest.importorskip("openslide")
    slides, files = np.random.default_rng(0).integers(60, 180, (2, 128, 128, 3), np.uint8), {}
    for at, pixels in enumerate(slides):
        files[f"{at}a.dcm"] = slide_level(pixels[:32, :32], f"1.{at}", "LABEL")
        files |= {
            f"{at}{name}.dcm": slide_level(pixels[::step, ::step], f"1.{at}") for name, step in (("b", 2), ("c", 1))
        }
    for options in ({}, {"frames": True}):
        with pytest.raises(UserError, match="--mpp"):
            through("folder", files, tmp_path, **options)
    source = through("folder", files, tmp_path, mpp=0.5, assumed_mpp=0.5, tile_size=128)
    assert source.ids.to_pylist() == ["0c.dcm", "1c.dcm"] and np.array_equal(samples_of(source), slides[:, None])


@pytest.mark.parametrize("other", ["b.dcm", "b"])
def test_a_dicom_slide_without_an_extension_is_found_beside_previews_and_other_slides(tmp_path, other):
    pytest.importorskip("openslide")
    pixels = np.random.default_rng(0).integers(60, 180, (64, 64, 3), np.uint8)
    files = {"a": slide_level(pixels, "1.1"), other: slide_level(pixels, "1.2"), "a.jpg": PHOTOS["0.jpg"]}
    assert through("folder", files, tmp_path, mpp=0.5, assumed_mpp=0.5, tile_size=64).ids.to_pylist() == ["a", other]
