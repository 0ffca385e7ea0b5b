"""A BatchNorm network of ten tensors. Importing this module registers it with timm as `tiny_norm_net`."""

from timm.layers import BatchNormAct2d
from timm.models import register_model
from torch import nn


class TinyNormNet(nn.Module):
    """Its activations are smooth, so that rounding can't flip a unit and set two runs apart."""

    def __init__(self, num_classes=3, drop_rate=0.0):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, stride=2, bias=False)
        self.plain = nn.BatchNorm2d(4)
        self.conv = nn.Conv2d(4, 6, 3, stride=2, bias=False)
        self.fused = BatchNormAct2d(6, act_layer=nn.SiLU)
        self.flat = nn.BatchNorm1d(6)
        self.drop = nn.Dropout(drop_rate)
        self.num_features = 6
        self.head = nn.Linear(6, num_classes) if num_classes else nn.Identity()

    def get_classifier(self):
        return self.head

    def forward_features(self, x):
        return self.fused(self.conv(self.plain(self.stem(x)).tanh()))

    def forward_head(self, x, pre_logits=False):
        x = self.drop(self.flat(x.mean((2, 3))))
        return x if pre_logits else self.head(x)

    def forward(self, x):
        return self.forward_head(self.forward_features(x))


@register_model
def tiny_norm_net(pretrained=False, num_classes=3, drop_rate=0.0, **_):
    return TinyNormNet(num_classes, drop_rate)
