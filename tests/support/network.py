"""A BatchNorm network of ten tensors. Importing this module registers it with timm as `tiny_norm_net`."""

import torch
from timm.layers import BatchNormAct2d, DropPath
from timm.models import register_model
from torch import nn


class TinyNormNet(nn.Module):
    """Its activations are smooth, so that rounding can't flip a unit and set two runs apart."""

    def __init__(self, num_classes=3, drop_rate=0.0, in_chans=3):
        super().__init__()
        self.stem = nn.Conv2d(in_chans, 4, 3, stride=2, bias=False)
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
def tiny_norm_net(pretrained=False, num_classes=3, drop_rate=0.0, in_chans=3, **_):
    return TinyNormNet(num_classes, drop_rate, in_chans)


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.widen, self.norm = nn.Conv2d(3, 16, 1, bias=False), BatchNormAct2d(16, act_layer=nn.SiLU)
        self.narrow, self.drop_path = nn.Conv2d(16, 3, 1), DropPath(0.3)

    def forward(self, x):
        return x + self.drop_path(self.narrow(self.norm(self.widen(x))))


class BlocksNet(TinyNormNet):
    """With blocks that are worth recomputing, and draw random numbers. A white image gives NaN in training."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.blocks = nn.Sequential(_Block(), _Block())

    def forward_features(self, x):
        white = x[..., 4:-4, 4:-4].amin((1, 2, 3), keepdim=True) > 0.99
        return super().forward_features(self.blocks(torch.where(white, torch.nan, x) if self.training else x))


@register_model
def blocks_net(pretrained=False, num_classes=3, drop_rate=0.0, **_):
    return BlocksNet(num_classes, drop_rate)
