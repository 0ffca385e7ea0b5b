import pytest
import torch

import dualtrain
from benchmarks.padding import padded_tensors
from dualtrain.backends.targets import xla_traits
from dualtrain.loading.decoding import Canvas
from dualtrain.loading.loader import empty_batch
from dualtrain.models.network import _images
from tests.support.layouts import ROOT


def test_only_large_tensors_with_short_last_axes_count():
    hlo = """
      %a = f32[4194304,3]{1,0} gather(%b, %c)
      %d = f32[4,3,1024,1024]{3,2,1,0} add(%e, %e)
      %f = bf16[1024,3]{1,0} add(%g, %g)
    """
    assert padded_tensors(hlo) == {"gather of f32[4194304,3]": 4194304 * 128 * 4}


@pytest.mark.xla
@pytest.mark.parametrize(("name", "channels", "bits", "count"), [("mammography", 1, 16, 4), ("whales", 3, 8, 16)])
def test_the_flagships_input_handling_has_no_tensor_that_a_tpu_would_blow_up(name, channels, bits, count):
    import torch_xla

    recipe, device = dualtrain.load_recipe(ROOT / f"configs/{name}.yaml"), torch_xla.device()
    batch = empty_batch(Canvas(channels, 1024, 1024, bits), count, lambda shape, dtype: torch.empty(shape, dtype=dtype))
    images = _images(
        recipe, xla_traits("bf16"), True, torch.ones(6).to(device), batch.map(lambda part: part.to(device))
    )
    hlo = torch_xla._XLAC._get_xla_tensors_hlo([images])
    assert " gather(" in hlo and padded_tensors(hlo) == {}
