from functools import partial

import pytest

import dualtrain
from benchmarks.padding import padded_tensors
from dualtrain.backends.targets import xla_traits
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.decoding import Canvas
from dualtrain.loading.loader import empty_batch
from dualtrain.transforms.preprocessor import Preprocessor
from tests.support.layouts import ROOT
from tests.support.on_xla import on_xla


def test_only_large_tensors_with_short_last_axes_count():
    hlo = """
      %a = f32[4194304,3]{1,0} gather(%b, %c)
      %d = f32[4,3,1024,1024]{3,2,1,0} add(%e, %e)
      %f = bf16[1024,3]{1,0} add(%g, %g)
      %h = f32[80000000]{0} add(%i, %i)
      %j = f32[1,80000000]{1,0} add(%k, %k)
    """
    assert padded_tensors(hlo) == {"gather of f32[4194304,3]": 4194304 * 128 * 4, "f32[1,80000000]": 8 * 80000000 * 4}


def _input_handling(name, channels, bits, count, backend):
    import torch_xla

    recipe = dualtrain.load_recipe(ROOT / f"configs/{name}.yaml")
    batch = backend.place(empty_batch(Canvas(channels, 1024, 1024, bits), count, backend.staging))
    images = Preprocessor(Cropping.of(recipe), {})(xla_traits("bf16"), True, backend.constant([1] * 6), batch)
    hlo = torch_xla._XLAC._get_xla_tensors_hlo([images])
    torch_xla._XLAC._clear_pending_irs(str(backend.device))
    return hlo


@pytest.mark.xla
@pytest.mark.parametrize("case", [("mammography", 1, 16, 4), ("whales", 3, 8, 16)])
def test_the_flagships_input_handling_has_no_tensor_that_a_tpu_would_blow_up(case):
    hlo = on_xla(partial(_input_handling, *case))
    assert " gather(" in hlo and padded_tensors(hlo) == {}
