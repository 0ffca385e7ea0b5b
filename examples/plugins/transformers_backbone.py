"""A vision transformer of Hugging Face's `transformers` as the model. It needs `pip install transformers`.

model:
  name: transformers_vit
  args: {repository: facebook/dinov2-small}
"""

import inspect

from torch import Tensor, nn
from transformers import AutoConfig, AutoImageProcessor, AutoModel

import dualtrain


class Classifier(nn.Module):
    """A linear layer on the class token. The names are timm's, so that heads, `embed` and `explain` work."""

    def __init__(self, backbone: nn.Module, num_classes: int, scaling: dict[str, list[float]]) -> None:
        super().__init__()
        self.backbone, self.pretrained_cfg, self.num_features = backbone, scaling, backbone.config.hidden_size
        self.num_prefix_tokens = 1 + getattr(backbone.config, "num_register_tokens", 0)
        self.head = nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity()
        # DINOv2 takes any size. A plain ViT must be told to.
        resizes = "interpolate_pos_encoding" in inspect.signature(backbone.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizes else {}

    def get_classifier(self) -> nn.Module:
        return self.head

    def forward_features(self, images: Tensor) -> Tensor:
        return self.backbone(pixel_values=images, **self.options).last_hidden_state

    def forward_head(self, tokens: Tensor, pre_logits: bool = False) -> Tensor:
        return tokens[:, 0] if pre_logits else self.head(tokens[:, 0])

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))


@dualtrain.register("model")
def transformers_vit(num_classes: int, pretrained: bool, repository: str = "facebook/dinov2-small") -> nn.Module:
    """`repository` may be a folder."""
    if pretrained:
        backbone = AutoModel.from_pretrained(repository)
    else:
        backbone = AutoModel.from_config(AutoConfig.from_pretrained(repository))
    processor = AutoImageProcessor.from_pretrained(repository)
    return Classifier(backbone, num_classes, {"mean": processor.image_mean, "std": processor.image_std}).train()
