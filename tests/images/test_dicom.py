import io
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dualtrain
from dualtrain.images.codecs import pack_image, packed_shape
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import UnreadableImage
from tests.support.dicoms import RAMP, write
from tests.support.scans import stored

pydicom, imagecodecs = pytest.importorskip("pydicom"), pytest.importorskip("imagecodecs")
pixels = pydicom.pixels
SAMPLES = Path(pydicom.__file__).parent / "data/test_files"


def packed(path, **options):
    image = pack_image(path, Packing(format="png", **options))
    assert image.shape == packed_shape(path, Packing(format="png", **options))
    return np.asarray(Image.open(io.BytesIO(image.data))).astype(int)


def by_pydicom(path):
    """Its own decoders and transforms, from black at 0 to white at 1 for colour, and in any range for grey."""
    dataset = pydicom.dcmread(path, force=True)
    # pydicom's plugins round lossy JPEG differently. Pillow's is the one that every installation has.
    lossy = dataset.file_meta.get("TransferSyntaxUID") == pydicom.uid.JPEGBaseline8Bit
    values = pixels.pixel_array(dataset, decoding_plugin="pillow" if lossy else "")
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, dataset)[..., :3]
        return values / np.iinfo(values.dtype).max
    if dataset.SamplesPerPixel == 3:
        return values / (2**dataset.BitsStored - 1)
    values = pixels.apply_voi_lut(pixels.apply_modality_lut(values, dataset), dataset).astype(float)
    return -values if dataset.PhotometricInterpretation == "MONOCHROME1" else values


def single_frame_samples():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for path in sorted(filter(Path.is_file, SAMPLES.rglob("*"))):
            data = path.read_bytes()
            if b"\xe0\x7f\x10\x00" in data or b"\x7f\xe0\x00\x10" in data:
                frames = pydicom.dcmread(path, force=True, stop_before_pixels=True).get("NumberOfFrames")
                if str(frames) in ("None", "1"):
                    yield pytest.param(path, id=str(path.relative_to(SAMPLES)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", list(single_frame_samples()))
def test_each_of_pydicoms_samples_packs_to_what_pydicom_gives(path):
    try:
        expected = by_pydicom(path)
    except Exception:
        expected = None
    try:
        found = packed(path)
    except UnreadableImage as error:
        assert expected is None and str(error)
        return
    if expected is None:
        assert found.shape[:2] == (pydicom.dcmread(path, force=True).Rows, pydicom.dcmread(path, force=True).Columns)
    elif expected.ndim == 3:
        assert np.abs(found - 255 * expected).max() <= 0.5
    elif pydicom.dcmread(path, force=True).file_meta.get("TransferSyntaxUID") == pydicom.uid.JPEGExtended12Bit:
        # Pillow can't read these, and two decoders of lossy JPEG round its inverse transform differently.
        assert np.abs(np.round(found * (4095 / 65535)) - expected).max() <= 1
    elif np.ptp(expected):
        # Grey levels equal pydicom's on a rising scale that uses enough of the range to keep them apart.
        slope, offset = np.polyfit(expected.ravel(), found.ravel(), 1)
        assert slope > 0 and np.abs(slope * expected + offset - found).max() <= 1
        assert len(np.unique(found)) == len(np.unique(expected))
    else:
        assert found.shape == expected.shape and not np.ptp(found)


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        ("JPEG2000Lossless", lambda values: imagecodecs.jpeg2k_encode(values, codecformat="j2k", bitspersample=12)),
        ("JPEGLSLossless", imagecodecs.jpegls_encode),
        ("JPEGLosslessSV1", lambda values: imagecodecs.jpeg8_encode(values, lossless=True, bitspersample=12)),
    ],
)
def test_compressed_twelve_bits_stay_a_ramp_and_a_cut_file_is_unreadable(tmp_path, syntax, encode):
    path = write(tmp_path / "a.dcm", encode=encode, syntax=getattr(pydicom.uid, syntax))
    assert np.abs(packed(path) - RAMP * (65535 / 4095)).max() <= 0.5
    assert np.abs(packed(path, bits=8) - RAMP * (255 / 4095)).max() <= 0.51
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UnreadableImage), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        packed(path)


def test_monochrome1_is_rescaled_then_windowed_then_inverted_and_equals_its_twin(tmp_path):
    scale = {"RescaleSlope": 2, "RescaleIntercept": -1000, "WindowWidth": 2001}
    positive = packed(write(tmp_path / "2.dcm", WindowCenter=1000.5, **scale))
    negative = packed(write(tmp_path / "1.dcm", 4095 - RAMP, "MONOCHROME1", WindowCenter=5190.5, **scale))
    assert np.abs(positive - ((2.0 * RAMP - 1000) / 2000).clip(0, 1) * 65535).max() <= 0.51
    assert np.abs(negative - positive).max() <= 1


def test_a_voi_lut_takes_precedence_over_a_window(tmp_path):
    table, curve = pydicom.Dataset(), (np.sqrt(np.arange(4096) / 4095) * 4095).astype("<u2")
    table.add_new("LUTDescriptor", "US", [4096, 0, 12])
    table.add_new("LUTData", "OW", curve.tobytes())
    found = packed(write(tmp_path / "a.dcm", VOILUTSequence=[table], WindowCenter=100, WindowWidth=10))
    assert np.abs(found - curve[RAMP] * (65535 / 4095)).max() <= 0.51


def test_files_without_an_extension_pack_and_keep_16_bits(tmp_path):
    write(tmp_path / "raw/1.2.840.7")
    (image,) = stored(dualtrain.pack(tmp_path / "raw", tmp_path / "out").path)
    assert image.dtype == np.uint16 and len(np.unique(image)) == RAMP.size


def test_without_the_extra_the_remedy_is_given(tmp_path, monkeypatch):
    write(tmp_path / "raw/a.dcm")
    monkeypatch.setitem(sys.modules, "dualtrain.images.dicom", None)
    with pytest.raises(dualtrain.UserError, match=r"dualtrain\[dicom\]"):
        dualtrain.pack(tmp_path / "raw", tmp_path / "out")


@pytest.mark.parametrize(("kind", "shape"), [("MONOCHROME2", "INVERSE"), ("MONOCHROME1", "INVERSE")])
def test_an_inverse_presentation_is_inverted_once(tmp_path, kind, shape):
    inverse = write(tmp_path / "a.dcm", 4095 - RAMP, kind, PresentationLUTShape=shape)
    assert np.abs(packed(inverse) - packed(write(tmp_path / "b.dcm"))).max() <= 1


@pytest.mark.parametrize("form", ["implicit", "explicit", "big-endian", "syntax alone", "from the mark"])
def test_a_file_without_a_preamble_reads_as_its_whole_twin(tmp_path, form):
    whole = write(tmp_path / "whole.dcm")
    dataset, bare = pydicom.dcmread(whole), tmp_path / "in/IM1"
    dataset.preamble, dataset.file_meta = None, pydicom.dataset.FileMetaDataset()
    bare.parent.mkdir()
    if form == "syntax alone":
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    if form == "big-endian":
        dataset.PixelData = RAMP.astype(">u2").tobytes()
    encoding = {"implicit_vr": form == "implicit", "little_endian": form != "big-endian"}
    pydicom.dcmwrite(bare, dataset, force_encoding=True, **encoding)
    if form == "from the mark":
        bare.write_bytes(whole.read_bytes()[128:])
    assert np.array_equal(stored(dualtrain.pack(bare.parent, tmp_path / "out").path)[0], packed(whole))
