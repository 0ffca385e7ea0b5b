"""imagecodecs as a pydicom decoding plugin.

Of the fast decoders it alone releases the GIL, which `pack`'s threads need: see benchmarks/dicom.py.
pydicom still finds the frame, and corrects signs, unused bits and colour spaces.
"""

import imagecodecs
import numpy as np
from pydicom import Dataset, uid
from pydicom.pixels import as_pixel_options, get_decoder
from pydicom.pixels.decoders.base import Decoder, DecodeRunner

from dualtrain.images.shapes import UnreadableImage

_SYNTAXES = (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes, uid.RLELossless)
_END_OF_IMAGE = b"\xff\xd9"


def decode_frame_at(dataset: Dataset, index: int) -> np.ndarray:
    """The stored values, with colour as RGB."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if is_available(syntax):
        # A decoder of our own leaves pydicom as it was for the rest of the user's program.
        decoder = Decoder(syntax)
        decoder.add_plugin("imagecodecs", (__name__, decode_frame.__name__))
    else:
        try:
            decoder = get_decoder(syntax)
        except NotImplementedError:
            raise UnreadableImage(f"no decoder reads its transfer syntax, {syntax.name}") from None
    return decoder.as_array(dataset, index=index, **as_pixel_options(dataset))[0]


def is_available(syntax: str) -> bool:
    """pydicom asks this of a plugin's module."""
    return syntax in _SYNTAXES


def decode_frame(frame: bytes, runner: DecodeRunner) -> bytes | bytearray:
    if runner.transfer_syntax == uid.RLELossless:
        return _decode_rle(frame, runner)
    # libjpeg would fill the missing part with grey.
    if _END_OF_IMAGE not in frame:
        raise ValueError("the compressed frame has no end")
    pixels = _decode_codestream(frame, runner)
    if pixels.shape[:2] != (runner.rows, runner.columns):
        raise ValueError(f"the frame has the shape {pixels.shape}, and the header says {runner.rows}x{runner.columns}")
    runner.set_option("planar_configuration", 0)
    # A codestream of 8 bits may stand in a data set that allocates 16.
    runner.set_option("bits_allocated", 8 * pixels.itemsize)
    return pixels.tobytes()


def _decode_rle(frame: bytes, runner: DecodeRunner) -> bytes | bytearray:
    runner.set_option("planar_configuration", 1)
    return imagecodecs.dicomrle_decode(frame, runner.pixel_dtype)


def _decode_codestream(frame: bytes, runner: DecodeRunner) -> np.ndarray:
    if runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        return imagecodecs.jpeg2k_decode(frame)
    if runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        return imagecodecs.jpegls_decode(frame)
    if runner.samples_per_pixel == 1:
        return imagecodecs.jpeg8_decode(frame)
    # Equal spaces mean no conversion: the header, not libjpeg's guess, says what the components are.
    return imagecodecs.jpeg8_decode(frame, colorspace="RGB", outcolorspace="RGB")
