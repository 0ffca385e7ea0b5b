import io

import numpy as np
import pytest
from PIL import Image

from dualtrain.images.shapes import UnreadableImage
from dualtrain.loading.decoding import decode_into
from tests.support.tiny import tiny_pixels


def jpeg(height, width, mode="RGB"):
    file = io.BytesIO()
    Image.fromarray(tiny_pixels(0, 32)[:height, :width]).convert(mode).save(file, "JPEG")
    return file.getvalue()


@pytest.mark.parametrize(("mode", "channels"), [("RGB", 3), ("L", 3), ("L", 1)])
@pytest.mark.parametrize(("height", "width"), [(24, 24), (17, 24), (24, 17)])
def test_a_jpeg_fills_the_top_left_of_its_own_canvas_as_pillow_decodes_it(height, width, mode, channels):
    canvases, encoded = np.full((3, 24, 24, channels), 7, np.uint8), jpeg(height, width, mode)
    expected = canvases.astype(int)
    expected[1, :height, :width] = np.atleast_3d(np.asarray(Image.open(io.BytesIO(encoded))))
    decode_into(canvases[1], encoded, np.array([height, width]), 1)
    assert np.abs(canvases - expected).max() <= 1


@pytest.mark.parametrize("size", [(32, 32), (32, 24), (8, 24), (24, 8)])
def test_a_jpeg_of_another_size_than_recorded_is_unreadable_and_harms_no_neighbour(size):
    canvases = np.full((3, 24, 24, 3), 7, np.uint8)
    with pytest.raises(UnreadableImage):
        decode_into(canvases[1], jpeg(*size), np.array([24, 24]), 1)
    assert (canvases[[0, 2]] == 7).all()
