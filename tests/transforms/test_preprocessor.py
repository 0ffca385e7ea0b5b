import pytest
import torch
from torch import nn

from dualtrain.transforms.preprocessor import normalisation_of, normalised, scaling_of, stretched


@pytest.mark.parametrize(
    ("config", "expected"),
    [({"mean": [0.4]}, 0.4), ({"std": [0.25]}, 0.4), ({"mean": [0.4] * 3, "std": [0.1]}, 2.0)],
)
def test_one_mean_or_spread_serves_all_three_channels(config, expected):
    model, images = nn.Identity(), torch.full((1, 3, 2, 2), 0.6)
    model.pretrained_cfg = config
    scaling = torch.tensor(scaling_of(normalisation_of(model)))
    assert torch.allclose(normalised(stretched(images, scaling), scaling), torch.full_like(images, expected))
